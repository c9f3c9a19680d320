defaults:
  - backbone: yolov9
  - encoder: yolov8
  - neck: yolov9
  - head: yolov8
