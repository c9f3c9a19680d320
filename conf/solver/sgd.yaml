# The YOLO11-ORS paper's recipe. See docs/solver.md.
optimizer: sgd # sgd (Nesterov), adamw, muon or a registered name; with options: {name: adamw, beta2: 0.95}
scheduler: linear # linear, cosine or a registered name, with options likewise
epochs: 200
batch_size: 32 # in total, over all devices
nominal_batch_size: 64 # gradients of smaller batches are accumulated to this size; null for no accumulation
lr: 0.01
final_lr_factor: 0.01 # the learning rate decays towards this fraction of lr
lr_multipliers: {} # factors of lr by module name, as in solver.lr_multipliers.backbone=0.1
freeze: [] # names of modules that keep their weights and BatchNorm statistics, as in [backbone,encoder]
momentum: 0.937 # for AdamW, the first beta
weight_decay: 0.0005
warmup_epochs: 3 # the longer of warmup_epochs and warmup_steps applies
warmup_steps: 100
clip_norm: 10.0 # the limit of the gradients' total L2 norm
ema_decay: 0.9999
ema_ramp: 2000 # the time constant, in updates, with which the decay rises to ema_decay
patience: 20 # early stopping, after this many epochs without a better validation score; null disables it
batch_norm: local # sync shares statistics among GPUs; frozen keeps those of `weights`
hold: null # the fraction of the run at the full lr, which then decays at every step; null decays it once per epoch
max_minutes: null # for the whole command; the schedule ends with this or with the epochs, whichever is sooner
