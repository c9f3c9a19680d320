defaults:
  - backbone: yolo11
  - encoder: yolo11
  - neck: yolo11
  - head: yolo11
  - _self_

backbone:
  scale: ${if_component:yolo11,m}
