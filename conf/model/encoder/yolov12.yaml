defaults:
  - yolov8
  - _self_

pyramid: null
