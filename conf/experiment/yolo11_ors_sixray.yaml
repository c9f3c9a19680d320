# @package _global_
defaults:
  - override /model: yolo11_ors
  - override /data: sixray_positives
  - override /augment: mosaic
  - override /solver: sgd

name: yolo11_ors_sixray
test: true
data:
  group_duplicates: false # the paper's kind of split
solver:
  epochs: 300
