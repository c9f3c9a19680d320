# @package _global_
defaults:
  - yolo11n_sixray
  - override /model: yolov9t

name: yolov9t_sixray
