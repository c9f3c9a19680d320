# @package _global_
defaults:
  - yolo11n_sixray
  - override /model: yolov10n

name: yolov10n_sixray
