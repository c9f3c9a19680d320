defaults:
  - backbone: yolo11
  - encoder: yolo11
  - neck: yolo11
  - head: yolo11
