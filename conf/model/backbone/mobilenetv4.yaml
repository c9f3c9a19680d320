defaults:
  - timm
  - _self_

model: mobilenetv4_conv_small
widen: 1280
