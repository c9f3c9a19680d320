defaults:
  - yolov8
  - _self_

attention: c2psa
