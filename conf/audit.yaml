defaults:
  - _command
  - _data
  - _self_
  - data: null # with a checkpoint, by default that of the run directory that contains it

output_dir: outputs/audit/${now:%Y-%m-%d_%H-%M-%S_%f}
checkpoint: null # or an exported file; ranks suspect annotations, and the options below need it
split: null # rank only train, val or test; by default all splits
image_size: null # by default the checkpoint's
skip_air: null # by default the checkpoint's; but on a GPU false, unless it is calibrated
white_level: null # the value of air in 16-bit scans; by default the checkpoint's
tiling: null # false resizes every scan to the input, without tiles; by default the checkpoint's
check_colors: true # false also accepts scans whose colors are unlike the training scans', as from another scanner
views: null # [OL, SD] makes ID_OL and ID_SD one bag, and [] makes each scan a bag; by default data.views
compile: false # torch.compile
cuda_graphs: auto # capture the kernels once per shape and replay them; auto is on a GPU, unless a component has capture_safe=False
device: auto
precision: auto
