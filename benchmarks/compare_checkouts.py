"""Compare the file-to-boxes latency of this checkout with another's, in interleaved runs on the same images.

python -m benchmarks.compare_checkouts IMAGE_DIRECTORY best.pt OTHER_CHECKOUT other_best.pt

Each checkout gets a model file in a format that it can load. Both files should contain the same architecture.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

IMAGES_PER_CHUNK = 5
WORKER_SCRIPT = """
import json, sys, time, xraydet
predictor = xraydet.load(sys.argv[1])
for line in sys.stdin:
    start_time = time.perf_counter()
    for image_path in json.loads(line):
        predictor.screen([image_path])
    print(time.perf_counter() - start_time, flush=True)
"""


def start_worker(checkout: Path, model_path: Path) -> subprocess.Popen[str]:
    """Start a process that imports xraydet from `checkout` and times each list of image paths that it receives."""
    environment = os.environ | {"PYTHONPATH": str(checkout / "src")}
    command = [sys.executable, "-c", WORKER_SCRIPT, str(model_path)]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def measure_latency_ms(worker: subprocess.Popen[str], image_paths: Sequence[str]) -> float:
    """Return the mean time in which `worker` screens one of `image_paths`."""
    assert worker.stdout
    print(json.dumps(image_paths), file=worker.stdin, flush=True)
    return 1000 * float(worker.stdout.readline()) / len(image_paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("image_directory", "model", "other_checkout", "other_model"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--scans", type=int, default=200, dest="image_count", help="number of images to time")
    parser.add_argument("--rounds", type=int, default=3, help="number of timed passes, after one warm-up pass")
    options = parser.parse_args()
    image_paths = sorted(map(str, options.image_directory.iterdir()))[: options.image_count]
    chunks = list(batched(image_paths, IMAGES_PER_CHUNK))

    with (
        start_worker(Path(__file__).parents[1], options.model) as this_worker,
        start_worker(options.other_checkout, options.other_model) as other_worker,
    ):
        workers = [this_worker, other_worker]
        latencies: dict[subprocess.Popen[str], list[float]] = {worker: [] for worker in workers}
        for chunk in chunks * (1 + options.rounds):
            for worker in workers:
                latencies[worker].append(measure_latency_ms(worker, chunk))
            workers.reverse()  # so that neither always runs first

    warmup_count = len(chunks)
    this_ms = latencies[this_worker][warmup_count:]
    other_ms = latencies[other_worker][warmup_count:]
    ratio = statistics.median(this / other for this, other in zip(this_ms, other_ms, strict=True))
    print(
        f"This checkout {statistics.median(this_ms):.2f} ms, the other {statistics.median(other_ms):.2f} ms: "
        f"ratio {ratio:.3f}"
    )


if __name__ == "__main__":
    main()
