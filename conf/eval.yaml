defaults:
  - _command
  - _data
  - _self_
  - data: null # by default, that of the run directory that contains the checkpoint

output_dir: outputs/eval/${now:%Y-%m-%d_%H-%M-%S_%f}
checkpoint: null # or an exported file
predictions: null # or this: a predictions.json, or another tool's COCO results
first_category_id: null # in those results, 0 or 1
image_ids: auto # in those results, dataset or stem; auto refuses ids that could be either
classes: null # the classes in their order in those results; by default the dataset's order
params: null # the number of parameters of the model that made those results, such as 25.8e6, for reports
gflops: null # its GFLOPs for one scan
latency_ms: null # its latency for one scan
name: null # the row's name in a report

split: val
protocol: coco # paper or voc
threshold: null # the alarm threshold for all classes, or by class: +threshold.Knife=0.3
image_size: null # by default the checkpoint's
skip_air: null # by default the checkpoint's; but on a GPU false, unless it is calibrated
white_level: null # the value of air in 16-bit scans; by default the checkpoint's
tiling: null # false resizes every scan to the input, without tiles; by default the checkpoint's
flip_tta: null # true also runs each scan mirrored, and merges the detections; by default the checkpoint's
nms_iou: null # NMS drops a box whose IoU with a better one of its class is higher; by default the model's
check_colors: true # false also clears scans whose colors are unlike the training scans', as from another scanner
views: null # [OL, SD] makes ID_OL and ID_SD one bag, and [] makes each scan a bag; by default the checkpoint's
compile: false # torch.compile
cuda_graphs: auto # capture the kernels once per shape and replay them; auto is on a GPU, unless a component has capture_safe=False
min_score: 0.001 # of a checkpoint's detections; by default a predictions file is not filtered
difficult: true # also score the small, overlapping and cluttered subsets
novel: true # also score the scans that have no near-duplicate in the training split, which decodes that split
plots: true

device: auto
devices: 1
precision: auto
