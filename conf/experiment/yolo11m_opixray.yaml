# @package _global_
defaults:
  - yolov8m_opixray
  - override /model: yolo11m

name: yolo11m_opixray
