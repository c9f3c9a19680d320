# @package _global_
# RPR-DETR's paper states one solver for all its models. The augmentation and the resizing are YOLO's own.
defaults:
  - rtdetr_r18_dvxray
  - override /model: yolov8m
  - override /augment: mosaic

name: yolov8m_dvxray
resize: letterbox
