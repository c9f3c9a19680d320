# @package _global_
defaults:
  - rtdetr_r18_opixray
  - override /model: rtdetr_r34

name: rtdetr_r34_opixray
