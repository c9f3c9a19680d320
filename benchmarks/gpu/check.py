"""Correctness on the GPU, through the public API, on synthetic bags."""

import math
import statistics
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

import xraydet
from benchmarks.gpu.processes import BenchmarkConfig
from benchmarks.speed.xraydet_workloads import train_with_callback
from xraydet.engine import Callback
from xraydet.engine.trainer import Trainer

MODEL_NAMES = ("yolo11_ors", "rpr_detr")
REFERENCE_OVERRIDES = ["precision=fp32", "cuda_graphs=false", "augment_on_device=false"]
DEFAULT_VARIANT: dict[str, list[str]] = {"defaults": []}
OTHER_VARIANTS = {
    "fp16": ["precision=fp16"],
    "fp32, augmented on the device": ["precision=fp32", "augment_on_device=true"],
}
LOSS_TOLERANCE = 0.1
"""Of the mean relative difference between two loss curves. Label assignment is discontinuous, so they drift apart."""
MAP50_TOLERANCE = 0.03

Row = dict[str, Any]


class LossRecorder(Callback):
    """Records the total loss of each step."""

    def __init__(self) -> None:
        self.losses: list[float] = []

    def after_step(self, trainer: Trainer) -> None:
        self.losses.append(float(sum(trainer.losses.values())))


def train_briefly(config: BenchmarkConfig, model_name: str, overrides: list[str]) -> tuple[list[float], Path]:
    """Train for two epochs of 12 steps. Return the losses and the run directory."""
    run_directory = Path(tempfile.mkdtemp(dir=config.directory))
    data = ["data=synthetic", f"data.root={config.directory}", "data.train=48", "data.val=8", "data.test=0"]
    solver = ["solver.batch_size=4", "solver.nominal_batch_size=null", "solver.warmup_steps=5", "solver.epochs=2"]
    run = ["image_size=128", "workers=0", "test=false", "plots=false", f"device={config.device}"]
    recorder = LossRecorder()
    experiment = [f"experiment={model_name}_opixray", "solver.warmup_epochs=0"]
    train_with_callback([*experiment, *data, *solver, *run, *overrides, f"output_dir={run_directory}"], recorder)
    return recorder.losses, run_directory


def check_loss_curves(config: BenchmarkConfig, model_name: str, variants: dict[str, list[str]]) -> list[Row]:
    """Compare the loss curve of each variant with that of eager fp32 steps on batches from the CPU."""
    reference_losses, _ = train_briefly(config, model_name, REFERENCE_OVERRIDES)
    rows = []
    for variant_name, overrides in variants.items():
        losses, _ = train_briefly(config, model_name, overrides)
        error = statistics.mean(
            abs(loss / expected - 1) for loss, expected in zip(losses, reference_losses, strict=True)
        )
        rows.append(_build_row(f"{model_name}: loss curve, {variant_name}", error, LOSS_TOLERANCE))
    return rows


def check_trained_model(config: BenchmarkConfig) -> list[Row]:
    """Train the demo, on two GPUs if there are two. Compare its mAP50 on the CPU with that on the GPU and TensorRT."""
    run_directory = config.directory / "demo"
    run = [f"device={config.device}", f"devices={2 if torch.cuda.device_count() > 1 else 1}", "plots=false"]
    result = xraydet.train(["experiment=demo", f"data.root={config.directory}", *run, f"output_dir={run_directory}"])
    data = ["data=synthetic", f"data.root={config.directory}", "plots=false"]

    def evaluate_map50(checkpoint: Path, device: str) -> float:
        output_directory = tempfile.mkdtemp(dir=config.directory)
        overrides = [f"checkpoint={checkpoint}", f"device={device}", f"output_dir={output_directory}"]
        return xraydet.evaluate([*data, *overrides])["map50"]

    checkpoints = {"PyTorch": result.best_checkpoint}
    if config.device == "cuda" and find_spec("tensorrt"):
        export = [f"checkpoint={result.best_checkpoint}", "format=tensorrt", f"output_dir={run_directory}/engine"]
        xraydet.export_model(export)
        checkpoints["TensorRT"] = run_directory / "engine/model.engine"
    else:
        print("TensorRT is not checked: it needs a GPU, and pip install '.[tensorrt]'.")
    cpu_map50 = evaluate_map50(result.best_checkpoint, "cpu")
    rows = [_build_row("demo: 1 - mAP50", 1 - cpu_map50, 0.2)]
    for name, checkpoint in checkpoints.items():
        error = abs(evaluate_map50(checkpoint, config.device) - cpu_map50)
        rows.append(_build_row(f"demo: mAP50 of {name} against the CPU's", error, MAP50_TOLERANCE))
    return rows


def run_checks(config: BenchmarkConfig, *, is_complete: bool) -> bool:
    """Print a table of checks, and return whether all passed. Unless `is_complete`, only the defaults are checked."""
    variants = DEFAULT_VARIANT | OTHER_VARIANTS if is_complete else DEFAULT_VARIANT
    if config.device == "cpu":
        variants.pop("fp16", None)
    rows = [row for model_name in MODEL_NAMES for row in check_loss_curves(config, model_name, variants)]
    if is_complete:
        rows += check_trained_model(config)
    print(tabulate(rows, "keys", "github", floatfmt=".3g"), flush=True)
    return all(row["Passed"] for row in rows)


def _build_row(description: str, error: float, tolerance: float) -> Row:
    return {
        "Check": description,
        "Error": error,
        "Limit": tolerance,
        "Passed": math.isfinite(error) and error <= tolerance,
    }
