defaults:
  - _command
  - _data
  - _self_
  - model: yolo11_ors
  - data: null
  - augment: mosaic
  - solver: sgd
  - cluster: null
  - experiment: null

output_dir: outputs/train/${now:%Y-%m-%d_%H-%M-%S_%f}
name: null # the row's name in a report
image_size: 640 # or [height, width]
resize: letterbox # or stretch
skip_air: false # in validation and inference, a CPU runs the network only on the foreground crop
pad: 114 # the gray level of the padding; 255 is air
seed: 0
weights: null # a checkpoint to fine-tune, or another library's weights; see docs/weights.md
resume: null # a run directory, or `auto` for output_dir if it holds a run

device: auto # cpu, cuda or cuda:N
devices: 1 # processes on this machine, one for each GPU
precision: auto # fp32, bf16 or fp16; auto is mixed on a GPU and fp32 on a CPU; `mixed` also trains in bf16 on a CPU that has it
compile: auto # torch.compile; auto is on GPUs, for 30,000 steps or more, unless a component has capture_safe=False
cuda_graphs: auto # capture the kernels once per shape and replay them; auto is on a GPU, unless a component has capture_safe=False
augment_on_device: auto # keep the scans on the GPU, and augment and mine there; auto does so if they fit
workers: null # loader processes for each device; null is up to 8 with a GPU, and none without
cache_gb: 4 # for decoded scans, on each machine

validate_every: 1 # epochs
calibration_share: 0.5 # the fraction of val's benign bags that does not select best.pt, so `calibrate` may use them
save_minutes: 10 # between checkpoints within an epoch
protocol: coco # paper or voc
test: false # at the end, also score best.pt on the test split
plots: true
callbacks: [] # registered callbacks, each a name or {name: ..., option: ...}; they run after the built-in ones
