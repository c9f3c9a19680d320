"""Context managers that undo the changes of a training run to PyTorch's global state."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def set_cudnn_benchmark(enabled: bool) -> Iterator[None]:
    """Set `torch.backends.cudnn.benchmark`, and restore it on exit."""
    previous = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Restore the global CPU and CUDA generators on exit. Unlike `torch.random.fork_rng`, never initialize CUDA."""
    seed = torch.initial_seed()
    cpu_state = torch.get_rng_state()
    cuda_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        yield
    finally:
        torch.manual_seed(seed)  # the generators of an uninitialized device have no state but their seed
        torch.set_rng_state(cpu_state)
        torch.cuda.set_rng_state_all(cuda_states)
