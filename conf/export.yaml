defaults:
  - _command
  - _data
  - _self_
  - data: null # for int8, by default that of the run directory that contains the checkpoint

output_dir: outputs/export/${now:%Y-%m-%d_%H-%M-%S_%f}
checkpoint: null
format: onnx # openvino or tensorrt
precision: auto # onnx: fp32 or fp16; openvino: fp32 or int8; tensorrt: fp16 or fp32. auto is the first
source: null # scans instead of the train split of `data`: a directory, a glob pattern, or a list of them
scans: 300 # the number of scans that calibrate the int8 ranges
image_size: null # these six are by default the checkpoint's
skip_air: null
white_level: null
tiling: null
flip_tta: null
threshold: null
