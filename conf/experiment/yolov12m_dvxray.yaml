# @package _global_
defaults:
  - yolov8m_dvxray
  - override /model: yolov12m

name: yolov12m_dvxray
