defaults:
  - backbone: resnet18
  - encoder: aifi
  - neck: ccfm
  - head: rtdetr
