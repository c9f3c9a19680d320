"""Time every command and its Python function on a small input and on one ten times as large, and the CLI's startup.

python -m benchmarks.scaling --data DATA.yaml --checkpoint best.pt

A command is timed as a whole process. The functions are called in this process, after the commands' imports.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tabulate import tabulate

import xraydet
from xraydet.checkpoint import Checkpoint
from xraydet.config.data import DataConfig
from xraydet.data import DatasetIndex
from xraydet.workflows.dispatch import WORKFLOWS

SCALE_FACTOR = 10
IMAGES_PER_EXPLAINED_IMAGE = 10
MAX_STARTUP_SECONDS = 1
FUNCTIONS: dict[str, Callable[[list[str]], object]] = {
    "audit": xraydet.audit_dataset,
    "convert": xraydet.convert_dataset,
    "train": xraydet.train,
    "eval": xraydet.evaluate,
    "predict": xraydet.predict,
    "calibrate": xraydet.calibrate,
    "explain": xraydet.explain_model,
    "report": xraydet.write_report,
    "export": xraydet.export_model,
    "profile": xraydet.profile_model,
}


def time_command(command: str, overrides: list[str], expected_exit_code: int = 0) -> float:
    """Run `xraydet COMMAND OVERRIDES` in a new process, and return its wall time in seconds."""
    start_time = time.perf_counter()
    arguments = [sys.executable, "-m", "xraydet", command, *overrides]
    result = subprocess.run(arguments, capture_output=True, text=True, check=False)
    if result.returncode != expected_exit_code:
        sys.exit(result.stderr)
    return time.perf_counter() - start_time


def time_function(command: str, overrides: list[str]) -> float:
    start_time = time.perf_counter()
    FUNCTIONS[command](overrides)
    return time.perf_counter() - start_time


def build_overrides(options: argparse.Namespace, image_count: int, directory: Path) -> dict[str, list[str]]:
    """Return the overrides of each row for `image_count` scans. The first word of a row's name is its command."""
    split = DatasetIndex(DataConfig(name="yolo", root=str(options.data), limit=image_count)).get_split("test")
    if len(split) < image_count:
        sys.exit(f"--data {options.data} has {len(split)} test images, and the benchmark needs {image_count}.")
    scan_directory = directory / "scans"  # apart from their labels, for which `calibrate` would refuse them
    scan_directory.mkdir()
    image_paths = [shutil.copy(split.get_image_path(index), scan_directory) for index in range(image_count)]
    data = ["data=yolo", f"data.root={options.data}", f"data.limit={image_count}"]
    checkpoint = f"checkpoint={options.checkpoint}"
    source = f"source={scan_directory}"
    image_size = max(Checkpoint.load(options.checkpoint).preprocess.size)
    return {
        "audit": data,
        "convert": [*data, "format=coco"],
        "train": ["experiment=yolo11_ors_plus", *data, f"image_size={image_size}", "solver.epochs=1"],
        "eval": [checkpoint, *data, "split=test"],
        "eval predictions=": [f"predictions={directory}/eval/predictions.json", *data, "split=test"],
        "predict": [checkpoint, source],
        # The scans stand in for benign ones, so the thresholds are useless.
        "calibrate": [checkpoint, source, "false_alarm_rate=0.5", "accept_collapse=true"],
        "explain": [checkpoint, f"source={json.dumps(image_paths[::IMAGES_PER_EXPLAINED_IMAGE])}"],
        "report": [f"runs={directory}/eval*"],
    }


def time_rows(
    time_call: Callable[[str, list[str]], float], options: argparse.Namespace, image_count: int
) -> dict[str, float]:
    """Return the seconds of each row. The commands that take no dataset run only with the base number of scans."""
    with tempfile.TemporaryDirectory() as directory:
        rows = build_overrides(options, image_count, Path(directory))
        if image_count == options.images:
            rows |= {command: [f"checkpoint={options.checkpoint}"] for command in ("export", "profile")}
        return {
            name: time_call(name.split()[0], [*overrides, f"output_dir='{directory}/{name.rstrip('=')}'"])
            for name, overrides in rows.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the YAML file of a YOLO-format dataset")
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--images", type=int, default=20, help="the scans in each split of the small input")
    options = parser.parse_args()
    for workflow in WORKFLOWS.values():
        workflow.import_function()
    image_counts = (options.images, SCALE_FACTOR * options.images)
    columns = [
        time_rows(time_call, options, image_count)
        for time_call in (time_command, time_function)
        for image_count in image_counts
    ]
    help_seconds = time_command("train", ["--help"])
    typo_seconds = time_command("train", ["experiment=demo", "solver.epoch=3"], expected_exit_code=1)

    headers = [f"{kind}, {image_count} scans" for kind in ("Command", "Function") for image_count in image_counts]
    rows = [[name, *(column.get(name) for column in columns)] for name in columns[0]]
    print(tabulate(rows, ["Seconds", *headers], "github", floatfmt=".1f"))
    print(f"--help: {help_seconds:.2f} s. A mistyped option: {typo_seconds:.2f} s.")
    small_seconds, large_seconds = columns[:2]
    is_superlinear = any(seconds > SCALE_FACTOR * small_seconds[name] for name, seconds in large_seconds.items())
    if is_superlinear or max(help_seconds, typo_seconds) > MAX_STARTUP_SECONDS:
        sys.exit("FAILED")


if __name__ == "__main__":
    main()
