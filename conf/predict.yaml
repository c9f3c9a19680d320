defaults:
  - _command
  - _self_

output_dir: outputs/predict/${now:%Y-%m-%d_%H-%M-%S_%f} # a run into the same directory continues this one
checkpoint: null # or an exported file
source: null # a file, a directory, a glob pattern, or a list of them
watch: false # keep running, and screen each scan that arrives in source
timeout_seconds: 30 # with watch, a bag that is still incomplete this long after its last change gets `error`
summary_minutes: 10 # the interval at which the counts and rates are logged, and summary.json is updated
views: null # [OL, SD] makes ID_OL and ID_SD one bag, and [] makes each scan a bag; by default the checkpoint's
view_count: null # the number of DICOS images with one bag ID; a bag with fewer gets `error`
threshold: null # the alarm threshold for all classes, or by class: +threshold.Knife=0.3
image_size: null # by default the checkpoint's
skip_air: null # by default the checkpoint's; but on a GPU false, unless it is calibrated
white_level: null # the value of air in 16-bit scans; by default the checkpoint's
tiling: null # false resizes every scan to the input, without tiles; by default the checkpoint's
flip_tta: null # true also runs each scan mirrored, and merges the detections; by default the checkpoint's
nms_iou: null # NMS drops a box whose IoU with a better one of its class is higher; by default the model's
check_colors: true # false also clears scans whose colors are unlike the training scans', as from another scanner
compile: false # torch.compile
cuda_graphs: auto # capture the kernels once per shape and replay them; auto is on a GPU, unless a component has capture_safe=False
draw: true
tdr: false # also write a DICOS threat detection report for each bag
coco: false # also write coco_results.json
first_category_id: 1 # in that file, 0 or 1
device: auto
precision: auto
