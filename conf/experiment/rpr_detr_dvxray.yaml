# @package _global_
defaults:
  - override /model: rpr_detr
  - override /data: dvxray
  - override /augment: single
  - override /solver: adamw

name: rpr_detr_dvxray
resize: stretch
test: true
data:
  group_duplicates: false # the paper's kind of split
