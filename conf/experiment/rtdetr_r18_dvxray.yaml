# @package _global_
defaults:
  - override /model: rtdetr_r18
  - override /data: dvxray
  - override /augment: single
  - override /solver: adamw

name: rtdetr_r18_dvxray
resize: stretch
test: true
data:
  group_duplicates: false # the paper's kind of split
