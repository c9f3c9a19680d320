"""`predict watch=true` on real scans: a soak test with kills, and the latency from a complete file to its verdict.

python -m benchmarks.lane soak|latency CHECKPOINT SCAN_DIRECTORY [--scans N] [--kills 20]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import cycle, islice, pairwise
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import numpy as np

import xraydet
from benchmarks.process_memory import read_memory_mb
from xraydet.data.images import IMAGE_SUFFIXES

TWO_VIEW_FRACTION = 0.3
DAMAGED_FRACTION = 0.03
MISSING_VIEW_FRACTION = 0.03
MAX_PAUSE_SECONDS = 0.03
WAIT_TIMEOUT_SECONDS = 600
MAX_MEMORY_GROWTH = 1.05


class Watcher:
    """A `predict watch=true` process on `root_directory/scans`, which can be killed and started again."""

    def __init__(self, checkpoint: str, root_directory: Path) -> None:
        self.scan_directory = root_directory / "scans"
        self.scan_directory.mkdir()
        self.output_directory = root_directory / "watched"
        self.journal_path = self.output_directory / "predictions.jsonl"
        self.overrides = [f"checkpoint={checkpoint}", f"source={self.scan_directory}"]
        self.start_process()

    def start_process(self) -> None:
        options = [*self.overrides, f"output_dir={self.output_directory}", "watch=true", "timeout_seconds=5"]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "xraydet", "predict", *options], stderr=subprocess.DEVNULL
        )

    def count_entries(self) -> int:
        return self.journal_path.read_bytes().count(b"\n") if self.journal_path.exists() else 0

    def wait_until(self, condition: Callable[[], bool], poll_seconds: float = 0.02) -> None:
        deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                sys.exit(f"The watcher has exited or stalled:\n{(self.output_directory / 'log.txt').read_text()}")
            time.sleep(poll_seconds)

    def stop_process(self) -> list[dict[str, Any]]:
        """Send SIGTERM, and return the entries of `predictions.json`."""
        self.process.terminate()
        if self.process.wait(WAIT_TIMEOUT_SECONDS):
            sys.exit(f"After SIGTERM, the watcher exited with status {self.process.returncode}.")
        return json.loads((self.output_directory / "predictions.json").read_bytes())


def generate_files(scan_paths: list[Path], rng: random.Random) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each file to write, without end. Some are truncated, and some lack a view."""
    paths = cycle(scan_paths)
    for bag_index in range(sys.maxsize):
        sample = rng.random()
        views = ["_OL"] if sample < MISSING_VIEW_FRACTION else ["_OL", "_SD"] if sample < TWO_VIEW_FRACTION else [""]
        for view, path in zip(views, paths, strict=False):
            content = path.read_bytes()
            length = rng.randrange(len(content) - 100) if rng.random() < DAMAGED_FRACTION else len(content)
            yield f"{bag_index:05}{view}{path.suffix}", content[:length]


def write_in_pieces(path: Path, content: bytes, rng: random.Random) -> None:
    """Append four pieces with pauses. The file is closed after each, so closing it does not show its end."""
    offsets = sorted(rng.randint(0, len(content)) for _ in range(3))
    for start, end in pairwise([0, *offsets, len(content)]):
        time.sleep(rng.uniform(0, MAX_PAUSE_SECONDS))
        with path.open("ab") as file:
            file.write(content[start:end])


def has_same_verdict(entry: dict[str, Any], expected: dict[str, Any]) -> bool:
    """Compare two entries. Boxes and scores may differ by the rounding of another batch size or thread count."""
    if any(entry.get(key) != expected.get(key) for key in ("bag", "status", "cause", "sha256")):
        return False
    return len(entry["detections"]) == len(expected["detections"]) and all(
        first["label"] == second["label"]
        and np.allclose([*first["box"], 100 * first["score"]], [*second["box"], 100 * second["score"]], atol=0.01)
        for first, second in zip(entry["detections"], expected["detections"], strict=True)
    )


def run_soak(watcher: Watcher, scan_paths: list[Path], scan_count: int, kill_count: int) -> None:
    """Kill the watcher during the first half of the scans, and sample its memory during the second."""
    rng = random.Random(0)
    kill_indices = set(rng.sample(range(scan_count // 2), kill_count))
    memory_samples = []
    for index, (name, content) in enumerate(islice(generate_files(scan_paths, rng), scan_count)):
        write_in_pieces(watcher.scan_directory / name, content, rng)
        if index in kill_indices:
            if rng.random() < 0.8:  # the other kills may interrupt the startup
                entry_count = watcher.count_entries()
                is_caught_up = entry_count > index - 5
                watcher.wait_until(lambda: is_caught_up or watcher.count_entries() > entry_count)  # noqa: B023
            watcher.process.kill()
            watcher.process.wait()
            watcher.start_process()
        elif index >= 0.6 * scan_count:
            memory_samples.append(read_memory_mb("VmRSS", watcher.process.pid))
    watcher.wait_until(lambda: watcher.count_entries() >= scan_count)
    time.sleep(6)  # a second verdict would follow within the timeout
    entries = watcher.stop_process()

    try:
        result = xraydet.predict([*watcher.overrides, f"output_dir={watcher.output_directory}_plain", "draw=false"])
    except xraydet.IncompleteResultError as error:
        result = error.result
    expected_entries = {entry["file"]: entry for entry in result.predictions}
    has_one_verdict_each = Counter(entry["file"] for entry in entries) == Counter(list(expected_entries))
    differing_count = sum(not has_same_verdict(entry, expected_entries[entry["file"]]) for entry in entries)
    first_memory, *_, last_memory = map(median, np.array_split(memory_samples, 4))
    print(f"{scan_count} scans, {kill_count} kills: {result.summary['bags']}, {result.summary['causes']}")
    print(f"Exactly one verdict each: {has_one_verdict_each}. Unlike a plain run's: {differing_count}.")
    print(f"Resident memory at 65% and at 95% of the scans: {first_memory:.0f} MB and {last_memory:.0f} MB")
    if not has_one_verdict_each or differing_count or last_memory > MAX_MEMORY_GROWTH * first_memory:
        sys.exit(1)


def measure_latency(watcher: Watcher, checkpoint: str, scan_paths: list[Path]) -> None:
    """Time each scan from its last byte until its entry is in the journal, and alternately through `xraydet.load`."""
    detector = xraydet.load(checkpoint)
    rng = random.Random(0)
    log_path = watcher.output_directory / "log.txt"
    watcher.wait_until(lambda: log_path.exists() and "Watching" in log_path.read_text())
    watch_times_ms = []
    model_times_ms = []
    for index, path in enumerate(scan_paths):
        journal_size = watcher.journal_path.stat().st_size
        write_in_pieces(watcher.scan_directory / f"{index}{path.suffix}", path.read_bytes(), rng)
        start_time = time.perf_counter()
        watcher.wait_until(lambda: watcher.journal_path.stat().st_size > journal_size, 0.002)  # noqa: B023
        watch_times_ms.append(1000 * (time.perf_counter() - start_time))
        time.sleep(0.05)  # until the watcher's threads have stopped spinning
        start_time = time.perf_counter()
        detector.screen([path])
        model_times_ms.append(1000 * (time.perf_counter() - start_time))
    watcher.stop_process()
    for title, times_ms in (("Complete file to verdict", watch_times_ms), ("detector.screen", model_times_ms)):
        print(f"{title}: median {median(times_ms):.0f} ms, 95th percentile {quantiles(times_ms, n=20)[-1]:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["soak", "latency"])
    parser.add_argument("checkpoint")
    parser.add_argument("scan_directory", type=Path)
    parser.add_argument("--scans", type=int, help="by default 2,000 for soak and 100 for latency")
    parser.add_argument("--kills", type=int, default=20)
    arguments = parser.parse_args()
    scan_paths = sorted(path for path in arguments.scan_directory.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    random.Random(0).shuffle(scan_paths)
    with tempfile.TemporaryDirectory() as directory:
        watcher = Watcher(arguments.checkpoint, Path(directory))
        try:
            if arguments.mode == "soak":
                run_soak(watcher, scan_paths, arguments.scans or 2000, arguments.kills)
            else:
                measure_latency(watcher, arguments.checkpoint, scan_paths[: arguments.scans or 100])
        finally:
            watcher.process.kill()


if __name__ == "__main__":
    main()
