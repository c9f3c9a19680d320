defaults:
  - backbone: yolov8
  - encoder: yolov8
  - neck: yolov8
  - head: yolov8
