# @package _global_
defaults:
  - rtdetr_r18_opixray
  - override /model: rtdetr_l

name: rtdetr_l_opixray
