defaults:
  - backbone: yolo11
  - encoder: yolo11_ors
  - neck: yolo11
  - head: yolo11
