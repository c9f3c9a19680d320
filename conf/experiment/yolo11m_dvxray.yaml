# @package _global_
defaults:
  - yolov8m_dvxray
  - override /model: yolo11m

name: yolo11m_dvxray
