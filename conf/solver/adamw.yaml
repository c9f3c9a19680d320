# The RPR-DETR paper's recipe. sgd.yaml describes the options.
optimizer: adamw
scheduler: linear
epochs: 100
batch_size: 4
nominal_batch_size: null
lr: 0.0001
final_lr_factor: 1.0 # a constant lr; linear and cosine decay only if this is lower
lr_multipliers: {} # factors of lr by module name
freeze: [] # module names
momentum: 0.9
weight_decay: 0.0001
warmup_epochs: 0
warmup_steps: 2000
clip_norm: 0.1
ema_decay: 0.9999
ema_ramp: 2000
patience: null
batch_norm: local
hold: null
max_minutes: null
