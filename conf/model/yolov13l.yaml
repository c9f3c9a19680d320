defaults:
  - backbone: yolov13
  - encoder: yolov12
  - neck: yolov13
  - head: yolo11
  - _self_

backbone:
  scale: ${if_component:yolov13,l}
