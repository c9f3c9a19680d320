"""Recording the operators of an eager call, to find out whether a CUDA graph could replace later calls."""

import random
import traceback
from collections.abc import Callable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from xraydet.host_calls import HostFunction, handle_host_calls
from xraydet.torch_internals import EagerDispatchMode, tree_leaves

_INDEXING_OPERATORS = {"index", "index_put", "index_put_", "_index_put_impl_"}
_SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_TORCH_DIRECTORY = Path(torch.__file__).parent


class OperatorTrace(EagerDispatchMode):
    """The operators of one call on `device`, including those of its backward pass, but not those of its host calls.

    Attributes:
        operators: A description of each operator, with its tensors' shapes and its other arguments' values.
        capture_obstacle: The first thing that the call did and a graph cannot do, as a clause for a message, or None.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.operators: list[str] = []
        self.capture_obstacle: str | None = None
        self._device_type = device.type
        self._is_in_host_call = False

    def record_call(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        """Return `function(*inputs)`."""
        rng_states = _get_host_rng_states()
        with self, handle_host_calls(self._run_host_call):
            outputs = function(*inputs)
        for name, state in _get_host_rng_states().items():
            if state != rng_states[name]:
                self.capture_obstacle = f"it draws random numbers on the host, from `{name}`"
        return outputs

    def find_difference(self, earlier_operators: Sequence[str]) -> str | None:
        """Return a clause that describes the first operator that differs from `earlier_operators`, or None."""
        for earlier, current in zip_longest(earlier_operators, self.operators, fillvalue="nothing"):
            if earlier != current:
                return f"its operators differ between calls: first {earlier}, and later {current}"
        return None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        outputs = operator(*args, **kwargs)
        if self._is_in_host_call:
            return outputs
        arguments = tree_leaves((args, kwargs))
        self.operators.append(f"{operator}({', '.join(map(self._describe_argument, arguments))})")
        if self.capture_obstacle is None and (action := self._find_uncapturable_action(operator, arguments, outputs)):
            self.capture_obstacle = f"it {action} ({operator}, at {_get_caller_location()})"
        return outputs

    def _run_host_call(self, function: HostFunction, tensor: Tensor) -> Tensor:
        self._is_in_host_call = True
        try:
            return function(tensor)
        finally:
            self._is_in_host_call = False

    def _is_on_device(self, tensor: Tensor) -> bool:
        return tensor.device.type == self._device_type

    def _describe_argument(self, argument: Any) -> str:
        if not isinstance(argument, Tensor):
            return repr(argument) if isinstance(argument, int | float | str | torch.dtype) else type(argument).__name__
        # A kernel takes a 0-d host tensor by value. Attention's integer seeds are uninitialized without dropout.
        if not self._is_on_device(argument) and argument.dim() == 0 and argument.is_floating_point():
            return repr(argument.item())
        identity = f"@{id(argument):x}" if isinstance(argument, nn.Parameter) else ""
        return f"{str(argument.dtype).removeprefix('torch.')}{list(argument.shape)}{identity}"

    def _find_uncapturable_action(self, operator: Any, arguments: list[Any], outputs: Any) -> str | None:
        name = operator.overloadpacket.__name__
        inputs = [argument for argument in arguments if isinstance(argument, Tensor)]
        tensors = inputs + [output for output in tree_leaves(outputs) if isinstance(output, Tensor)]
        host_tensors = [tensor for tensor in tensors if not self._is_on_device(tensor)]
        if "c10d" in operator.namespace:
            return "communicates with other ranks, and not through xraydet.distributed.all_reduce_sum"
        if len(host_tensors) == len(tensors):
            return "draws random numbers on the host" if torch.Tag.nondeterministic_seeded in operator.tags else None
        if name == "lift_fresh" and (inputs[0].is_cuda or inputs[0].dim()):
            return "builds a tensor from Python values"
        if any(name in ("_to_copy", "copy_") or (tensor.dim() and tensor.numel()) for tensor in host_tensors):
            return "copies a tensor between the host and the GPU"
        if name in _INDEXING_OPERATORS:
            indices = inputs[1:] if name == "index" else inputs[1:-1]
            is_masked_fill = name != "index" and len(indices) == 1 and not self._is_on_device(inputs[-1])
            has_mask = any(index.dtype in (torch.bool, torch.uint8) for index in indices)
            return "indexes with a mask, which synchronizes the GPU" if has_mask and not is_masked_fill else None
        if name == "nms" or not _SYNCHRONIZING_TAGS.isdisjoint(operator.tags):
            return "reads a tensor's values on the host, which synchronizes the GPU"
        return None


def _get_host_rng_states() -> dict[str, Any]:
    _, numpy_key, *numpy_position = np.random.get_state()
    return {"random": random.getstate(), "numpy.random": (np.asarray(numpy_key).tobytes(), numpy_position)}


def _get_caller_location() -> str:
    """Return the innermost `file:line` outside of PyTorch and this module."""
    for frame, line_number in traceback.walk_stack(None):
        path = Path(frame.f_code.co_filename)
        if path != Path(__file__) and not path.is_relative_to(_TORCH_DIRECTORY):
            return f"{path}:{line_number}"
    return "the backward pass"
