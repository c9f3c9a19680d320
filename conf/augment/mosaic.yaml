# The augmentation of YOLO11-ORS.
mosaic: 1.0 # probability that an image is a mosaic of four scans
close_mosaic: 10 # number of final epochs without mosaic
scale: 0.5 # scale factor in 1 ± this value
unscaled: 0.0 # probability that the factor is exactly 1; Ultralytics now has 0.25
shift: 0.1 # maximum translation, as a fraction of the image size
hue: 0.015 # hue, saturation and value are each multiplied by a gain in 1 ± this value
saturation: 0.7
value: 0.4
flip_horizontal: 0.5 # probability
flip_vertical: 0.0 # probability
overlay: 0.0 # probability that an image is multiplied by a second one, as if the bags were stacked; it needs pad=255
overlay_delay: 0 # number of initial epochs without it
transforms: [] # registered transforms that run last, such as [cutout, {name: gamma, probability: 0.2}]
