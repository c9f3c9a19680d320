# The augmentation of RPR-DETR: as in mosaic.yaml, with one scan per image.
defaults:
  - mosaic
  - _self_

mosaic: 0.0
