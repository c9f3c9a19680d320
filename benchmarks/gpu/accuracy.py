"""The time from the start of a command to a test score."""

import subprocess
import sys
import time
from pathlib import Path

from tabulate import tabulate

from benchmarks.gpu.processes import BenchmarkConfig
from benchmarks.peer_training import score_ultralytics, train_ultralytics
from xraydet.files import read_json

TARGET_SPEEDUP = 5
PEER_BATCH_SIZE = 64


def compare_time_to_accuracy(config: BenchmarkConfig, dataset_path: Path, peer_minutes: float) -> None:
    """Train Ultralytics' YOLO11n for `peer_minutes`, and `yolo11_ors_plus` for a fifth of that, and print both scores.

    Our time is the whole command's, with its test evaluation. The peer's excludes start-up and that evaluation.
    """
    options = {"device": config.device, "imgsz": config.image_size, "project": str(config.directory / "peer")}
    peer_model = train_ultralytics("yolo11n", dataset_path, time=peer_minutes / 60, batch=PEER_BATCH_SIZE, **options)
    peer_metrics = score_ultralytics(peer_model, dataset_path, "test", **options)

    run_directory = config.directory / "plus"
    overrides = [
        "experiment=yolo11_ors_plus",
        "data=yolo",
        f"data.root={dataset_path}",
        f"image_size={config.image_size}",
        f"device={config.device}",
        f"solver.max_minutes={peer_minutes / TARGET_SPEEDUP}",
        "test=true",
        f"output_dir={run_directory}",
    ]
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "xraydet", "train", *overrides], check=True)
    minutes = (time.perf_counter() - start_time) / 60
    metrics = read_json(run_directory / "test/metrics.json")
    rows = [
        ["Ultralytics YOLO11n", peer_minutes, peer_metrics["map50"], peer_metrics["map50_95"]],
        ["yolo11_ors_plus", minutes, metrics["map50"], metrics["map50_95"]],
    ]
    print(tabulate(rows, ["Model", "Minutes", "Test mAP50", "Test mAP50:95"], "github", floatfmt=".3f"))
