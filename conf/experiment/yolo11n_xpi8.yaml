# @package _global_
defaults:
  - override /model: yolo11n
  - override /data: xpi8
  - override /augment: mosaic
  - override /solver: sgd

name: yolo11n_xpi8
test: true
data:
  group_duplicates: false # the paper's kind of split
