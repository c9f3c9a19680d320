# For YOLO runs of a few epochs: what Ultralytics chooses for them with five classes, without accumulation.
defaults:
  - sgd
  - _self_

optimizer: adamw
epochs: 10
batch_size: 16
nominal_batch_size: null
lr: 0.00111
momentum: 0.9
warmup_epochs: 1
patience: null
