"""The peers' workloads, with their fastest ordinary options, such as all threads and a RAM cache.

Each public function but `write_ultralytics_checkpoint` has a counterpart in `xraydet_workloads`, which documents it.
"""

import contextlib
import io
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks import peers
from benchmarks.models import NUM_CLASSES
from benchmarks.speed.inputs import (
    BATCH_SIZES,
    EPOCH_COUNT,
    EXPORT_IMAGE_SIZE,
    IMAGE_SIZE,
    SUBSET_COUNT,
    BenchmarkInputs,
    make_evaluation_arrays,
    make_random_batch,
    write_dataset_yaml,
)
from benchmarks.speed.interleaving import get_active_seconds, yield_time_slice
from benchmarks.speed.timing import (
    DetectFunction,
    Timing,
    time_detection,
    time_median_call,
    time_steady_state_detection,
)
from xraydet.checkpoint import Checkpoint

ULTRALYTICS_CHECKPOINT = "ultralytics.pt"
EXPORTED_FILE_NAMES = {
    "onnx": "ultralytics.onnx",
    "openvino": "ultralytics_openvino_model",
    "int8": "ultralytics_int8_openvino_model",
    "best": ULTRALYTICS_CHECKPOINT,
}
PREDICT_SCRIPT = """
import sys, torch
from ultralytics import YOLO
weights, source, output_directory, thread_count = sys.argv[1:]
model = YOLO(weights)
model.add_callback("on_predict_start", lambda _: torch.set_num_threads(int(thread_count)))
for _ in model.predict(source, stream=True, device="cpu", iou=0.5, save=True, save_txt=True, project=output_directory):
    pass
"""


def write_ultralytics_checkpoint(inputs: BenchmarkInputs) -> None:
    """Convert the YOLO11n checkpoint of `inputs` to Ultralytics' format."""
    model = peers.build_ultralytics_model("yolo11n")
    peers.copy_weights_to_ultralytics(Checkpoint.load(inputs.get_checkpoint_path("yolo")).build_model(), model)
    del model.args
    content = {"model": model, "train_args": {"imgsz": IMAGE_SIZE, "task": "detect"}}
    torch.save(content, inputs.directory / ULTRALYTICS_CHECKPOINT)


def time_batch_loading(inputs: BenchmarkInputs) -> Timing:
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset
    from ultralytics.data.utils import check_det_dataset

    batch_size = BATCH_SIZES["yolo"]
    dataset_info = check_det_dataset(str(inputs.get_dataset_path("yolo")), autodownload=False)
    config = get_cfg(overrides={"imgsz": IMAGE_SIZE, "cache": "ram"})
    dataset = build_yolo_dataset(config, dataset_info["train"], batch_size, dataset_info)

    def load_batch(step: int) -> object:
        indices = range(step * batch_size, (step + 1) * batch_size)
        return dataset.collate_fn([dataset[index % len(dataset)] for index in indices])

    return time_median_call(load_batch, range(40), warmup_count=10)


def time_loss(_inputs: BenchmarkInputs, family: str) -> Timing:
    compute_loss, model_outputs = _prepare_ultralytics_loss() if family == "yolo" else _prepare_transformers_loss()
    for tensor in model_outputs:
        tensor.requires_grad_()

    def compute_gradients(_step: int) -> None:
        torch.autograd.grad(compute_loss().sum(), model_outputs, allow_unused=True)

    return time_median_call(compute_gradients, range(30))


@torch.no_grad()
def _prepare_ultralytics_loss() -> tuple[Callable[[], Tensor], list[Tensor]]:
    """Run the model once. Return a function that computes the loss, and the model outputs that it depends on."""
    images, targets = make_random_batch(BATCH_SIZES["yolo"])
    model = peers.build_ultralytics_model("yolo11n").train()
    batch = peers.convert_to_ultralytics_batch(images, targets)
    outputs = model(batch["img"])
    criterion = model.init_criterion()
    return lambda: criterion(outputs, batch)[0], [outputs["boxes"], outputs["scores"]]


@torch.no_grad()
def _prepare_transformers_loss() -> tuple[Callable[[], Tensor], list[Tensor]]:
    """The same for transformers, whose `forward` calls the criterion. A spy records that call's arguments."""
    images, targets = make_random_batch(BATCH_SIZES["detr"])
    model = peers.build_transformers_rtdetr_r18().train()
    criterion = model.loss_function
    with patch.object(model, "_loss_function", create=True, wraps=criterion) as spy:
        model(images / 255, labels=peers.convert_to_transformers_labels(images, targets))
    args, kwargs = spy.call_args
    outputs = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf.dim() > 2]
    return lambda: criterion(*args, **kwargs)[0], outputs


def time_epoch(inputs: BenchmarkInputs, family: str) -> Timing:
    return _time_ultralytics_epoch(inputs) if family == "yolo" else _time_transformers_epoch(inputs)


def _time_ultralytics_epoch(inputs: BenchmarkInputs) -> Timing:
    from ultralytics import YOLO

    start_times: list[float] = []
    end_times: list[float] = []
    model = YOLO("yolo11n.yaml")
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(inputs.thread_count))
    model.add_callback("on_train_epoch_start", lambda _: start_times.append(get_active_seconds()))
    model.add_callback("on_train_epoch_end", lambda _: end_times.append(get_active_seconds()))
    model.add_callback("on_train_batch_start", lambda _: yield_time_slice())
    with tempfile.TemporaryDirectory() as directory:
        model.train(
            data=str(inputs.get_dataset_path("yolo")),
            project=directory,
            device="cpu",
            imgsz=IMAGE_SIZE,
            batch=BATCH_SIZES["yolo"],
            epochs=EPOCH_COUNT,
            optimizer="SGD",
            close_mosaic=0,
            cache="ram",
            compile=inputs.compile_peers,
            deterministic=False,
            plots=False,
        )
    return Timing(1000 * (end_times[EPOCH_COUNT - 1] - start_times[EPOCH_COUNT - 1]))


def _time_transformers_epoch(inputs: BenchmarkInputs) -> Timing:
    """transformers has no detection recipe, so it trains on xraydet's batches, loaded in advance, and has no EMA."""
    from benchmarks.speed.xraydet_workloads import build_batch_dataset

    model = peers.build_transformers_rtdetr_r18().train()
    batch_dataset = build_batch_dataset(inputs, "detr")
    batches = [batch_dataset[step] for step in range(batch_dataset.steps_per_epoch)]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=1e-4, fused=True)
    forward = torch.compile(model) if inputs.compile_peers else model
    for _ in range(EPOCH_COUNT):
        start_time = get_active_seconds()
        for images, targets, _ in batches:
            yield_time_slice()
            labels = peers.convert_to_transformers_labels(images, targets)
            forward(images.contiguous() / 255, labels=labels).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    return Timing(1000 * (get_active_seconds() - start_time))


def time_inference(inputs: BenchmarkInputs, family: str, image_set: str) -> Timing:
    if family == "yolo":
        detect = _load_ultralytics_detector(inputs, ULTRALYTICS_CHECKPOINT, IMAGE_SIZE)
    else:
        detect = _load_transformers_detector(inputs)
    return time_detection(detect, inputs, family, image_set)


def export_model(inputs: BenchmarkInputs, variant: str) -> None:
    """Export for one fixed input size, which is Ultralytics' default and its fastest option."""
    from ultralytics import YOLO

    if (inputs.directory / EXPORTED_FILE_NAMES[variant]).exists():
        return
    export_options: dict[str, Any] = {"format": "onnx" if variant == "onnx" else "openvino", "imgsz": EXPORT_IMAGE_SIZE}
    if variant == "int8":
        calibration_dataset = inputs.get_dataset_path("calibration")
        write_dataset_yaml(calibration_dataset, train="yolo.txt", val="yolo.txt")
        export_options.update(quantize=8, data=str(calibration_dataset))
    # Its OpenVINO export calls torch.jit.trace, which torch has removed. OpenVINO accepts an exported program too.
    with patch("torch.jit.trace", lambda model, image, **_: torch.export.export(model, (image,)), create=True):
        YOLO(inputs.directory / ULTRALYTICS_CHECKPOINT).export(**export_options)


def time_exported_model(inputs: BenchmarkInputs, variant: str) -> Timing:
    """Ultralytics has no options for a runtime's threads and precision, so xraydet's are patched in."""
    import onnxruntime
    import openvino

    original_session_class = onnxruntime.InferenceSession
    original_compile_model = openvino.Core.compile_model

    def create_session(path: str, *_args: Any, **_kwargs: Any) -> Any:
        session_options = onnxruntime.SessionOptions()
        session_options.intra_op_num_threads = inputs.thread_count
        return original_session_class(path, session_options)

    def compile_model(core: Any, model: Any, **_kwargs: Any) -> Any:
        properties = {
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": inputs.thread_count,
            "ENABLE_HYPER_THREADING": True,
        }
        return original_compile_model(core, model, "CPU", properties)

    with (
        patch.object(onnxruntime, "InferenceSession", create_session),
        patch.object(openvino.Core, "compile_model", compile_model),
    ):
        detect = _load_ultralytics_detector(inputs, EXPORTED_FILE_NAMES[variant], EXPORT_IMAGE_SIZE)
        return time_steady_state_detection(detect, inputs)


def _load_ultralytics_detector(inputs: BenchmarkInputs, file_name: str, image_size: int) -> DetectFunction:
    from ultralytics import YOLO

    model = YOLO(inputs.directory / file_name, task="detect")
    model.add_callback("on_predict_start", lambda _: torch.set_num_threads(inputs.thread_count))
    compile = inputs.compile_peers and file_name == ULTRALYTICS_CHECKPOINT

    def detect_boxes(image_path: str) -> Tensor:
        results = model.predict(image_path, verbose=False, imgsz=image_size, device="cpu", iou=0.5, compile=compile)
        return results[0].boxes.xyxy

    return detect_boxes


def _load_transformers_detector(inputs: BenchmarkInputs) -> DetectFunction:
    from PIL import Image
    from transformers import RTDetrImageProcessor

    model = peers.build_transformers_rtdetr_r18().eval()
    peers.copy_weights_to_transformers(Checkpoint.load(inputs.get_checkpoint_path("detr")).build_model(), model)
    forward = torch.compile(model) if inputs.compile_peers else model
    processor = RTDetrImageProcessor()

    @torch.inference_mode()
    def detect_boxes(image_path: str) -> object:
        image = Image.open(image_path).convert("RGB")
        outputs = forward(**processor(images=image, return_tensors="pt"))
        return processor.post_process_object_detection(outputs, 0.25, [(image.height, image.width)])

    return detect_boxes


def build_predict_command(inputs: BenchmarkInputs, image_set: str, output_directory: Path) -> list[str]:
    """Use a script, because Ultralytics' own command line would run on one thread."""
    return [
        sys.executable,
        "-c",
        PREDICT_SCRIPT,
        str(inputs.directory / ULTRALYTICS_CHECKPOINT),
        f"{inputs.get_image_directory(image_set)}/**/*.jpg",
        str(output_directory),
        str(inputs.thread_count),
    ]


def time_evaluation(_inputs: BenchmarkInputs) -> Timing:
    """Run pycocotools for all areas at 100 detections only, which is what xraydet reports. Loading is not timed."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    annotations, detections = make_evaluation_arrays()
    image_ids = list(range(len(annotations)))
    subsets = [image_ids[offset::SUBSET_COUNT] for offset in range(SUBSET_COUNT)]
    coco_ground_truth = COCO()
    coco_ground_truth.dataset = {
        "info": {},
        "images": [{"id": image_id} for image_id in image_ids],
        "categories": [{"id": label} for label in range(NUM_CLASSES)],
        "annotations": [entry | {"id": index} for index, entry in enumerate(_convert_to_coco(annotations), 1)],
    }
    map_values = []
    with contextlib.redirect_stdout(io.StringIO()):
        coco_ground_truth.createIndex()
        coco_detections = coco_ground_truth.loadRes(_convert_to_coco(detections))
        start_time = time.perf_counter()
        for evaluated_ids in (image_ids, *subsets):
            evaluator = COCOeval(coco_ground_truth, coco_detections, "bbox")
            evaluator.params.imgIds = evaluated_ids
            evaluator.params.maxDets = [100]
            evaluator.params.areaRng = evaluator.params.areaRng[:1]
            evaluator.evaluate()
            evaluator.accumulate()
            map_values.append(float(evaluator.eval["precision"].mean()))
    return Timing(1000 * (time.perf_counter() - start_time), output=map_values)


def _convert_to_coco(rows_per_image: np.ndarray) -> list[dict[str, Any]]:
    """Convert either array of `make_evaluation_arrays` to COCO entries. An annotation gets the score 0."""
    entries = []
    for image_id, rows in enumerate(rows_per_image.tolist()):
        for row in rows:
            x1, y1, x2, y2, label = row[:5]
            entries.append(
                {
                    "image_id": image_id,
                    "category_id": int(label),
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "score": row[5] if len(row) > 5 else 0,
                    "area": 1,
                    "iscrowd": 0,
                }
            )
    return entries
