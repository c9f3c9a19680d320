# @package _global_
defaults:
  - yolov8m_opixray
  - override /model: yolov12l

name: yolov12l_opixray
