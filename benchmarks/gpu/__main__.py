"""Check xraydet on one GPU, and then time it against its peers. Each part but `accuracy` takes under 9 minutes.

make peers
.venv-peers/bin/python -m benchmarks.gpu check                             # needs neither data nor the peers
.venv-peers/bin/python -m benchmarks.gpu yolo detr latency --data DATA.yaml
.venv-peers/bin/python -m benchmarks.gpu accuracy --data DATA.yaml         # trains the peer for --peer-minutes
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks.gpu import epochs, latency
from benchmarks.gpu.accuracy import compare_time_to_accuracy
from benchmarks.gpu.check import run_checks
from benchmarks.gpu.processes import BenchmarkConfig, Metrics, Workload, measure_workloads
from benchmarks.speed.inputs import IMAGE_SIZE, write_images
from xraydet.acceleration.runtime import resolve_device

TIMED_PARTS = {"yolo": epochs.YOLO_WORKLOADS, "detr": epochs.DETR_WORKLOADS, "latency": latency.WORKLOADS}
PARTS = ["check", *TIMED_PARTS, "accuracy"]
TINY_IMAGE_SIZE = 128
COMPILE_THREADS_PER_PROCESS = 3


def format_results(workloads: Sequence[Workload], results: dict[str, list[Metrics]]) -> str:
    """Format the medians over the rounds. A speedup is against the fastest peer workload of the same model."""
    medians = {
        name: {key: statistics.median(metrics[key] for metrics in rounds) for key in rounds[0]}
        for name, rounds in results.items()
    }
    measured_workloads = [workload for workload in workloads if workload.name in medians]
    rows = []
    for workload in measured_workloads:
        row = {"Workload": workload.name, **medians[workload.name]}
        peer_times = [
            medians[peer.name]["ms"] for peer in measured_workloads if peer.is_peer and peer.group == workload.group
        ]
        if peer_times and not workload.is_peer:
            row["Speedup"] = min(peer_times) / row["ms"]
        rows.append(row)
    return tabulate(rows, "keys", "github", floatfmt=".5g")


def time_parts(parts: Sequence[str], config: BenchmarkConfig, options: argparse.Namespace) -> None:
    """Measure and print the workloads of `parts`, which warm up concurrently. Exit if one of them fails."""
    workloads = [
        workload for part in parts for workload in TIMED_PARTS[part] if options.compile or not workload.is_compiled
    ]
    write_images(options.data, config.directory)
    epochs.write_datasets(config)
    results = measure_workloads(workloads, config, options.rounds, options.timeout)
    print(f"Median of {options.rounds} rounds\n{format_results(workloads, results)}", flush=True)
    if failed_names := [workload.name for workload in workloads if workload.name not in results]:
        sys.exit(f"FAILED: no measurement of {'; '.join(failed_names)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--data", type=Path, help="a YOLO-format dataset with 400 validation images, and a test split")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100, help="the number of steps in an epoch")
    parser.add_argument("--timeout", type=float, default=400, help="seconds for the warm-up, and for each round")
    parser.add_argument(
        "--compile", action=argparse.BooleanOptionalAction, default=True, help="also compile both sides"
    )
    parser.add_argument("--peer-minutes", type=float, default=10)
    parser.add_argument("--tiny", action="store_true", help="try the code on the CPU, at a small size")
    options = parser.parse_args()
    if options.parts != ["check"] and options.data is None:
        parser.error("every part but `check` needs --data")
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("PyTorch finds no CUDA device. Add --tiny to try the code on the CPU.")
    device = resolve_device("cpu" if options.tiny else "cuda")
    print(f"torch {torch.__version__}, {'CPU' if options.tiny else torch.cuda.get_device_name(device)}", flush=True)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(COMPILE_THREADS_PER_PROCESS)

    with tempfile.TemporaryDirectory() as directory:
        image_size = TINY_IMAGE_SIZE if options.tiny else IMAGE_SIZE
        config = BenchmarkConfig(Path(directory), options.steps, device.type, image_size)
        if not run_checks(config, is_complete="check" in options.parts):
            sys.exit("FAILED: a correctness check did not pass, so nothing is timed.")
        if timed_parts := [part for part in TIMED_PARTS if part in options.parts]:
            time_parts(timed_parts, config, options)
        if "accuracy" in options.parts:
            compare_time_to_accuracy(config, options.data, options.peer_minutes)


if __name__ == "__main__":
    main()
