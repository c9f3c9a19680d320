"""Compare `yolo11_ors_plus` with Ultralytics' models that train for ten times as long, all from scratch on the CPU.

.venv-peers/bin/python -m benchmarks.time_to_accuracy sixray640/grouped.yaml outputs/time_to_accuracy

A peer's budget is for training only. xraydet's budget includes its start and its validation. The runs are sequential,
and a model whose result for the same options is already in the output directory is not trained again.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import xraydet
from benchmarks.peer_training import SHORT_RUN_OPTIONS, copy_dataset, score_ultralytics, train_ultralytics

EXPERIMENT = "yolo11_ors_plus"
BUDGET_RATIO = 10
SPLITS = ("val", "test")
PEER_OPTIONS = SHORT_RUN_OPTIONS | {"val": False}
"""`time` overrides `epochs`, which only makes `optimizer=auto` select AdamW."""


def run_peer(name: str, dataset_path: Path, directory: Path, image_size: int, minutes: float) -> dict[str, Any]:
    dataset_path = copy_dataset(dataset_path, directory / "data")
    options = {"device": "cpu", "imgsz": image_size, "project": directory}
    start_time = time.perf_counter()
    model = train_ultralytics(name, dataset_path, time=minutes / 60, **options, **PEER_OPTIONS)
    elapsed_seconds = time.perf_counter() - start_time
    metrics = {split: score_ultralytics(model, dataset_path, split, name=split, **options) for split in SPLITS}
    return build_result(elapsed_seconds, metrics)


def run_xraydet(dataset_path: Path, directory: Path, image_size: int, minutes: float) -> dict[str, Any]:
    data_overrides = ["data=yolo", f"data.root={dataset_path}", "plots=false"]
    overrides = [f"experiment={EXPERIMENT}", f"image_size={image_size}", f"solver.max_minutes={minutes}", "device=cpu"]
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "xraydet", "train", *overrides, *data_overrides, f"output_dir={directory}"]
    subprocess.run(command, check=True)
    elapsed_seconds = time.perf_counter() - start_time
    test_overrides = [f"checkpoint={directory}/best.pt", "split=test", f"output_dir={directory}/test"]
    metrics = {
        "val": json.loads((directory / "metrics.json").read_text()),
        "test": xraydet.evaluate([*test_overrides, *data_overrides, "difficult=false"]),
    }
    return build_result(elapsed_seconds, metrics)


def build_result(elapsed_seconds: float, metrics_by_split: dict[str, dict[str, Any]]) -> dict[str, Any]:
    scores = {f"{split} {key}": metrics_by_split[split][key] for split in SPLITS for key in ("map50", "map50_95")}
    return {"minutes": elapsed_seconds / 60} | scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the YAML file of a YOLO-format dataset with a test split")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--models", nargs="+", default=["yolo11n", "yolo26n", EXPERIMENT])
    parser.add_argument("--peer-minutes", type=float, default=60)
    parser.add_argument("--image-size", type=int, default=320)
    options = parser.parse_args()
    dataset_path = options.data.absolute()
    options_name = f"{dataset_path.parent.name}_{dataset_path.stem}_{options.image_size}px_{options.peer_minutes:g}min"
    for name in options.models:
        directory = options.output_directory.absolute() / options_name / name
        result_path = directory / "result.json"
        if not result_path.exists():
            arguments = (dataset_path, directory, options.image_size)
            if name == EXPERIMENT:
                result = run_xraydet(*arguments, options.peer_minutes / BUDGET_RATIO)
            else:
                result = run_peer(name, *arguments, options.peer_minutes)
            result_path.write_text(json.dumps(result))
        figures = json.loads(result_path.read_text())
        print(f"{name}:", ", ".join(f"{key} {value:.3f}" for key, value in figures.items()), flush=True)


if __name__ == "__main__":
    main()
