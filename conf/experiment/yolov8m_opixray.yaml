# @package _global_
# RPR-DETR's paper states one solver for all its models. The augmentation and the resizing are YOLO's own.
defaults:
  - rtdetr_r18_opixray
  - override /model: yolov8m
  - override /augment: mosaic

name: yolov8m_opixray
resize: letterbox
