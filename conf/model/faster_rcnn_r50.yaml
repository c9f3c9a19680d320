defaults:
  - backbone: resnet50
  - encoder: identity
  - neck: fpn
  - _self_

name: faster_rcnn
backbone:
  min_level: 2 # for any backbone, since P2 has the smallest anchors
rpn:
  name: rpn
  anchor_scale: 8.0 # the side of a level's square anchor, in strides
  aspect_ratios: [0.5, 1.0, 2.0] # height over width
  train_proposals: 2000 # for each level before NMS, and for each image after it
  test_proposals: 1000
  nms_iou: 0.7
  samples: 256 # anchors per image in the loss
  positive_fraction: 0.5
  positive_iou: 0.7
  negative_iou: 0.3
  class_weight: 1.0 # these two weight the loss terms
  box_weight: 1.0
head:
  name: roi
  width: 1024
  samples: 512 # proposals per image in the loss
  positive_fraction: 0.25
  positive_iou: 0.5
  nms_iou: 0.5
  min_score: 0.0 # torchvision drops scores up to 0.05; here every model is scored down to 0.001
