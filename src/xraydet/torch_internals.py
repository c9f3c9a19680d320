"""The private PyTorch functions that have no public equivalent. A test fails if one of them changes."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "EagerDispatchMode",
    "abandon_memory_pool",
    "disable_compiler",
    "supports_cpu_bf16",
    "tree_leaves",
    "tree_map_only",
]

disable_compiler = torch._disable_dynamo
"""`torch.compiler.disable` as a decorator that defers the compiler's slow import to the function's first call."""


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode for uncompiled code. Unlike its base class, it does not trigger the compiler's slow import."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def abandon_memory_pool(memory_pool: Any) -> None:
    """Detach the current GPU's allocator from the pool of a failed capture, or raise RuntimeError if it is detached."""
    torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), memory_pool)
    torch._C._cuda_releasePool(torch.cuda.current_device(), memory_pool)


def supports_cpu_bf16() -> bool:
    """Return whether the CPU has the AVX-512 instructions for bfloat16."""
    return torch.cpu._is_avx512_bf16_supported()
