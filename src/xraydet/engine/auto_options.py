"""Resolving the automatic values of `workers` and `compile` for a training run."""

import logging

import torch

from xraydet.acceleration.runtime import Runtime
from xraydet.config.schema import TrainConfig
from xraydet.distributed import get_local_world_size
from xraydet.engine.training_engine import uses_sync_batch_norm
from xraydet.modeling import DetectionModel
from xraydet.threads import get_cpu_count

MIN_STEPS_TO_COMPILE = 30_000
"""On an H100, compilation takes about 3 minutes and saves 5 to 10 ms per step."""
ESTIMATED_STEPS_PER_MINUTE = 3_000
MAX_WORKERS = 8

log = logging.getLogger(__name__)


def resolve_worker_count(config: TrainConfig, runtime: Runtime) -> int:
    """Return the number of loader processes for each rank. The default is 0 on a CPU, whose cores run the model."""
    if config.workers is not None:
        return config.workers
    if not runtime.is_cuda:
        return 0
    return min(MAX_WORKERS, get_cpu_count() // get_local_world_size())


def should_compile(config: TrainConfig, runtime: Runtime, model: DetectionModel, remaining_steps: int) -> bool:
    """Resolve `config.compile`. `auto` compiles on a GPU, if the run amortizes the cost.

    A model that is not declared capture-safe needs CUDA graphs for that: their runner verifies it before it is
    compiled, and continues uncompiled after a failure.
    """
    if config.compile != "auto":
        return config.compile
    expected_steps: float = remaining_steps
    if config.solver.max_minutes:
        expected_steps = min(remaining_steps, config.solver.max_minutes * ESTIMATED_STEPS_PER_MINUTE)
    return (
        expected_steps >= MIN_STEPS_TO_COMPILE
        and runtime.supports_graph_capture(model)
        and (model.is_capture_safe or runtime.cuda_graphs is not False)
        and not uses_sync_batch_norm(config.solver)
        and _is_compiler_available(runtime.device)
    )


def _is_compiler_available(device: torch.device) -> bool:
    """Try torch.compile, which needs Triton, a C compiler and the Python headers."""
    try:
        torch.compile(lambda tensor: tensor + 1)(torch.zeros(1, device=device))
    except Exception as error:
        log.info("Training without torch.compile, which fails on this machine: %s", str(error).partition("\n")[0])
        return False
    return True
