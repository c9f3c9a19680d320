# @package _global_
# YOLO11-ORS on synthetic bags, in minutes on a CPU.
defaults:
  - override /model: yolo11_ors
  - override /data: synthetic
  - override /augment: single
  - override /solver: short

name: demo
image_size: 160
test: true
augment:
  scale: 0.2
  saturation: 0.2
  value: 0.1
  flip_vertical: 0.5
solver:
  epochs: 12
  lr: 0.003
  warmup_steps: 0
