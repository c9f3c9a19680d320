"""xraydet's workloads. `peer_workloads` has a counterpart of each that `cases` names."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import xraydet
from benchmarks.models import NUM_CLASSES, build_seeded_model
from benchmarks.speed.inputs import (
    ANNOTATIONS_PER_IMAGE,
    BATCH_SIZES,
    EPOCH_COUNT,
    EXPERIMENTS,
    EXPORT_IMAGE_SIZE,
    IMAGE_SIZE,
    SUBSET_COUNT,
    BenchmarkInputs,
    make_evaluation_arrays,
    make_random_batch,
)
from benchmarks.speed.interleaving import get_active_seconds, yield_time_slice
from benchmarks.speed.timing import Timing, time_detection, time_median_call, time_steady_state_detection
from xraydet.data import DatasetIndex, Split
from xraydet.data.batch_dataset import TrainBatchDataset
from xraydet.data.cache import ResizedImageCache
from xraydet.data.split import PackedStrings
from xraydet.engine import CALLBACKS, Callback
from xraydet.engine.trainer import Trainer
from xraydet.evaluation.matching import match_detections
from xraydet.evaluation.metrics import compute_metrics
from xraydet.modeling.heads.rtdetr import RTDETRHead
from xraydet.ops.boxes import scale_boxes
from xraydet.structures import Detections, GroundTruth

EXPORT_OVERRIDES = {
    "onnx": ["format=onnx"],
    "openvino": ["format=openvino"],
    "int8": ["format=openvino", "precision=int8"],
}


class EpochTimer(Callback):
    """Times the steps of each epoch, without its validation, and yields the time slice before each step.

    Attributes:
        epoch_seconds: The duration of each completed epoch.
    """

    def __init__(self) -> None:
        self.epoch_seconds: list[float] = []
        self._start_time = 0.0

    def before_epoch(self, trainer: Trainer) -> None:
        self._start_time = get_active_seconds()
        yield_time_slice()

    def after_step(self, trainer: Trainer) -> None:
        if trainer.state.position < trainer.steps_per_epoch:
            yield_time_slice()
        else:
            self.epoch_seconds.append(get_active_seconds() - self._start_time)


def train_with_callback(overrides: list[str], callback: Callback) -> None:
    """Call `xraydet.train` with an existing callback instance, so that the caller can read its results."""

    @CALLBACKS.register("benchmark")
    def get_callback() -> Callback:
        return callback

    xraydet.train([*overrides, "callbacks=[benchmark]"])


def get_train_overrides(inputs: BenchmarkInputs, family: str) -> list[str]:
    return [
        f"experiment={EXPERIMENTS[family]}",
        f"image_size={IMAGE_SIZE}",
        f"solver.batch_size={BATCH_SIZES[family]}",
        "data=yolo",
        f"data.root='{inputs.get_dataset_path(family)}'",
        "augment.close_mosaic=0",
    ]


def build_batch_dataset(inputs: BenchmarkInputs, family: str) -> TrainBatchDataset:
    config = xraydet.load_config(get_train_overrides(inputs, family))
    image_cache = ResizedImageCache(DatasetIndex(config.data).get_split("train"), config.preprocess, max_bytes=1e9)
    return TrainBatchDataset(image_cache, config.augment, batch_size=BATCH_SIZES[family], epochs=100, seed=0)


def time_batch_loading(inputs: BenchmarkInputs) -> Timing:
    """Time the augmentation of one batch of cached images."""
    return time_median_call(build_batch_dataset(inputs, "yolo").__getitem__, range(40), warmup_count=10)


def time_loss(_inputs: BenchmarkInputs, family: str) -> Timing:
    """Time label assignment, the loss, and its gradients with respect to the model's outputs."""
    model = build_seeded_model(f"experiment={EXPERIMENTS[family]}")
    images, targets = make_random_batch(BATCH_SIZES[family])
    with torch.no_grad():
        outputs = model(images, targets)
    if family == "yolo":
        leaf_tensors = [outputs.logits, outputs.distance_logits]
    else:
        leaf_tensors = [*outputs.predictions, *outputs.denoising_predictions]
    for tensor in leaf_tensors:
        tensor.requires_grad_()

    def compute_gradients(_step: int) -> None:
        step_outputs = outputs
        if isinstance(model.head, RTDETRHead):
            # The head computes the matching costs in `forward`, but they are part of the assignment.
            normalized_targets = targets._replace(boxes=scale_boxes(targets.boxes, 1 / IMAGE_SIZE, 1 / IMAGE_SIZE))
            logits, boxes = outputs.predictions
            with torch.no_grad():
                costs = model.head.matcher.compute_costs(logits, boxes, normalized_targets)
            step_outputs = outputs._replace(matching_costs=costs)
        torch.autograd.grad(sum(model.head.loss(step_outputs, targets).values()), leaf_tensors)

    return time_median_call(compute_gradients, range(30))


def time_epoch(inputs: BenchmarkInputs, family: str) -> Timing:
    """Time the last epoch of a training run, without validation."""
    timer = EpochTimer()
    with tempfile.TemporaryDirectory() as directory:
        run_overrides = [f"solver.epochs={EPOCH_COUNT}", "device=cpu", "plots=false", f"output_dir={directory}/run"]
        train_with_callback([*get_train_overrides(inputs, family), *run_overrides], timer)
    return Timing(1000 * timer.epoch_seconds[-1])


def time_inference(inputs: BenchmarkInputs, family: str, image_set: str) -> Timing:
    """Time a loaded PyTorch model, from an image file to its boxes."""
    predictor = xraydet.load(inputs.get_checkpoint_path(family), device="cpu")
    return time_detection(predictor, inputs, family, image_set)


def export_model(inputs: BenchmarkInputs, variant: str) -> None:
    """Write the YOLO11n file that `time_exported_model` loads, unless it exists."""
    output_directory = _get_exported_path(inputs, variant).parent
    if output_directory.exists():
        return
    xraydet.export_model(
        [
            f"checkpoint={inputs.get_checkpoint_path('yolo')}",
            *EXPORT_OVERRIDES[output_directory.name],
            f"image_size={EXPORT_IMAGE_SIZE}",
            f"source={inputs.originals_directory}",
            f"output_dir={output_directory}",
        ]
    )


def time_exported_model(inputs: BenchmarkInputs, variant: str) -> Timing:
    """Time an exported YOLO11n, from an image file to its boxes.

    Args:
        inputs: Locates the exported files.
        variant: `onnx`, `openvino`, `int8`, or `best`, which is `int8` for xraydet and PyTorch for the peer.
    """
    return time_steady_state_detection(xraydet.load(_get_exported_path(inputs, variant)), inputs)


def _get_exported_path(inputs: BenchmarkInputs, variant: str) -> Path:
    directory_name = "int8" if variant == "best" else variant
    file_name = "model.onnx" if variant == "onnx" else "model.xml"
    return inputs.directory / directory_name / file_name


def build_predict_command(inputs: BenchmarkInputs, image_set: str, output_directory: Path) -> list[str]:
    """Return a command line that detects, draws and saves every image. Its whole process is timed."""
    return [
        sys.executable,
        "-m",
        "xraydet",
        "predict",
        f"checkpoint={inputs.get_checkpoint_path('yolo')}",
        f"source={inputs.get_image_directory(image_set)}",
        "device=cpu",
        f"output_dir={output_directory}",
    ]


def time_evaluation(_inputs: BenchmarkInputs) -> Timing:
    """Time matching and COCO mAP. The output is mAP50:95 of the whole split and of each subset."""
    annotations, detection_arrays = make_evaluation_arrays()
    split = _build_split(annotations)
    detections = [Detections(rows[:, :4], rows[:, 5], rows[:, 4].astype(int)) for rows in detection_arrays]
    start_time = time.perf_counter()
    metrics = compute_metrics(match_detections(split, detections, "coco"), split.class_names, "coco", split.subsets)
    milliseconds = 1000 * (time.perf_counter() - start_time)
    subset_values = [subset_metrics["map50_95"] for subset_metrics in metrics["subsets"].values()]
    return Timing(milliseconds, output=[metrics["map50_95"], *subset_values])


def _build_split(annotations: np.ndarray) -> Split:
    """Return a split without image files for the `annotations` of `make_evaluation_arrays`."""
    image_count = len(annotations)
    rows = annotations.reshape(-1, 5)
    subset_indices = np.arange(image_count) % SUBSET_COUNT
    return Split(
        name="val",
        class_names=[str(label) for label in range(NUM_CLASSES)],
        root_directory="",
        files=PackedStrings(map(str, range(image_count))),
        image_sizes=np.zeros((image_count, 2)),
        has_threat=np.ones(image_count, bool),
        annotation_offsets=np.arange(image_count + 1) * ANNOTATIONS_PER_IMAGE,
        annotations=GroundTruth(boxes=rows[:, :4], labels=rows[:, 4].astype(int), crowd=np.zeros(len(rows), bool)),
        subsets={str(index): subset_indices == index for index in range(SUBSET_COUNT)},
    )
