defaults:
  - yolo11
  - _self_

name: yolov8
