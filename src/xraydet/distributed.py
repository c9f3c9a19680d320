"""Communication between the ranks of a job. Every rank must call each collective; all work in a single process too."""

import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from xraydet.host_calls import run_on_host
from xraydet.torch_internals import disable_compiler


def get_rank() -> int:
    """Return this process's rank among all machines, or 0 without a process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    """Return the number of ranks on all machines, or 1 without a process group."""
    return dist.get_world_size() if dist.is_initialized() else 1


def get_local_world_size() -> int:
    """Return the number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def is_main_process() -> bool:
    """Return whether this is rank 0, the only one that writes files."""
    return get_rank() == 0


def synchronize_ranks() -> None:
    """Block until every rank has called this. Unlike `dist.barrier`, it uses the CPU backend on GPUs too."""
    all_reduce_max(0)


def compute_loss_normalizer(count: Tensor) -> Tensor:
    """Return the divisor of this rank's summed loss: the sum of `count` over ranks, at least 1, over the world size.

    The ranks average their gradients. With this divisor, that average is the gradient of the whole batch,
    however unevenly the boxes are distributed among the ranks.

    Args:
        count: This rank's number or total weight of targets, a 0-d tensor.

    Returns:
        A detached float32 0-d tensor on the device of `count`.
    """
    return all_reduce_sum(count.detach().float()).clamp(min=1) / get_world_size()


def all_reduce_sum(tensor: Tensor) -> Tensor:
    """Return the sum over the ranks of a `tensor` that needs no gradient. A model may call this in a training step.

    It runs between two CUDA graphs, and does not synchronize the device.
    """
    return _all_reduce_between_graphs(tensor) if dist.is_initialized() else tensor


@disable_compiler
def _all_reduce_between_graphs(tensor: Tensor) -> Tensor:
    return run_on_host(_all_reduce_copy, tensor)


def _all_reduce_copy(tensor: Tensor) -> Tensor:
    total = tensor.clone()
    dist.all_reduce(total)
    return total


def average_across_ranks(tensor: Tensor) -> None:
    """Overwrite `tensor` with its mean over the ranks."""
    if dist.is_initialized():
        dist.all_reduce(tensor.div_(get_world_size()))


def all_reduce_max(*values: float) -> list[float]:
    """Return the maximum of each value over the ranks, which is a logical OR for booleans.

    It uses a CPU tensor, so it does not synchronize CUDA.
    """
    if not dist.is_initialized():
        return list(values)
    maxima = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(maxima, dist.ReduceOp.MAX)
    return maxima.tolist()


def all_gather_object[T](value: T) -> list[T]:
    """Return the picklable `value` of every rank, in rank order."""
    if not dist.is_initialized():
        return [value]
    values: list[Any] = [None] * get_world_size()
    dist.all_gather_object(values, value)
    return values


def broadcast_tensors(tensors: Sequence[Tensor]) -> None:
    """Overwrite `tensors` in place with those of rank 0."""
    if dist.is_initialized():
        for tensor in tensors:
            dist.broadcast(tensor, 0)
