# @package _global_
defaults:
  - override /model: yolo11_ors
  - override /data: xpi8
  - override /augment: mosaic
  - override /solver: sgd

name: yolo11_ors_xpi8
test: true
data:
  group_duplicates: false # the paper's kind of split
