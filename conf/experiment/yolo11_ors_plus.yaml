# @package _global_
defaults:
  - override /model: yolo11_ors
  - override /augment: windows
  - override /solver: muon

name: yolo11_ors_plus
precision: mixed
pad: 255
skip_air: true
validate_every: 5
model:
  head:
    class_weight: ${if_component:yolo11,yolov8,yolov10,2.0} # no effect if another head is selected
