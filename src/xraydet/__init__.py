"""Find prohibited items in X-ray baggage scans.

Each command is a function that takes a config from `load_config`, or a list of overrides, and returns its result. It
writes the same files as the command, and raises `UserError` where the command exits with a message. torch and Hydra are
imported on first use.
"""

from __future__ import annotations

import signal
from typing import TYPE_CHECKING, Any, Literal, overload

from xraydet.errors import TrainingInterrupted, UserError
from xraydet.faults import ScanError
from xraydet.workflows.errors import IncompleteResultError

if TYPE_CHECKING:
    from collections.abc import Sequence
    from pathlib import Path

    from xraydet.config import schema
    from xraydet.config.convert import ConvertConfig
    from xraydet.config.report import ReportConfig
    from xraydet.inference.predictor import Predictor
    from xraydet.modeling import DetectionModel
    from xraydet.workflows.calibrate import CalibrationResult
    from xraydet.workflows.predict import PredictResult
    from xraydet.workflows.train import TrainResult

__all__ = [
    "IncompleteResultError",
    "ScanError",
    "UserError",
    "audit_dataset",
    "build_model",
    "calibrate",
    "convert_dataset",
    "evaluate",
    "explain_model",
    "export_model",
    "load",
    "load_config",
    "predict",
    "profile_model",
    "train",
    "write_report",
]


@overload
def load_config(
    overrides: Sequence[str] = (), command: Literal["train"] = "train", config_dir: str | Path | None = None
) -> schema.TrainConfig: ...
@overload
def load_config(overrides: Sequence[str], command: str, config_dir: str | Path | None = None) -> Any: ...
def load_config(overrides: Sequence[str] = (), command: str = "train", config_dir: str | Path | None = None) -> Any:
    """Compose and validate the config of a command.

    Args:
        overrides: As on the command line, such as `["experiment=demo", "solver.epochs=1"]`.
        command: The name of the command on the command line, such as "eval".
        config_dir: A directory with further choices for the groups, as for `--config-dir`.

    Returns:
        An immutable pydantic model. `model_copy(update=...)` returns a variant, which is validated when it is used.

    Raises:
        UserError: If an override is invalid. A component's options are validated when it is built.
    """
    from xraydet.config.compose import compose_config
    from xraydet.workflows.dispatch import build_command_config, require_command

    require_command(command)
    if not isinstance(overrides, list | tuple) or not all(isinstance(override, str) for override in overrides):
        raise UserError(f'overrides must be a list of strings, such as ["experiment=demo"], not {overrides!r}.')
    return build_command_config(command, compose_config(command, overrides, config_dir))


def build_model(config: schema.TrainConfig | Sequence[str], num_classes: int) -> DetectionModel:
    """Import `config.plugins`, and build `config.model` on the CPU, with initial weights from torch's global RNG.

    Args:
        config: A training config, which needs no dataset, or its overrides.
        num_classes: The number of foreground classes.

    Returns:
        An `nn.Module` in training mode. Its methods take uint8 RGB images [B, 3, H, W].
    """
    from xraydet.modeling import build_detector
    from xraydet.workflows.dispatch import revalidate_config
    from xraydet.workflows.plugins import activate_plugins

    train_config = revalidate_config("train", _convert_to_config("train", config))
    if num_classes < 1:
        raise UserError(f"num_classes must be at least 1, not {num_classes}.")
    with activate_plugins(train_config.plugins):
        return build_detector(
            train_config.model, num_classes, pad_value=train_config.pad, image_size=train_config.image_size
        )


def train(config: schema.TrainConfig | Sequence[str]) -> TrainResult:
    """Train a detector or resume a run, and return its metrics and checkpoint paths.

    Raises:
        KeyboardInterrupt: After Ctrl-C, once the run is saved for `resume`.
    """
    try:
        return _run_command("train", config)
    except TrainingInterrupted as interruption:
        if interruption.code != 128 + signal.SIGINT:
            raise  # After SIGTERM the process has to exit.
        raise KeyboardInterrupt(interruption.message) from None


def evaluate(config: schema.EvalConfig | Sequence[str]) -> dict[str, Any]:
    """Score a model or a predictions file on a split, and return the content of `metrics.json`.

    Raises:
        IncompleteResultError: If a scan gave no result. The metrics count its annotations as missed.
    """
    return _run_command("eval", config)


def predict(config: schema.PredictConfig | Sequence[str]) -> PredictResult:
    """Screen the scans in `source`, and return their statuses and detections.

    Raises:
        IncompleteResultError: If a bag has the status `error`, or a picture could not be written.
    """
    return _run_command("predict", config)


def calibrate(config: schema.CalibrateConfig | Sequence[str]) -> CalibrationResult:
    """Write a model with thresholds for `false_alarm_rate`, and return its path and the calibration report."""
    return _run_command("calibrate", config)


def export_model(config: schema.ExportConfig | Sequence[str]) -> Path:
    """Convert a checkpoint to ONNX, OpenVINO or TensorRT, and return the path of the exported file."""
    return _run_command("export", config)


def audit_dataset(config: schema.AuditConfig | Sequence[str]) -> dict[str, Any]:
    """Check a dataset for invalid files, leaks and wrong labels, and return the content of `audit.json`."""
    return _run_command("audit", config)


def convert_dataset(config: ConvertConfig | Sequence[str]) -> dict[str, Any]:
    """Write a dataset with its splits as YOLO or COCO, and return the content of `conversion.yaml`."""
    return _run_command("convert", config)


def profile_model(config: schema.ProfileConfig | Sequence[str]) -> dict[str, Any]:
    """Measure a model's size, latency and memory, and return the content of `profile.json`."""
    return _run_command("profile", config)


def explain_model(config: schema.ExplainConfig | Sequence[str]) -> list[Path]:
    """Draw heat maps for the scans in `source`, and return the paths of the pictures."""
    return _run_command("explain", config)


def write_report(config: ReportConfig | Sequence[str]) -> Path:
    """Write tables and plots that compare `runs`, and return the path of `report.md`."""
    return _run_command("report", config)


def load(
    checkpoint: str | Path,
    *,
    device: str = "auto",
    precision: str = "auto",
    threshold: float | dict[str, float] | None = None,
    image_size: int | tuple[int, int] | None = None,
    skip_air: bool | None = None,
    white_level: int | None = None,
    tiling: bool | None = None,
    flip_tta: bool | None = None,
    nms_iou: float | None = None,
    check_colors: bool = True,
    views: list[str] | None = None,
    compile: bool = False,
    cuda_graphs: bool | Literal["auto"] = "auto",
) -> Predictor:
    """Load a checkpoint or an exported file. The result is callable on a path, an RGB array, or a list of them.

    An option that is None has the value that the file stores.

    Args:
        checkpoint: A `.pt`, `.onnx`, `.xml` or `.engine` file.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        precision: `auto`, `fp32`, `bf16` or `fp16`.
        threshold: The lowest score that is reported, for all classes or by class name.
        image_size: The side, or the height and width, of the network's input in pixels.
        skip_air: Run the network only on the foreground crop. On a GPU it is off by default, unless calibrated.
        white_level: The value of air in 16-bit scans.
        tiling: Run scans of an unusual size at the training scale, in tiles. False fits every scan to the input.
        flip_tta: Also run each scan mirrored, and merge the detections of both passes.
        nms_iou: The IoU above which NMS drops a box that overlaps a better one of its class. 1 drops none.
        check_colors: Refuse to clear a scan whose colors are unlike those of the training scans.
        views: The names of a bag's views. `[]` lets `screen` clear a single scan with a model of two views.
        compile: Use torch.compile.
        cuda_graphs: Replay captured kernels on a GPU. `auto` does so unless a component has `capture_safe=False`.
    """
    from xraydet.config.base import validate_config
    from xraydet.config.schema import PredictorConfig
    from xraydet.workflows.loading import build_predictor, load_model_file

    values = {
        "device": device,
        "precision": precision,
        "threshold": threshold,
        "image_size": image_size,
        "skip_air": skip_air,
        "white_level": white_level,
        "tiling": tiling,
        "flip_tta": flip_tta,
        "nms_iou": nms_iou,
        "check_colors": check_colors,
        "views": views,
        "compile": compile,
        "cuda_graphs": cuda_graphs,
    }
    config = validate_config(PredictorConfig, values)
    return build_predictor(load_model_file(checkpoint), config, config.threshold)


def _convert_to_config(command: str, config: schema.CommandConfig | Sequence[str]) -> schema.CommandConfig:
    from xraydet.config.schema import CommandConfig

    return config if isinstance(config, CommandConfig) else load_config(config, command)


def _run_command(command: str, config: schema.CommandConfig | Sequence[str]) -> Any:
    from xraydet.workflows.dispatch import run_workflow

    return run_workflow(command, _convert_to_config(command, config))
