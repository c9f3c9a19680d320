defaults:
  - _command
  - _self_

output_dir: outputs/explain/${now:%Y-%m-%d_%H-%M-%S_%f}
checkpoint: null # or a list of them, drawn one below another
source: null # a file, a directory, a glob pattern, or a list of them
method: gradcam # pooled_gradcam, or features
layers: [neck] # modules by name; the neck gives the feature maps that enter the head
classes: null # explain only detections of these classes
threshold: null # by default the checkpoint's
white_level: null # the value of air in 16-bit scans; by default the checkpoint's
detections: 3 # the maximum number of heat maps per scan
device: auto
