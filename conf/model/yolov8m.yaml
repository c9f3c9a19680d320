defaults:
  - backbone: yolov8
  - encoder: yolov8
  - neck: yolov8
  - head: yolov8
  - _self_

backbone:
  scale: ${if_component:yolov8,m}
