defaults:
  - backbone: yolov10
  - encoder: yolov10
  - neck: yolov10
  - head: yolov10
