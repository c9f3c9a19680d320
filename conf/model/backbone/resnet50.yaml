name: resnet
depth: 50
variant: plain # d has RT-DETR's stem and shortcuts
pretrained: false # true downloads timm's ImageNet weights when a run starts
freeze_norm: null # BatchNorm keeps its statistics and parameters; by default if it is pretrained
min_level: 3 # the first feature level; 2 adds P2, at stride 4
