# @package _global_
defaults:
  - override /model: rtdetr_r18
  - override /data: opixray
  - override /augment: single
  - override /solver: adamw

name: rtdetr_r18_opixray
resize: stretch
test: true
data:
  group_duplicates: false # the paper's kind of split
