# SIXray without its benign images, as in the YOLO11-ORS paper.
defaults:
  - sixray
  - _self_

benign: false
