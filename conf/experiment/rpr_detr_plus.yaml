# @package _global_
defaults:
  - override /model: rpr_detr
  - override /augment: windows
  - override /solver: muon

name: rpr_detr_plus
precision: mixed
resize: stretch
pad: 255
skip_air: true
validate_every: 5
model:
  head:
    matchability: ${if_component:rtdetr,true} # these have no effect if another head is selected
    dense_weight: ${if_component:rtdetr,1.0}
solver:
  batch_size: auto
  cpu_batch_size: 2
  lr: auto
  cpu_lr: 0.002
  clip_norm: 1.0
