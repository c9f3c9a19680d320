defaults:
  - backbone: yolov5
  - encoder: yolov8
  - neck: yolov5
  - head: yolov8
  - _self_

backbone:
  scale: ${if_component:yolov5,m}
