"""Capturing one call of a function as CUDA graphs, which alternate with its host calls."""

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from xraydet.host_calls import HostFunction, handle_host_calls
from xraydet.torch_internals import abandon_memory_pool, tree_leaves, tree_map_only

_CAPTURE_LOCK = threading.Lock()  # synchronizing the device would invalidate another thread's capture
_FAILED_GRAPHS: list[torch.cuda.CUDAGraph] = []  # PyTorch's allocators may keep pointers to them


@contextmanager
def memoize_host_calls(results: list[Tensor]) -> Iterator[None]:
    """Answer the first host calls from `results`, and append the results of further ones to it.

    A host call may be a collective, which a rank must execute once in a step, however often it repeats the step.
    """
    stored_results = iter(list(results))

    def call_once(function: HostFunction, tensor: Tensor) -> Tensor:
        result = next(stored_results, None)
        if result is None:
            result = function(tensor)
            results.append(result)
        return result.clone()

    with handle_host_calls(call_once):
        yield


class CapturedCall:
    """One call of `function`. Capturing runs its Python code, but neither its kernels nor its host calls.

    If the capture fails, the constructor raises the first error, and the device remains usable.

    Args:
        function: Must have been called with these input shapes before, on the current stream.
        static_inputs: Its arguments, on the device. Each replay overwrites their tensors.
        host_results: What its host calls returned in an earlier call.
        memory_pool: A `torch.cuda.graph_pool_handle()`.

    Attributes:
        replay_count: The number of replays so far.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        static_inputs: tuple[Any, ...],
        host_results: Sequence[Tensor],
        memory_pool: Any,
    ) -> None:
        self.replay_count = 0
        self._static_inputs = tree_leaves(static_inputs)
        self._static_host_outputs = [result.clone() for result in host_results]
        self._memory_pool = memory_pool
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._host_calls: list[tuple[HostFunction, Tensor]] = []
        self._open_graph: torch.cuda.CUDAGraph | None = None
        self._is_capturing = False
        with _CAPTURE_LOCK, _disable_garbage_collection(), handle_host_calls(self._capture_host_call):
            torch.cuda.synchronize()
            try:
                self._begin_graph()
                self._static_outputs = function(*static_inputs)
                self._end_graph()
            except BaseException:
                self._abort_capture()
                raise

    def replay(self, input_leaves: Sequence[Any], host_results: Sequence[Tensor] | None = None) -> Any:
        """Return the outputs for the flattened inputs. If `host_results` are given, no host call is executed."""
        self.replay_count += 1
        for static_input, leaf in zip(self._static_inputs, input_leaves, strict=True):
            if isinstance(static_input, Tensor):
                static_input.copy_(leaf, non_blocking=True)
        for index, (function, static_input) in enumerate(self._host_calls):
            self._graphs[index].replay()
            result = function(static_input) if host_results is None else host_results[index]
            self._static_host_outputs[index].copy_(result)
        self._graphs[-1].replay()
        # Any replay in the same memory pool may overwrite the static outputs.
        return tree_map_only(Tensor, torch.clone, self._static_outputs)

    def _capture_host_call(self, function: HostFunction, static_input: Tensor) -> Tensor:
        self._end_graph()
        self._host_calls.append((function, static_input))
        self._begin_graph()
        return self._static_host_outputs[len(self._host_calls) - 1]

    def _begin_graph(self) -> None:
        self._open_graph = torch.cuda.CUDAGraph()
        # thread_local, since the data loader's thread pins memory meanwhile, and NCCL's watchdog queries events.
        self._open_graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
        self._is_capturing = True

    def _end_graph(self) -> None:
        assert self._open_graph is not None
        self._is_capturing = False
        self._open_graph.capture_end()
        self._graphs.append(self._open_graph)
        self._open_graph = None

    def _abort_capture(self) -> None:
        """End the open capture. If CUDA has invalidated it, `capture_end` raises before its own cleanup."""
        if self._open_graph is None:
            return
        if self._is_capturing:
            with suppress(RuntimeError):
                self._end_graph()
                return
        _FAILED_GRAPHS.append(self._open_graph)
        with suppress(RuntimeError):  # raised by the releases of PyTorch that have already done this
            abandon_memory_pool(self._memory_pool)
        # The random generator stays in capture mode, and rejects eager calls, until a capture succeeds.
        scratch = torch.zeros(1, device=self._static_inputs[0].device)
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._begin_graph()
        scratch.add_(1)
        self._end_graph()


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Destroying an old graph would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
