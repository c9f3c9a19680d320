# @package _global_
defaults:
  - yolov8m_dvxray
  - override /model: yolov13l

name: yolov13l_dvxray
