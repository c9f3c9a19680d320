"""From an image array on the host to boxes on the host, for a batch of one, with random weights."""

import itertools
from collections.abc import Callable
from functools import partial

import cv2
import numpy as np
import torch

import xraydet
from benchmarks import peers
from benchmarks.gpu.processes import BenchmarkConfig, MetricsReporter, Workload
from benchmarks.models import build_seeded_model
from benchmarks.speed.inputs import save_checkpoint
from xraydet.analysis.efficiency import measure_median_seconds
from xraydet.config.schema import PreprocessConfig
from xraydet.data.images import read_image

TIMED_IMAGE_COUNT = 20


def _report_latencies(
    config: BenchmarkConfig, report_metrics: MetricsReporter, detect: Callable[[np.ndarray], object]
) -> None:
    """Report `ms` for scans whose long side is the input's, and the time for scans of the scanner's size."""
    native_images = [read_image(path) for path in sorted((config.directory / "images").iterdir())[:TIMED_IMAGE_COUNT]]
    scale = config.image_size / max(native_images[0].shape)
    resized_images = [cv2.resize(image, None, fx=scale, fy=scale) for image in native_images]

    def measure_latency_ms(images: list[np.ndarray]) -> float:
        image_cycle = itertools.cycle(images)
        return 1000 * measure_median_seconds(lambda: detect(next(image_cycle)), config.steps_per_epoch)

    while True:
        report_metrics({"ms": measure_latency_ms(resized_images), "native scan ms": measure_latency_ms(native_images)})


def time_xraydet(config: BenchmarkConfig, report_metrics: MetricsReporter, *, model_name: str) -> None:
    """Time `xraydet.load` with its defaults."""
    path = config.directory / f"{model_name}.pt"
    preprocess = PreprocessConfig(size=config.image_size, resize="stretch" if "detr" in model_name else "letterbox")
    save_checkpoint(path, build_seeded_model(f"model={model_name}"), preprocess)
    _report_latencies(config, report_metrics, xraydet.load(path, device=config.device))


def time_ultralytics(config: BenchmarkConfig, report_metrics: MetricsReporter, *, compile: bool | str) -> None:
    """Time `predict` in fp16, with which it uses channels-last format."""
    from ultralytics import YOLO

    model = YOLO("yolo11n.yaml")
    options = {"imgsz": config.image_size, "device": config.device, "quantize": 16, "compile": compile}
    _report_latencies(
        config, report_metrics, lambda image: model.predict(image, verbose=False, **options)[0].boxes.data.cpu()
    )


def time_transformers(config: BenchmarkConfig, report_metrics: MetricsReporter, *, compile: bool) -> None:
    """Time the image processor on the device, the model with bf16 weights, and the post-processing."""
    from transformers import RTDetrImageProcessor

    model = peers.build_transformers_rtdetr_r18().eval()
    model = model.to(config.device, torch.bfloat16, memory_format=torch.channels_last)
    forward = torch.compile(model, mode="reduce-overhead") if compile else model
    processor = RTDetrImageProcessor(size={"height": config.image_size, "width": config.image_size})

    @torch.no_grad()
    def detect_boxes(image: np.ndarray) -> object:
        pixels = processor(images=image, return_tensors="pt", device=config.device)["pixel_values"]
        outputs = forward(pixels.to(config.device, torch.bfloat16))
        return processor.post_process_object_detection(outputs, 0.25, [image.shape[:2]])[0]["boxes"].cpu()

    _report_latencies(config, report_metrics, detect_boxes)


WORKLOADS = [
    Workload("YOLO11-ORS", "YOLO latency", partial(time_xraydet, model_name="yolo11_ors")),
    Workload("YOLO11n", "YOLO latency", partial(time_xraydet, model_name="yolo11n")),
    Workload("Ultralytics", "YOLO latency", partial(time_ultralytics, compile=False), is_peer=True),
    Workload(
        "Ultralytics, compiled",
        "YOLO latency",
        partial(time_ultralytics, compile="reduce-overhead"),
        is_peer=True,
        is_compiled=True,
    ),
    Workload("RPR-DETR", "DETR latency", partial(time_xraydet, model_name="rpr_detr")),
    Workload("RT-DETR-R18", "DETR latency", partial(time_xraydet, model_name="rtdetr_r18")),
    Workload("transformers", "DETR latency", partial(time_transformers, compile=False), is_peer=True),
    Workload(
        "transformers, compiled",
        "DETR latency",
        partial(time_transformers, compile=True),
        is_peer=True,
        is_compiled=True,
    ),
]
