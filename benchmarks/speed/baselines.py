"""Time a training step and file to boxes for each baseline and its peer, on a CPU, with random weights.

.venv-peers/bin/python -m benchmarks.speed.baselines SCANS [--models NAME ...]

The two implementations alternate in one process, and so share its allocator. Neither skips the air. The peers of
YOLOv12 are Ultralytics' own YOLO12 models, which are a little larger. YOLOv13's needs its fork in PYTHONPATH.
"""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn
from torchvision.io import decode_image

import xraydet
from benchmarks import peers
from benchmarks.models import NUM_CLASSES, build_seeded_model
from benchmarks.speed.inputs import IMAGE_SIZE, make_random_batch, save_checkpoint
from benchmarks.speed.timing import time_alternately
from xraydet.acceleration.runtime import Runtime
from xraydet.config.schema import PreprocessConfig
from xraydet.data.directories import walk_files
from xraydet.data.images import IMAGE_SUFFIXES
from xraydet.structures import Targets

PEER_NAMES = {
    **{name: name for name in ("yolov5m", "yolov8n", "yolov8m", "yolov9t", "yolov10n", "yolo11m")},
    "yolov12m": "yolo12m",
    "yolov12l": "yolo12l",
    "rtdetr_l": "rtdetr-l",
    "faster_rcnn_r50": "torchvision",
}
FORK_PEER_NAMES = {"yolov13l": "yolov13l"}
SCORE_THRESHOLD = 0.25


def build_step(model: nn.Module, compute_loss: Callable[[], Tensor]) -> Callable[[int], None]:
    """Return a function that runs one step of SGD. Its rate is 0, so that each step does the same work."""
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0, momentum=0.9)

    def run_step(_index: int) -> None:
        compute_loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def build_peer_step(peer_name: str, images: Tensor, targets: Targets) -> Callable[[int], None]:
    if peer_name == "torchvision":
        model = peers.build_torchvision_faster_rcnn(min_size=images.shape[-1], max_size=images.shape[-1])
        rows = zip(*targets, strict=True)
        labels = [{"boxes": boxes[valid], "labels": 1 + classes[valid]} for boxes, classes, valid in rows]
        return build_step(model, lambda: sum(model(list(images / 255), labels).values()))
    model = peers.build_ultralytics_model(peer_name)
    model.nc = NUM_CLASSES
    return build_step(model, lambda: model.loss(peers.convert_to_ultralytics_batch(images, targets))[0].sum())


def build_peer_detector(peer_name: str) -> Callable[[str], object]:
    if peer_name == "torchvision":
        sizes = {"min_size": IMAGE_SIZE, "max_size": IMAGE_SIZE}
        model = peers.build_torchvision_faster_rcnn(**sizes, box_score_thresh=SCORE_THRESHOLD).eval()
        return torch.inference_mode()(lambda path: model([decode_image(path, mode="RGB") / 255]))
    import ultralytics

    detector = (ultralytics.RTDETR if peer_name.startswith("rtdetr") else ultralytics.YOLO)(f"{peer_name}.yaml")
    detector.model = peers.build_ultralytics_model(peer_name)
    thread_count = torch.get_num_threads()
    detector.add_callback("on_predict_start", lambda _: torch.set_num_threads(thread_count))
    options = {"nms": False} if peer_name == "yolov10n" else {}
    return lambda path: detector.predict(path, verbose=False, imgsz=IMAGE_SIZE, device="cpu", **options)


def time_model(model_name: str, image_paths: Sequence[str], options: argparse.Namespace) -> list[Any]:
    """Return a table row: the milliseconds of xraydet and of the peer and their ratio, for both workloads."""
    peer_name = (PEER_NAMES | FORK_PEER_NAMES)[model_name]
    model = Runtime.from_options("cpu").move_to_device(build_seeded_model(f"model={model_name}"))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.pt")
        resize = "stretch" if model_name == "rtdetr_l" else "letterbox"
        save_checkpoint(path, model, PreprocessConfig(size=IMAGE_SIZE, resize=resize))
        detector = xraydet.load(path, device="cpu")
    detect_ms, peer_detect_ms = time_alternately([detector, build_peer_detector(peer_name)], image_paths)

    images, targets = make_random_batch(options.batch_size, options.train_size)
    channels_last_images = images.contiguous(memory_format=torch.channels_last)  # as the loader delivers them
    step = build_step(model, lambda: sum(model.compute_losses(channels_last_images, targets).values()))
    step_ms, peer_step_ms = time_alternately([step, build_peer_step(peer_name, images, targets)], range(options.steps))
    row = [model_name, step_ms, peer_step_ms, peer_step_ms / step_ms, detect_ms, peer_detect_ms]
    return [*row, peer_detect_ms / detect_ms]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scans", type=Path, help="a directory of JPEG scans")
    parser.add_argument("--models", nargs="+", choices=PEER_NAMES | FORK_PEER_NAMES, default=list(PEER_NAMES))
    parser.add_argument("--scan-count", type=int, default=6)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--train-size", type=int, default=320)
    options = parser.parse_args()
    image_paths = list(islice(walk_files(options.scans, IMAGE_SUFFIXES), options.scan_count))
    rows = [time_model(model_name, image_paths, options) for model_name in options.models]
    headers = ["Model", "Step ms", "Peer ms", "Ratio", "File to boxes ms", "Peer ms", "Ratio"]
    print(tabulate(rows, headers, "github", floatfmt=["", *[".0f", ".0f", ".2f"] * 2]))


if __name__ == "__main__":
    main()
