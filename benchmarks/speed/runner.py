"""Runs a workload in a new process, and measures its time and peak memory. The module is also that process's main."""

import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import cv2
import torch

from benchmarks.process_memory import read_memory_mb
from benchmarks.speed.cases import INTERLEAVED_WORKLOADS, TRAINING_WORKLOADS, BenchmarkCase
from benchmarks.speed.inputs import BenchmarkInputs
from benchmarks.speed.interleaving import enable_interleaving
from benchmarks.speed.timing import Timing
from xraydet.cli import allocator

IMPLEMENTATIONS = ("xraydet", "peer")
MEMORY_POLL_SECONDS = 0.05


class Measurement(NamedTuple):
    timing: Timing
    peak_memory_mb: float


def import_workloads(implementation: str) -> ModuleType:
    """Import the workloads of `xraydet` or of `peer`. A process imports only its own, so that its memory is its own."""
    return importlib.import_module(f"benchmarks.speed.{implementation}_workloads")


def measure_implementations(case: BenchmarkCase, inputs: BenchmarkInputs) -> list[Measurement]:
    """Measure each of `IMPLEMENTATIONS` once: interleaved if the workload allows it, and otherwise in sequence."""
    if case.workload not in INTERLEAVED_WORKLOADS:
        return [run_workload(implementation, case, inputs) for implementation in IMPLEMENTATIONS]
    with ThreadPoolExecutor() as executor:
        futures = [
            executor.submit(run_workload, implementation, case, inputs, endpoint.detach())
            for implementation, endpoint in zip(IMPLEMENTATIONS, socket.socketpair(), strict=True)
        ]
        return [future.result() for future in futures]


def run_workload(
    implementation: str, case: BenchmarkCase, inputs: BenchmarkInputs, socket_fd: int | None = None
) -> Measurement:
    """Run one implementation of `case` in a new process. Exit with the end of its log if it fails.

    Args:
        implementation: `xraydet` or `peer`.
        case: Names the workload and its arguments.
        inputs: The workload's files and options.
        socket_fd: One end of the socket pair for interleaving. The new process takes ownership of it.
    """
    thread_count = case.thread_count or inputs.thread_count
    environment = os.environ | {"OMP_NUM_THREADS": str(thread_count)}
    if implementation == "xraydet" and case.workload in TRAINING_WORKLOADS:
        environment[allocator.VARIABLE] = allocator.TUNABLES  # as `xraydet train` does for its own process
    times_whole_process = case.workload == "build_predict_command"
    inherited_fds = [] if socket_fd is None else [socket_fd]

    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "output")
        log_path = Path(directory, "log")
        if times_whole_process:
            command = import_workloads(implementation).build_predict_command(inputs, *case.arguments, output_path)
        else:
            request = {
                "implementation": implementation,
                "workload": case.workload,
                "arguments": case.arguments,
                "inputs": asdict(replace(inputs, thread_count=thread_count)),
                "socket_fd": socket_fd,
                "output_path": output_path,
            }
            command = [sys.executable, "-m", "benchmarks.speed.runner", json.dumps(request, default=str)]
        with log_path.open("w") as log_file:
            start_time = time.perf_counter()
            process = subprocess.Popen(
                command, stdout=log_file, stderr=log_file, env=environment, pass_fds=inherited_fds
            )
            for file_descriptor in inherited_fds:
                os.close(file_descriptor)
            peak_memory_mb = _wait_and_get_peak_memory_mb(process)
            process_ms = 1000 * (time.perf_counter() - start_time)
        if process.returncode:
            sys.exit(f"{case.title} failed for {implementation}:\n{log_path.read_text()[-3000:]}")
        # A workload that returns None, such as export_model, gets the time of its process too.
        timing_fields = None if times_whole_process else json.loads(output_path.read_text())
    timing = Timing(*timing_fields) if timing_fields else Timing(process_ms)
    return Measurement(timing, peak_memory_mb)


def _wait_and_get_peak_memory_mb(process: subprocess.Popen[bytes]) -> float:
    """Poll VmHWM until `process` exits. `ru_maxrss` is unsuitable, because a child inherits its parent's value."""
    peak_memory_mb = 0.0
    while process.returncode is None:
        peak_memory_mb = max(peak_memory_mb, read_memory_mb("VmHWM", process.pid))
        with suppress(subprocess.TimeoutExpired):
            process.wait(MEMORY_POLL_SECONDS)
    return peak_memory_mb


def main() -> None:
    """Call the workload that the JSON request of `run_workload` names, and write its result as JSON."""
    request = json.loads(sys.argv[1])
    fields = request["inputs"]
    inputs = BenchmarkInputs(
        Path(fields["directory"]), Path(fields["cropped_directory"]), fields["thread_count"], fields["compile_peers"]
    )
    if request["socket_fd"] is not None:
        enable_interleaving(request["socket_fd"], runs_first=request["implementation"] == IMPLEMENTATIONS[0])
    torch.set_num_threads(inputs.thread_count)
    cv2.setNumThreads(inputs.thread_count)
    workload = getattr(import_workloads(request["implementation"]), request["workload"])
    Path(request["output_path"]).write_text(json.dumps(workload(inputs, *request["arguments"])))


if __name__ == "__main__":
    main()
