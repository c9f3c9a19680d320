# @package _global_
defaults:
  - override /model: yolo11n
  - override /data: opixray
  - override /augment: mosaic
  - override /solver: sgd

name: yolo11n_opixray
test: true
data:
  group_duplicates: false # the paper's kind of split
