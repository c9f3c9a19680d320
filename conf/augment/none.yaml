# No augmentation.
defaults:
  - single
  - _self_

scale: 0.0
shift: 0.0
hue: 0.0
saturation: 0.0
value: 0.0
flip_horizontal: 0.0
