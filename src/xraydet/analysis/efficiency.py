"""A model's size, latency and memory, measured as in the RPR-DETR paper: the fused network alone, on one image."""

import math
import statistics
import time
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch

from xraydet.acceleration.runtime import Runtime
from xraydet.evaluation.complexity import count_gflops, count_parameters
from xraydet.inference.backend import TorchBackend
from xraydet.modeling import DetectionModel, fuse_model

WARMUP_ITERATIONS = 5
MIN_TIMED_CALLS = 3


def measure_efficiency(
    model: DetectionModel,
    image_size: tuple[int, int],
    runtime: Runtime,
    repeats: int,
    compile: bool = False,
    time_limit: float = math.inf,
) -> dict[str, Any]:
    """Count the parameters and GFLOPs of `model`, and measure its latency and peak memory at batch size 1.

    Args:
        model: The unfused model. It is not modified.
        image_size: Height and width in pixels.
        runtime: The device and precision to measure on.
        repeats: The number of timed calls, of which the median is reported.
        compile: Whether to time the model under `torch.compile`.
        time_limit: See `measure_median_seconds`. It is ignored on a GPU and with `compile`, which need a full warm-up.

    Returns:
        The measurements of `profile.json`: the totals, and under `stages` the counts for each child of `model`.
    """
    # Fusing constructs modules, whose initialization draws from the global RNG.
    with torch.random.fork_rng(devices=[runtime.device] if runtime.is_cuda else []):
        fused_model = fuse_model(model)
        backend = TorchBackend(model, runtime, compile=compile)
        images = torch.randint(256, (1, *image_size, 3), dtype=torch.uint8, device=runtime.device).permute(0, 3, 1, 2)

    counts: dict[str, dict[str, Any]] = {
        "params": count_parameters(model),
        "params_fused": count_parameters(fused_model),
        "gflops_unfused": count_gflops(model, image_size),
        "gflops": count_gflops(fused_model, image_size),
    }
    stages = {stage: {key: values.get(stage, 0) for key, values in counts.items()} for stage in counts["params"]}
    totals = stages.pop("total")

    @torch.no_grad()
    def run_optimized() -> None:
        backend.infer(images)
        runtime.synchronize()

    @torch.no_grad()
    def run_eager() -> None:
        with runtime.autocast():
            backend.model.predict_boxes(images)

    needs_full_warmup = runtime.is_cuda or compile
    latency_seconds = measure_median_seconds(run_optimized, repeats, math.inf if needs_full_warmup else time_limit)
    weight_bytes = sum(tensor.nbytes for tensor in fused_model.state_dict().values())
    activation_bytes = _measure_peak_allocated_bytes(run_eager, runtime)  # replaying a CUDA graph allocates nothing
    return totals | {
        "latency_ms": 1000 * latency_seconds,
        "fps": 1 / latency_seconds,
        "peak_memory_mb": (weight_bytes + activation_bytes) / 1e6,
        "image_size": list(image_size),
        "runtime": f"{backend.runtime}, compile=True" if compile else str(backend.runtime),
        "stages": stages,
    }


def measure_median_seconds(function: Callable[[], object], repeats: int, time_limit: float = math.inf) -> float:
    """Return the median wall time of `repeats` calls of `function`, after WARMUP_ITERATIONS untimed calls.

    Once the calls have taken `time_limit` seconds, one untimed call and MIN_TIMED_CALLS timed ones suffice.
    """
    durations = []
    for _ in range(WARMUP_ITERATIONS + repeats):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
        if len(durations) > MIN_TIMED_CALLS and sum(durations) > time_limit:
            return statistics.median(durations[1:])
    return statistics.median(durations[WARMUP_ITERATIONS:])


def _measure_peak_allocated_bytes(function: Callable[[], None], runtime: Runtime) -> int:
    """Return the peak size of the tensors that `function` allocates."""
    if runtime.is_cuda:
        torch.cuda.reset_peak_memory_stats(runtime.device)
        initial_bytes = torch.cuda.memory_allocated(runtime.device)
        function()
        return torch.cuda.max_memory_allocated(runtime.device) - initial_bytes
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        function()
    memory_events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    memory_events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in memory_events))  # a deallocation has a negative size
