"""Runs each workload in its own process. All of them start and compile concurrently, and then run one at a time."""

import multiprocessing
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

STDOUT_FD = 1
STDERR_FD = 2

Metrics = dict[str, float]
MetricsReporter = Callable[[Metrics], None]


class BenchmarkConfig(NamedTuple):
    """The options that all workloads share.

    Attributes:
        directory: Contains the datasets, and receives the runs and logs.
        steps_per_epoch: The number of training steps in a round, and of timed calls in a round of inference.
        device: `cuda`, or `cpu` to try the code without a GPU.
        image_size: The side of the square input in pixels.
    """

    directory: Path
    steps_per_epoch: int
    device: str
    image_size: int


class Workload(NamedTuple):
    """One row of the benchmark.

    Attributes:
        name: The row's label.
        group: Rows are compared within their group.
        run: Loops until its process is killed. It reports at least `ms` for each round, which blocks until the next.
        is_peer: Whether it runs a peer.
        is_compiled: Whether it uses torch.compile.
    """

    name: str
    group: str
    run: Callable[[BenchmarkConfig, MetricsReporter], None]
    is_peer: bool = False
    is_compiled: bool = False


def run_workload(workload: Workload, config: BenchmarkConfig, log_path: Path, connection: Connection) -> None:
    """Run a workload in a child process. After each round, send its metrics and block until the parent replies."""
    multiprocessing.set_start_method("fork", force=True)  # otherwise each of the peer's loader workers copies its cache
    log_fd = os.open(log_path, os.O_WRONLY | os.O_CREAT)
    os.dup2(log_fd, STDOUT_FD)
    os.dup2(log_fd, STDERR_FD)

    def report_metrics(metrics: Metrics) -> None:
        connection.send(metrics | {"GPU MB": torch.cuda.max_memory_reserved() / 1e6})
        connection.recv()

    workload.run(config, report_metrics)


class WorkloadProcess:
    """A child process that runs `workload`. It starts its warm-up round at once."""

    def __init__(self, workload: Workload, config: BenchmarkConfig) -> None:
        self.name = workload.name
        self.is_running = True
        self._log_path = config.directory / f"{workload.name}.log"
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        process = context.Process(target=run_workload, args=(workload, config, self._log_path, child_connection))
        process.start()
        child_connection.close()
        self._process = psutil.Process(process.pid)

    def start_round(self) -> None:
        self._connection.send(None)

    def receive_metrics(self, timeout_seconds: float) -> Metrics | None:
        """Wait for the current round. If the process fails or times out, kill it, print its log and return None."""
        deadline = time.monotonic() + timeout_seconds
        try:
            # Loader workers inherit the connection, so it can stay open after the process has exited.
            while not self._connection.poll(1):
                if time.monotonic() > deadline or self._process.status() == psutil.STATUS_ZOMBIE:
                    raise TimeoutError
            return self._connection.recv()
        except (EOFError, TimeoutError):
            self.kill()
            print(f"{self.name} failed or timed out:\n{self._log_path.read_text()[-1500:]}", flush=True)
            return None

    def kill(self) -> None:
        """Kill the process and its descendants."""
        if self.is_running:
            self.is_running = False
            for process in (*self._process.children(recursive=True), self._process):
                process.kill()


def measure_workloads(
    workloads: Sequence[Workload], config: BenchmarkConfig, round_count: int, timeout_seconds: float
) -> dict[str, list[Metrics]]:
    """Warm up all workloads concurrently, and then run them round-robin. Return each one's metrics for each round."""
    warmup_deadline = time.monotonic() + timeout_seconds
    processes = [WorkloadProcess(workload, config) for workload in workloads]
    results = defaultdict(list)
    try:
        for process in processes:
            process.receive_metrics(warmup_deadline - time.monotonic())
        for _ in range(round_count):
            for process in processes:
                if not process.is_running:
                    continue
                process.start_round()
                if metrics := process.receive_metrics(timeout_seconds):
                    results[process.name].append(metrics)
                    rounded_metrics = {key: round(value, 3) for key, value in metrics.items()}
                    print(process.name, rounded_metrics, file=sys.stderr, flush=True)
    finally:
        for process in processes:
            process.kill()
    return results
