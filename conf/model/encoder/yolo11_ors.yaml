defaults:
  - yolo11
  - _self_

pyramid: brsp
attention: osem
