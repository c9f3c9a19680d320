defaults:
  - yolo11
  - _self_

name: yolov10
nms_iou: 1.0 # suppresses nothing
one_to_one_assigner:
  name: task_aligned
  top_k: 1
