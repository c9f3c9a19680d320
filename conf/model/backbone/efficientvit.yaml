defaults:
  - timm
  - _self_

model: efficientvit_m0
img_size: 640
unstride: patch_embed_conv4.conv
