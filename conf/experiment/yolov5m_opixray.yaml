# @package _global_
defaults:
  - yolov8m_opixray
  - override /model: yolov5m

name: yolov5m_opixray
