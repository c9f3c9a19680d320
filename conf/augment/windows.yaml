# The augmentation of the plus recipes. Each image is tiled with windows: crops of many scans, augmented independently.
defaults:
  - mosaic
  - _self_

windows: 1.0 # probability that an image consists of windows instead of a whole scan
context: 0.9 # mean margin added to a box's width and height, in units of the median box's longer side
clutter: 0.4 # fraction of windows that are not sampled from annotations
mined: 0.75 # fraction of those that are sampled from mined false positives; the rest show dense regions
turn: 0.5 # probability that a window is rotated by 90 degrees
stretch: 0.2 # maximum relative change of a window's aspect ratio
balance: 0.5 # an annotation is sampled in proportion to its class's count to the power -balance
curriculum: 0.8 # fraction of the run in which context, clutter and the scale of large objects rise; see docs/plus.md
fade_epochs: 10 # number of final epochs in which turn and the flips fall to 0
jitter_delay: 1 # number of initial epochs in which scale, stretch, saturation and value are 0

mosaic: 0.0
close_mosaic: 0
scale: 0.15
shift: 0.05 # shift and hue apply to whole scans only
hue: 0.0
saturation: 0.2
value: 0.05
flip_vertical: 0.5
overlay: 0.5
overlay_delay: 3
