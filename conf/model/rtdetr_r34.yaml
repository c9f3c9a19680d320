defaults:
  - backbone: resnet34
  - encoder: aifi
  - neck: ccfm
  - head: rtdetr
