name: timm
model: resnet50 # any that has feature maps
img_size: null # for models that size their attention windows by it
unstride: null # a convolution whose stride becomes 1
widen: null # channels of a 1x1 convolution appended to the last level
pretrained: false # true downloads timm's weights when a run starts
min_level: 3 # the first feature level; 2 adds P2, at stride 4
