defaults:
  - _command
  - _data
  - _self_
  - data: null # by default, that of the run directory that contains the checkpoint

output_dir: outputs/calibrate/${now:%Y-%m-%d_%H-%M-%S_%f}
checkpoint: null # or an exported file
split: val # its benign bags are used, except those that trained or selected the model
source: null # or these scans, all benign: a directory, a glob pattern, or a list of them
false_alarm_rate: 0.01 # for all classes together
confidence: 0.95
accept_collapse: false # save thresholds even if they lose most of the detections
image_size: null # by default the checkpoint's
skip_air: null # by default the checkpoint's
white_level: null # the value of air in 16-bit scans; by default the checkpoint's
tiling: null # false resizes every scan to the input, without tiles; by default the checkpoint's
flip_tta: null # true also runs each scan mirrored, and merges the detections; by default the checkpoint's
check_colors: true # false also clears scans whose colors are unlike the training scans', as from another scanner
views: null # [OL, SD] makes ID_OL and ID_SD one bag, and [] makes each scan a bag; by default the checkpoint's
compile: false # torch.compile
cuda_graphs: auto # capture the kernels once per shape and replay them; auto is on a GPU, unless a component has capture_safe=False
device: auto
precision: auto
