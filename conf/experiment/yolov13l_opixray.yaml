# @package _global_
defaults:
  - yolov8m_opixray
  - override /model: yolov13l

name: yolov13l_opixray
