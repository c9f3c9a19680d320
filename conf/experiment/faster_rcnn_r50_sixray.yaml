# @package _global_
# YOLO11-ORS's recipe, without the mosaics, which Faster R-CNN's implementations lack.
defaults:
  - yolo11n_sixray
  - override /model: faster_rcnn_r50
  - override /augment: single

name: faster_rcnn_r50_sixray
