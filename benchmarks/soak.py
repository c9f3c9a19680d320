"""Soak test of resuming: kill a training run at random times, and compare its weights with an uninterrupted run's.

python -m benchmarks.soak [--kills 20] [--family yolo|detr]
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from xraydet.checkpoint import Checkpoint

FAMILY_OVERRIDES = {
    "yolo": ["model=yolo11_ors", "solver=sgd", "solver.nominal_batch_size=8"],
    "detr": [
        "model=rpr_detr",
        "model/backbone=yolo11",
        "solver=adamw",
        *(f"model.{stage}.width=32" for stage in ("encoder", "neck", "head")),
    ],
}
COMMON_OVERRIDES = [
    "data=synthetic",
    "data.train=48",
    "data.val=8",
    "data.test=0",
    "data.size=96",
    "image_size=96",
    "model.backbone.scale=t",
    "device=cpu",
    "solver.batch_size=4",
    "solver.warmup_steps=10",
    "solver.patience=null",
    "augment.close_mosaic=3",
    "save_minutes=0.003",
]
TRAINING_START_MESSAGE = "An epoch has"


def start_training(*overrides: str) -> subprocess.Popen[str]:
    """Start `xraydet train` in a new process group, and wait until it has loaded its checkpoint.

    A later kill therefore interrupts a step, a validation or a save, and not the startup.
    """
    command = [sys.executable, "-m", "xraydet", "train", *overrides]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    assert process.stderr
    log_lines = []
    for line in iter(process.stderr.readline, ""):
        if line.startswith(TRAINING_START_MESSAGE):
            return process
        log_lines.append(line)
    sys.exit(f"The process exited without logging '{TRAINING_START_MESSAGE}':\n{''.join(log_lines)}")


def wait_for_success(process: subprocess.Popen[str]) -> None:
    _, log_text = process.communicate()
    if process.returncode:
        sys.exit(log_text)


def read_saved_position(checkpoint_path: Path) -> tuple[int, int]:
    """Return the epoch and the batch index at which a run would resume."""
    if not checkpoint_path.exists():
        return 0, 0
    training_state = Checkpoint.load(checkpoint_path).training
    assert training_state
    return training_state["state"]["epoch"], training_state["state"]["position"]


def load_run_tensors(run_directory: Path) -> list[torch.Tensor]:
    """Return the EMA weights and the raw weights of `last.pt`, and the weights of `best.pt`."""
    last = Checkpoint.load(run_directory / "last.pt")
    best = Checkpoint.load(run_directory / "best.pt")
    assert last.training
    return [*last.model.values(), *last.training["learner"]["weights"].values(), *best.model.values()]


def train_uninterrupted(overrides: list[str], run_directory: Path) -> float:
    """Return the seconds from the first step to the last checkpoint."""
    process = start_training(*overrides, f"output_dir={run_directory}")
    start_time = time.time()
    wait_for_success(process)
    return (run_directory / "last.pt").stat().st_mtime - start_time


def train_with_kills(
    overrides: list[str], run_directory: Path, *, kill_count: int, max_delay_seconds: float, seed: int
) -> None:
    """Send SIGKILL `kill_count` times, each after a random delay, and resume with a random number of workers."""
    rng = random.Random(seed)
    process = start_training(*overrides, f"output_dir={run_directory}")
    for kill_number in range(1, kill_count + 1):
        time.sleep(rng.uniform(0, max_delay_seconds))
        if process.poll() is not None:
            sys.exit(f"FAILED: the run ended before kill {kill_number}.")
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        epoch, batch_index = read_saved_position(run_directory / "last.pt")
        print(f"Kill {kill_number}: the checkpoint is at epoch {epoch}, batch {batch_index}", flush=True)
        process = start_training(f"resume={run_directory}", f"workers={rng.choice([0, 0, 2])}")
    wait_for_success(process)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--family", choices=FAMILY_OVERRIDES, default="yolo")
    parser.add_argument("--seed", type=int, default=0, help="seed of the delays and worker counts")
    options = parser.parse_args()
    epoch_count = options.kills + 4
    with tempfile.TemporaryDirectory() as directory:
        overrides = [
            *FAMILY_OVERRIDES[options.family],
            *COMMON_OVERRIDES,
            f"data.root={directory}/data",
            f"solver.epochs={epoch_count}",
        ]
        reference_directory = Path(directory, "uninterrupted")
        resumed_directory = Path(directory, "resumed")
        epoch_seconds = train_uninterrupted(overrides, reference_directory) / epoch_count
        train_with_kills(
            overrides,
            resumed_directory,
            kill_count=options.kills,
            max_delay_seconds=2 * epoch_seconds,
            seed=options.seed,
        )
        expected_tensors = load_run_tensors(reference_directory)
        actual_tensors = load_run_tensors(resumed_directory)

    tensor_pairs = zip(expected_tensors, actual_tensors, strict=True)
    mismatch_count = sum(not torch.equal(expected, actual) for expected, actual in tensor_pairs)
    if mismatch_count:
        sys.exit(f"FAILED: {mismatch_count} of {len(expected_tensors)} tensors differ.")
    print(f"PASSED: after {options.kills} kills, all {len(expected_tensors)} tensors are equal bit for bit.")


if __name__ == "__main__":
    main()
