# @package _global_
defaults:
  - yolov8m_opixray
  - override /model: yolov12m

name: yolov12m_opixray
