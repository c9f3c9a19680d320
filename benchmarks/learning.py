"""Check that the baselines learn, from scratch, on real scans.

python -m benchmarks.learning overfit DATA.yaml                    # each model, on 16 training scans
.venv-peers/bin/python -m benchmarks.learning peer DATA.yaml       # short runs against Ultralytics', with several seeds
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

import xraydet
from benchmarks.peer_training import score_ultralytics, train_ultralytics
from benchmarks.speed.inputs import write_dataset_yaml, write_yolo_labels
from benchmarks.speed.xraydet_workloads import train_with_callback
from xraydet.cli import allocator
from xraydet.config.data import DataConfig
from xraydet.data import DatasetIndex
from xraydet.engine import Callback
from xraydet.engine.trainer import Trainer

BASELINES = [
    *("yolov5m", "yolov8n", "yolov8m", "yolov9t", "yolov10n", "yolo11m", "yolov12m", "yolov12l", "yolov13l"),
    *("rtdetr_l", "faster_rcnn_r50"),
]
PEER_MODELS = ["yolov8n", "yolov10n"]
OVERFIT_IMAGE_COUNT = 16
OVERFIT_TARGET_MAP50 = 0.9
MIN_BOX_SIDE = 16
"""The task-aligned assigner gives a smaller box no weight until a prediction fits it, which may never happen here."""
OVERFIT_REPEATS_PER_EPOCH = 15
OVERFIT_OVERRIDES = {
    "rtdetr_l": ["solver.lr=0.0003", "model.head.queries=30", "model.head.denoising=20"],
    "faster_rcnn_r50": ["solver.lr=0.0003", "model.head.samples=32", "model.rpn.test_proposals=100"],
}
"""The numbers of queries and proposals suit 640 pixels, and would take most of the time. They add no parameters."""


class StopAtTarget(Callback):
    """Ends the run at the first validation that reaches `OVERFIT_TARGET_MAP50`, and records the latest one."""

    def __init__(self) -> None:
        self.result: dict[str, float] = {}

    def after_validation(self, trainer: Trainer, metrics: Mapping[str, Any]) -> None:
        self.result = {"Steps": trainer.step, "mAP50": metrics["map50"]}
        if metrics["map50"] >= OVERFIT_TARGET_MAP50:
            trainer.request_stop()


def get_common_overrides(model_name: str, options: argparse.Namespace, directory: str) -> list[str]:
    return [
        f"model={model_name}",
        "data=yolo",
        f"data.root={options.data}",
        "solver=short",
        f"solver.epochs={options.epochs}",
        f"image_size={options.image_size}",
        f"device={options.device}",
        "workers=0",
        "plots=false",
        f"output_dir={directory}/run",
    ]


def write_overfit_dataset(source_path: Path, image_size: int, directory: Path) -> Path:
    """Write random suitable training scans as the validation split, and copies of them as the training split.

    A scan is suitable if its boxes are at least `MIN_BOX_SIDE` pixels wide and high at `image_size`. The copies
    lengthen an epoch, since each one ends with a validation and a checkpoint.
    """
    split = DatasetIndex(DataConfig(name="yolo", root=str(source_path))).get_split("train")

    def is_suitable(index: int) -> bool:
        height, width = split.image_sizes[index]
        boxes = split.get_ground_truth(index).boxes * image_size / [width, height, width, height]
        return len(boxes) > 0 and (boxes[:, 2:] - boxes[:, :2]).min() >= MIN_BOX_SIDE

    for kind in ("images", "labels"):
        (directory / "val" / kind).mkdir(parents=True)
    for index in islice(filter(is_suitable, np.random.default_rng(0).permutation(len(split))), OVERFIT_IMAGE_COUNT):
        image_path = Path(shutil.copy(split.get_image_path(index), directory / "val/images"))
        write_yolo_labels(directory / "val/labels" / f"{image_path.stem}.txt", split, index)
    for kind, repeat in product(("images", "labels"), range(OVERFIT_REPEATS_PER_EPOCH)):
        shutil.copytree(directory / "val" / kind, directory / "train" / kind / str(repeat))
    write_dataset_yaml(directory / "data.yaml", train="train/images", val="val/images")
    return directory / "data.yaml"


def overfit_model(model_name: str, options: argparse.Namespace) -> dict[str, Any]:
    """Train and validate on the same scans, without augmentation, and return a table row."""
    callback = StopAtTarget()
    with tempfile.TemporaryDirectory() as directory:
        overrides = [
            *get_common_overrides(model_name, options, directory),
            f"data.root={write_overfit_dataset(options.data, options.image_size, Path(directory))}",
            "data.allow_overlap=true",
            "augment=none",
            "resize=stretch",  # a letterbox is padded differently in training and validation
            "solver.batch_size=8",
            "solver.warmup_epochs=0",
            "solver.warmup_steps=10",
            "solver.ema_decay=0",
            *OVERFIT_OVERRIDES.get(model_name, []),
        ]
        train_with_callback(overrides, callback)
    row = {"Model": model_name, **callback.result}
    print(row, file=sys.stderr, flush=True)
    return row


def get_peer_recipe_overrides(model_name: str, options: argparse.Namespace) -> list[str]:
    """Return the equivalents of what Ultralytics has changed since the papers' time, unless `--papers-recipe` is set.

    It widens thin boxes to 16 pixels for assignment, leaves a quarter of the images unscaled, and has an EMA that spans
    about 30 of a short run's 500 updates.
    """
    if options.papers_recipe:
        return []
    overrides = ["solver.ema_ramp=150", "augment.unscaled=0.25", "model.head.assigner={name:task_aligned,min_side:16}"]
    if model_name == "yolov10n":
        overrides.append("model.head.one_to_one_assigner={name:task_aligned,top_k:1,min_side:16}")
    return overrides


def train_short_run(implementation: str, model_name: str, options: argparse.Namespace, seed: int) -> float:
    """Train `xraydet` or `ultralytics` with the values of `solver=short`, and return the validation mAP50."""
    with tempfile.TemporaryDirectory() as directory:
        overrides = [*get_common_overrides(model_name, options, directory), f"seed={seed}", "augment.close_mosaic=2"]
        if implementation == "xraydet":
            overrides += [f"validate_every={options.epochs}", *get_peer_recipe_overrides(model_name, options)]
            return xraydet.train(overrides).metrics["map50"]
        solver = xraydet.load_config(overrides).solver
        shared_options = {"imgsz": options.image_size, "device": options.device, "project": directory, "workers": 0}
        if model_name == "yolov10n":
            shared_options["nms"] = False  # selects the one-to-one head
        model = train_ultralytics(
            model_name,
            options.data,
            seed=seed,
            epochs=solver.epochs,
            batch=solver.batch_size,
            nbs=solver.batch_size,
            optimizer="AdamW",
            lr0=solver.lr,
            momentum=solver.momentum,
            warmup_epochs=solver.warmup_epochs,
            warmup_bias_lr=0.0,
            close_mosaic=2,
            val=False,
            **shared_options,
        )
        return score_ultralytics(model, options.data, "val", **shared_options)["map50"]


def check_overfitting(executor: Executor, options: argparse.Namespace) -> bool:
    rows = list(executor.map(partial(overfit_model, options=options), options.models or BASELINES))
    print(tabulate(rows, "keys", "github", floatfmt=".3f"))
    return all(row["mAP50"] >= OVERFIT_TARGET_MAP50 for row in rows)


def check_against_peer(executor: Executor, options: argparse.Namespace) -> bool:
    """Return whether each model's mean is below the peer's by at most the wider of the two ranges over the seeds."""
    model_names = options.models or PEER_MODELS
    pending_scores = {
        (model_name, implementation): executor.map(
            partial(train_short_run, implementation, model_name, options), range(options.seeds)
        )
        for model_name in model_names
        for implementation in ("xraydet", "ultralytics")
    }
    scores = {key: list(values) for key, values in pending_scores.items()}
    rows = [[*key, statistics.mean(values), *values] for key, values in scores.items()]
    headers = ["Model", "Tool", "Mean mAP50", *(f"Seed {seed}" for seed in range(options.seeds))]
    print(tabulate(rows, headers, "github", floatfmt=".3f"))

    def matches_peer(model_name: str) -> bool:
        own_scores = scores[model_name, "xraydet"]
        peer_scores = scores[model_name, "ultralytics"]
        spread = max(max(values) - min(values) for values in (own_scores, peer_scores))
        return statistics.mean(own_scores) >= statistics.mean(peer_scores) - spread

    return all(map(matches_peer, model_names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["overfit", "peer"])
    parser.add_argument("data", type=lambda text: Path(text).absolute(), help="the YAML file of a YOLO-format dataset")
    parser.add_argument("--models", nargs="+")
    parser.add_argument("--image-size", type=int, default=96)
    parser.add_argument("--epochs", type=int, help="by default at most 20 for `overfit`, and 10 for `peer`")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--papers-recipe", action="store_true", help="keep xraydet's default assigner and EMA")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="the number of concurrent runs")
    options = parser.parse_args()
    options.epochs = options.epochs or {"overfit": 20, "peer": 10}[options.check]
    run_check = check_overfitting if options.check == "overfit" else check_against_peer
    os.environ[allocator.VARIABLE] = allocator.TUNABLES  # the runs of both tools get the command line's allocator
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as executor:
        if not run_check(executor, options):
            sys.exit("FAILED")


if __name__ == "__main__":
    main()
