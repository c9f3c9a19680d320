"""Time xraydet and its peers on a CPU, with the same images, threads and precision, each in a new process.

make peers
.venv-peers/bin/python -m benchmarks.speed --data OPIXRAY/data.yaml --cropped SIXRAY_SCANS --weights yolo11n.pt
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tabulate import tabulate

from benchmarks.speed.cases import CASES, BenchmarkCase
from benchmarks.speed.inputs import BenchmarkInputs, write_inputs
from benchmarks.speed.runner import (
    IMPLEMENTATIONS,
    Measurement,
    import_workloads,
    measure_implementations,
    run_workload,
)
from xraydet.threads import get_cpu_count


def run_case(case: BenchmarkCase, inputs: BenchmarkInputs, round_count: int) -> dict[str, Any]:
    """Measure xraydet and the peer `round_count` times, and return a table row. Exit if their outputs differ."""
    if case.workload == "time_exported_model":
        for implementation in IMPLEMENTATIONS:
            run_workload(implementation, case._replace(workload="export_model"), inputs)
    rounds = [measure_implementations(case, inputs) for _ in range(round_count)]
    xraydet_runs, peer_runs = zip(*rounds, strict=True)

    xraydet_output = xraydet_runs[0].timing.output
    peer_output = peer_runs[0].timing.output
    if xraydet_output and not np.allclose(xraydet_output, peer_output, rtol=0, atol=1e-9):
        sys.exit(f"{case.title}: xraydet's output {xraydet_output} differs from the peer's {peer_output}.")

    ratios = [peer_run.timing.milliseconds / xraydet_run.timing.milliseconds for xraydet_run, peer_run in rounds]
    has_p99 = xraydet_runs[0].timing.p99_milliseconds is not None
    return {
        "Workload": case.title,
        "xraydet ms": round(statistics.median(run.timing.milliseconds for run in xraydet_runs), 1),
        "Peer ms": round(statistics.median(run.timing.milliseconds for run in peer_runs), 1),
        "Ratio": round(statistics.median(ratios), 2),
        "Range": f"{min(ratios):.2f} to {max(ratios):.2f}",
        "Target": case.target_ratio,
        "p99 ms": f"{_get_median_p99(xraydet_runs):.1f} / {_get_median_p99(peer_runs):.1f}" if has_p99 else "",
        "xraydet MB": round(max(run.peak_memory_mb for run in xraydet_runs)),
        "Peer MB": round(max(run.peak_memory_mb for run in peer_runs)),
    }


def _get_median_p99(runs: Sequence[Measurement]) -> float:
    return statistics.median(run.timing.p99_milliseconds for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="a YOLO-format dataset of scans with air")
    parser.add_argument("--cropped", type=Path, required=True, help="a directory of JPEG scans, cropped to the bag")
    parser.add_argument("--weights", type=Path, help="a trained YOLO11n of five classes, so that there are detections")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=get_cpu_count())
    parser.add_argument("--compile", action="store_true", help="compile the peers in the epoch-* and load-* cases")
    options = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        inputs = BenchmarkInputs(Path(directory), options.cropped.absolute(), options.threads, options.compile)
        write_inputs(inputs, options.data, options.weights)
        import_workloads("peer").write_ultralytics_checkpoint(inputs)
        for case_name in options.only:
            row = run_case(CASES[case_name], inputs, options.rounds)
            print(*row.values(), file=sys.stderr, flush=True)
            rows.append(row)
    print(f"torch {torch.__version__}, {options.threads} threads, median of {options.rounds} rounds")
    print(tabulate(rows, "keys", "github", floatfmt="g"))


if __name__ == "__main__":
    main()
