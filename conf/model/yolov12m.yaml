defaults:
  - backbone: yolov12
  - encoder: yolov12
  - neck: yolov12
  - head: yolo11
  - _self_

backbone:
  scale: ${if_component:yolov12,m}
