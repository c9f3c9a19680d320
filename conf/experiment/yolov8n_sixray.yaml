# @package _global_
defaults:
  - yolo11n_sixray
  - override /model: yolov8n

name: yolov8n_sixray
