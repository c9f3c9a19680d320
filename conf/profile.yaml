defaults:
  - train
  - _self_

output_dir: outputs/profile/${now:%Y-%m-%d_%H-%M-%S_%f}
checkpoint: null # instead of an experiment
classes: null # the number of classes; by default the dataset's, or 5
repeats: 30 # the number of timed runs, of which the median is reported; unless it is given, a CPU stops after 3 s
