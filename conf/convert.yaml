defaults:
  - _command
  - _data
  - _self_
  - data: null

output_dir: outputs/convert/${now:%Y-%m-%d_%H-%M-%S_%f}
run: null # instead of data: the directory of a training run, whose data options and split lists are used
format: null # yolo or coco
splits: null # such as [val,test]; by default all
images: copy # symlink saves space, but a tool that rewrites an image in place then changes your original
keep_unboxed_threats: false # true also writes the train scans that have a threat but no box, which look benign
