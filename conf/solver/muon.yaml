# For the plus recipes: Muon for the matrices and AdamW for the other parameters.
defaults:
  - sgd
  - _self_

optimizer: muon
epochs: 30
batch_size: auto # cpu_batch_size on a CPU; on a GPU up to 8 times that, as memory and the dataset's size allow
cpu_batch_size: 4
nominal_batch_size: null
lr: auto # cpu_lr, times the fourth root of the factor by which batch_size=auto has grown
cpu_lr: 0.008
final_lr_factor: 0.01
hold: 0.3 # lr is constant for this fraction of the run, and then decays at every step
momentum: 0.9
weight_decay: 0.05
warmup_epochs: 0
warmup_steps: 50
ema_decay: 0.0 # disables the EMA
patience: null # the best weights come last, when lr has decayed
