# @package _global_
defaults:
  - override /model: yolo11_ors
  - override /data: opixray
  - override /augment: mosaic
  - override /solver: sgd

name: yolo11_ors_opixray
test: true
data:
  group_duplicates: false # the paper's kind of split
