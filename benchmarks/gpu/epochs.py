"""Whole epochs in bf16 at the papers' batch sizes, each with its validation and its checkpoints."""

import math
import os
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import xraydet
from benchmarks import peers
from benchmarks.gpu.processes import BenchmarkConfig, Metrics, MetricsReporter, Workload
from benchmarks.peer_training import get_fastest_train_options
from benchmarks.speed.inputs import EXPERIMENTS, IMAGE_COUNT, write_dataset_yaml
from benchmarks.speed.xraydet_workloads import train_with_callback
from xraydet.acceleration.runtime import Runtime
from xraydet.data import DatasetIndex
from xraydet.data.batch_dataset import TrainBatchDataset
from xraydet.data.cache import ResizedImageCache
from xraydet.engine import Callback
from xraydet.engine.trainer import Trainer
from xraydet.modeling import ATTENTION_BLOCKS

BATCH_SIZES = {"yolo": 32, "detr": 4}
TRAIN_IMAGES_PER_VAL_IMAGE = 8  # as in OPIXray
PEER_VAL_BATCH_SIZE = 16
MAX_EPOCHS = 1000


@ATTENTION_BLOCKS.register("spatial_gate")
class SpatialGate(nn.Module):
    """A user's attention block, which does not declare `capture_safe`."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, 1, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.conv(x).sigmoid()


def get_dataset_path(config: BenchmarkConfig, family: str) -> Path:
    return config.directory / f"{family}.yaml"


def get_val_image_count(config: BenchmarkConfig, family: str) -> int:
    return math.ceil(config.steps_per_epoch * BATCH_SIZES[family] / TRAIN_IMAGES_PER_VAL_IMAGE)


def write_datasets(config: BenchmarkConfig) -> None:
    """Write a dataset for each model family, with as many hard links to the benchmark's images as an epoch needs."""
    val_source_count = IMAGE_COUNT // TRAIN_IMAGES_PER_VAL_IMAGE
    source_indices = {"val": range(val_source_count), "train": range(val_source_count, IMAGE_COUNT)}
    for family, batch_size in BATCH_SIZES.items():
        image_counts = {"train": config.steps_per_epoch * batch_size, "val": get_val_image_count(config, family)}
        for split, image_count in image_counts.items():
            for subdirectory, suffix in (("images", ".jpg"), ("labels", ".txt")):
                link_directory = config.directory / family / split / subdirectory
                link_directory.mkdir(parents=True)
                for index in range(image_count):
                    source_index = source_indices[split][index % len(source_indices[split])]
                    source_path = config.directory / subdirectory / f"{source_index:04}{suffix}"
                    os.link(source_path, link_directory / f"{split}{index}{suffix}")
        write_dataset_yaml(get_dataset_path(config, family), train=f"{family}/train/images", val=f"{family}/val/images")


def get_train_overrides(config: BenchmarkConfig, family: str) -> list[str]:
    return [
        f"experiment={EXPERIMENTS[family]}",
        f"solver.batch_size={BATCH_SIZES[family]}",
        f"image_size={config.image_size}",
        "data=yolo",
        f"data.root='{get_dataset_path(config, family)}'",
    ]


class EpochTimer:
    """Reports the time from the start of each epoch to the start of the next, and the part of it after the steps."""

    def __init__(self, config: BenchmarkConfig, report_metrics: MetricsReporter) -> None:
        self._runtime = Runtime.from_options(config.device)
        self._report_metrics = report_metrics
        self._start_ms: float | None = None
        self._steps_end_ms = 0.0

    def start_epoch(self, previous_epoch_metrics: Metrics | None = None) -> None:
        if self._start_ms is not None:
            end_ms = self._read_clock_ms()
            times = {"ms": end_ms - self._start_ms, "validation and saving ms": end_ms - self._steps_end_ms}
            self._report_metrics(times | (previous_epoch_metrics or {}))
        self._start_ms = self._read_clock_ms()

    def finish_steps(self) -> None:
        self._steps_end_ms = self._read_clock_ms()

    def _read_clock_ms(self) -> float:
        self._runtime.synchronize()
        return 1000 * time.perf_counter()


class EpochReporter(Callback):
    """Drives an `EpochTimer`, and adds the percentage of the steps' time that was spent waiting for data."""

    def __init__(self, timer: EpochTimer) -> None:
        self._timer = timer
        self._wait_fractions: list[float] = []

    def before_epoch(self, trainer: Trainer) -> None:
        self._timer.start_epoch({"data wait %": 100 * statistics.mean(self._wait_fractions or [0])})
        self._wait_fractions.clear()

    def log_scalars(self, trainer: Trainer, scalars: Mapping[str, float]) -> None:
        self._wait_fractions.append(scalars["speed/data_wait"])

    def after_step(self, trainer: Trainer) -> None:
        if trainer.state.position == trainer.steps_per_epoch:
            self._timer.finish_steps()


def train_xraydet(
    config: BenchmarkConfig, report_metrics: MetricsReporter, *, family: str, overrides: Sequence[str]
) -> None:
    """Train by the paper's recipe. The warm-up of the learning rate ends in the first epoch, which is not timed."""
    run_overrides = [
        f"solver.epochs={MAX_EPOCHS}",
        f"solver.warmup_steps={config.steps_per_epoch // 2}",
        "solver.warmup_epochs=0",
        f"device={config.device}",
        "plots=false",
        f"output_dir={tempfile.mkdtemp(dir=config.directory)}",
    ]
    reporter = EpochReporter(EpochTimer(config, report_metrics))
    train_with_callback([*get_train_overrides(config, family), *run_overrides, *overrides], reporter)


def train_ultralytics(config: BenchmarkConfig, report_metrics: MetricsReporter, *, compile: bool | str) -> None:
    from ultralytics import YOLO

    timer = EpochTimer(config, report_metrics)
    model = YOLO("yolo11n.yaml")
    model.add_callback("on_train_epoch_start", lambda _: timer.start_epoch())
    model.add_callback("on_train_epoch_end", lambda _: timer.finish_steps())
    model.train(
        **get_fastest_train_options(config.device),
        data=str(get_dataset_path(config, "yolo")),
        project=tempfile.mkdtemp(dir=config.directory),
        epochs=MAX_EPOCHS,
        imgsz=config.image_size,
        batch=BATCH_SIZES["yolo"],
        optimizer="SGD",
        warmup_epochs=0.5,
        compile=compile,
    )


def train_transformers(config: BenchmarkConfig, report_metrics: MetricsReporter, *, compile: bool) -> None:
    """Train on xraydet's batches, which are on the GPU in advance. There is no EMA, no mAP and no checkpoint."""
    runtime = Runtime.from_options(config.device)
    train_config = xraydet.load_config(get_train_overrides(config, "detr"))
    split = DatasetIndex(train_config.data).get_split("train")
    image_cache = ResizedImageCache(split, train_config.preprocess, max_bytes=0)
    batch_dataset = TrainBatchDataset(
        image_cache, train_config.augment, batch_size=BATCH_SIZES["detr"], epochs=MAX_EPOCHS, seed=0
    )
    batches = []
    for step in range(config.steps_per_epoch):
        images, targets, _ = batch_dataset[step].to(runtime.device)
        batches.append((images / 255, peers.convert_to_transformers_labels(images, targets)))
    val_images = torch.cat([images for images, _ in batches])[: get_val_image_count(config, "detr")].clone()

    model = runtime.move_to_device(peers.build_transformers_rtdetr_r18())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=1e-4, fused=True)
    forward = torch.compile(model) if compile else model
    torch.backends.cudnn.benchmark = True
    timer = EpochTimer(config, report_metrics)
    while True:
        timer.start_epoch()
        model.train()
        for images, labels in batches:
            with runtime.autocast():
                loss = forward(images, labels=labels).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        timer.finish_steps()
        model.eval()
        with torch.no_grad(), runtime.autocast():
            for images in val_images.split(PEER_VAL_BATCH_SIZE):
                model(images).pred_boxes.cpu()


def _list_xraydet_workloads(family: str, model_name: str) -> list[Workload]:
    """`compile=auto` compiles a long run and not a short one, so both are defaults."""
    variants = {
        "": ["compile=false"],
        ", with a plugin block": ["compile=false", "model.attention.neck=[null,null,spatial_gate]"],
        ", compiled": ["compile=true"],
    }
    return [
        Workload(
            f"{model_name} epoch{suffix}",
            model_name,
            partial(train_xraydet, family=family, overrides=overrides),
            is_compiled="compile=true" in overrides,
        )
        for suffix, overrides in variants.items()
    ]


YOLO_WORKLOADS = [
    *_list_xraydet_workloads("yolo", "YOLO11n"),
    *(
        Workload(
            f"Ultralytics epoch, compile={mode}",
            "YOLO11n",
            partial(train_ultralytics, compile=mode),
            is_peer=True,
            is_compiled=bool(mode),
        )
        for mode in (False, "default", "reduce-overhead")
    ),
]
DETR_WORKLOADS = [
    *_list_xraydet_workloads("detr", "RT-DETR-R18"),
    *(
        Workload(
            f"transformers epoch, compile={compile}",
            "RT-DETR-R18",
            partial(train_transformers, compile=compile),
            is_peer=True,
            is_compiled=compile,
        )
        for compile in (False, True)
    ),
]
