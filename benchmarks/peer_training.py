"""Training an Ultralytics model from scratch, and scoring it with xraydet's evaluator."""

import shutil
from pathlib import Path
from typing import Any

import torch

import benchmarks.peers  # noqa: F401  # puts Ultralytics in offline mode
import xraydet

SHORT_RUN_OPTIONS = {"epochs": 10, "batch": 16, "nbs": 16, "warmup_epochs": 1, "close_mosaic": 1}
"""Ultralytics' options for about ten epochs from scratch."""


def get_fastest_train_options(device: str) -> dict[str, Any]:
    """Return Ultralytics' fastest ordinary options. On a GPU it uses channels-last format by default."""
    amp = False if device == "cpu" else "bf16"
    return {"device": device, "amp": amp, "cache": "ram", "deterministic": False, "plots": False}


def copy_dataset(dataset_path: Path, directory: Path) -> Path:
    """Copy the dataset, since Ultralytics writes cache files beside its labels. Return the copy's YAML file."""
    return shutil.copytree(dataset_path.parent, directory, dirs_exist_ok=True) / dataset_path.name


def train_ultralytics(model_name: str, dataset_path: Path, **options: Any) -> Any:
    """Return the `YOLO` object with the best weights of a run. `options` are those of its `train`."""
    from ultralytics import YOLO

    model = YOLO(f"{model_name}.yaml")
    thread_count = torch.get_num_threads()
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(thread_count))  # Ultralytics changes it
    model.train(data=str(dataset_path), pretrained=False, **(get_fastest_train_options(options["device"]) | options))
    return model


def score_ultralytics(model: Any, dataset_path: Path, split: str, **options: Any) -> dict[str, Any]:
    """Return the content of `metrics.json` for the predictions of `model.val(**options)` on `split`."""
    result = model.val(data=str(dataset_path), split=split, save_json=True, plots=False, iou=0.5, **options)
    predictions_path = result.save_dir / "predictions.json"
    if not predictions_path.exists():  # Ultralytics writes no file if there are no detections
        predictions_path.write_text("[]")
    data_overrides = ["data=yolo", f"data.root={dataset_path}", f"split={split}"]
    file_overrides = [f"predictions={predictions_path}", "first_category_id=1", f"output_dir={result.save_dir}/scores"]
    return xraydet.evaluate([*data_overrides, *file_overrides, "difficult=false", "plots=false"])
