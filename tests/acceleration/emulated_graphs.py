"""CUDA graphs on a CPU. Operators are recorded with their tensors' addresses, and replayed without the Python code."""

from contextlib import contextmanager, nullcontext
from unittest.mock import Mock, patch

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from xraydet.acceleration import cuda_graphs
from xraydet.modeling.assigners import task_aligned
from xraydet.torch_internals import tree_leaves, tree_map_only

SYNCHRONIZING_OPERATORS = ("_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "is_nonzero")
DEVICE_TYPES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def is_synchronizing(operator, args):
    """Return whether `operator` would synchronize a GPU with its host."""
    name = operator.__name__.partition(".")[0]
    indices = args[1] if name.startswith("index") and isinstance(args[1], list) else []
    return name in SYNCHRONIZING_OPERATORS or any(index is not None and index.dtype == torch.bool for index in indices)


def get_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class EmulatedGraph(TorchDispatchMode):
    """A `torch.cuda.CUDAGraph`. As there, a capture leaves tensors unchanged, and a synchronization invalidates it.

    Attributes:
        active: The graph that is being captured, or None.
    """

    active = None

    def capture_begin(self, pool, capture_error_mode):
        assert EmulatedGraph.active is None
        EmulatedGraph.active = self
        self.calls = []
        self.overwritten_values = []
        self.is_invalidated = False
        self.rng_state = torch.get_rng_state()
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        EmulatedGraph.active = None
        torch.set_rng_state(self.rng_state)
        while self.overwritten_values:
            tensor, value = self.overwritten_values.pop()
            tensor.data.copy_(value)  # `data` has a version counter of its own, so autograd does not notice
        if self.is_invalidated:
            raise RuntimeError("operation failed due to a previous error during capture")

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if is_synchronizing(operator, args):
            self.is_invalidated = True
            raise RuntimeError("operation not permitted when stream is capturing")
        if operator.is_view or torch.Tag.inplace_view in operator.tags or operator.namespace == "profiler":
            return operator(*args, **kwargs)
        static_arguments = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        is_in_place = operator._schema.is_mutable
        if is_in_place or "batch_norm" in operator.__name__:  # its schema omits the running statistics
            tensors = [tensor for tensor in get_tensors(static_arguments) if 0 not in tensor.stride()]
            self.overwritten_values += [(tensor, tensor.clone()) for tensor in tensors]
        outputs = operator(*args, **kwargs)
        static_outputs = [] if is_in_place else [tensor.detach() for tensor in get_tensors(outputs)]
        self.calls.append((operator, static_arguments, static_outputs))
        return outputs

    @torch.no_grad()
    def replay(self):
        for operator, (args, kwargs), static_outputs in self.calls:
            outputs = operator(*args, **kwargs)
            for static_output, output in zip(static_outputs, get_tensors(outputs), strict=False):
                static_output.copy_(output)


@contextmanager
def use_graph_device(device_type):
    """Yield a device that has CUDA graphs. For `cpu`, the functions of `torch.cuda` that they need are emulated."""
    cuda_graphs._warn_once.cache_clear()
    if device_type == "cuda":
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            yield torch.device("cuda", 0)
        return
    with (
        patch.multiple(
            torch.cuda,
            CUDAGraph=EmulatedGraph,
            Stream=Mock(),
            current_stream=Mock(),
            stream=nullcontext,
            device=nullcontext,
            current_device=lambda: 0,
            synchronize=lambda: None,
            graph_pool_handle=object,
            is_current_stream_capturing=lambda: EmulatedGraph.active is not None,
            mem_get_info=lambda device: (2, 3),
            memory_reserved=lambda device: 1,
            get_rng_state=lambda device: torch.get_rng_state(),
            set_rng_state=lambda state, device: torch.set_rng_state(state),
        ),
        patch.multiple(torch._C, create=True, _cuda_endAllocateToPool=Mock(), _cuda_releasePool=Mock()),
        patch.object(task_aligned, "SPARSE_DEVICE_TYPES", ()),
    ):
        yield torch.device("cpu")
