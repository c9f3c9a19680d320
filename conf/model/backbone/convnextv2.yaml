defaults:
  - timm
  - _self_

model: convnextv2_atto
