"""CUDA graphs. A small network's kernels take less time to run than to launch, so they are captured and replayed."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from xraydet.acceleration.device_state import DeviceStateSnapshot, compute_max_relative_error
from xraydet.acceleration.graph_capture import CapturedCall, memoize_host_calls
from xraydet.acceleration.operator_trace import OperatorTrace
from xraydet.acceleration.python_state import PythonStateSnapshot
from xraydet.torch_internals import tree_leaves, tree_map_only

VERIFICATION_CALL_COUNT = 3
"""Uncompiled calls for each input signature. The first may fill caches, and the others are traced and compared."""
WARMUP_CALL_COUNT = 2
"""Further eager calls, in which cuDNN selects its kernels and torch.compile compiles. A capture follows the last."""
MAX_CAPTURE_COUNT = 32
RECHECK_INTERVALS = (100, 400, 2000)
"""The numbers of replays after which a graph is verified again. The last one repeats."""
MAX_OUTPUT_ERROR = 0.01
MAX_STATE_ERROR = 0.1
"""Relative errors of a replay. Gradients need more tolerance, since backward kernels are not deterministic."""
MIN_CALLS_BETWEEN_CHANGES = 50
MAX_FREQUENT_CHANGE_COUNT = 5
"""If the model is modified more often than that so many times in a row, captures cost more than they save."""

log = logging.getLogger(__name__)


class CUDAGraphRunner:
    """Calls a function through CUDA graphs, which are captured once for each set of input shapes.

    A replay does not run the function's Python code. So only tensor values may change between calls, and the function
    may synchronize the device only through `run_on_host`. If verification shows otherwise, or a capture fails, the
    runner logs the cause, and calls `function` from then on.

    Each call takes effect exactly once, and so does each host call in it. Ranks therefore need not agree on when they
    capture, verify or fall back.

    Args:
        function: Takes and returns tensors, or nested containers of them. The inputs may be on any device. The first
            is a tensor, and those that are not select the graph by their values.
        device: The GPU to run on.
        compiled_function: An equivalent of `function` to capture instead. If it fails, `function` is captured.
        model: The module that `function` runs. If its Python state changes between calls, the graphs are discarded.
        verify: Check that eager calls run the same operators and leave the Python state unchanged, and that a replay
            gives their results; at first, and after each of `RECHECK_INTERVALS`.
        mutated_tensors: The tensors outside of `model` that `function` modifies.
        release_on_eager_call: Call `release_memory` before each eager call, which needs as much memory as a graph.

    Attributes:
        fallback_cause: Why the runner has stopped using graphs, or None.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        device: torch.device,
        *,
        compiled_function: Callable[..., Any] | None = None,
        model: nn.Module | None = None,
        verify: bool = True,
        mutated_tensors: Sequence[Tensor] = (),
        release_on_eager_call: bool = False,
    ) -> None:
        self.fallback_cause: str | None = None
        self._function = function
        self._compiled_function = compiled_function
        self._device = device
        self._model = model
        self._verify = verify
        self._mutated_tensors = list(mutated_tensors)
        self._release_on_eager_call = release_on_eager_call
        self._stream = torch.cuda.Stream(device)
        self._lock = threading.Lock()
        self._captures: dict[Hashable, CapturedCall] = {}
        self._memory_pool: Any = None
        self._eager_call_counts: Counter[Hashable] = Counter()
        self._recheck_counts: Counter[Hashable] = Counter()
        self._traced_operators: dict[Hashable, list[str]] = {}
        self._python_state: PythonStateSnapshot | None = None
        self._calls_since_change = 0
        self._frequent_change_count = 0

    def __call__(self, *inputs: Any) -> Any:
        leaves = tree_leaves(inputs)
        signature = tuple((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        with self._lock, torch.cuda.device(self._device):
            self._discard_stale_graphs(signature)
            if self.fallback_cause:
                return self._function(*self._copy_to_device(inputs))
            if signature in self._captures:
                return self._captures[signature].replay(leaves)
            if self._release_on_eager_call:
                self.release_memory()
            caller_stream = torch.cuda.current_stream()
            self._stream.wait_stream(caller_stream)
            try:
                with torch.cuda.stream(self._stream):  # the default stream cannot be captured
                    return self._run_eagerly(signature, inputs)
            finally:
                caller_stream.wait_stream(self._stream)

    def release_memory(self) -> None:
        """Free the graphs if the device could not hold as much again. They are captured again when next needed."""
        if self._captures and self._is_memory_low():
            self._captures.clear()

    def _is_memory_low(self) -> bool:
        free_bytes, _ = torch.cuda.mem_get_info(self._device)
        return free_bytes < torch.cuda.memory_reserved(self._device)

    def _copy_to_device(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return tree_map_only(Tensor, lambda tensor: tensor.to(self._device, non_blocking=True, copy=True), inputs)

    def _discard_stale_graphs(self, signature: Hashable) -> None:
        """Discard all graphs if the model has been modified, and that of `signature` if it is due for verification."""
        self._calls_since_change += 1
        if name := self._poll_python_state():
            is_frequent = self._calls_since_change < MIN_CALLS_BETWEEN_CHANGES
            self._frequent_change_count = self._frequent_change_count + 1 if is_frequent else 0
            self._calls_since_change = 0
            self._discard_graphs()
            self._eager_call_counts.clear()
            self._traced_operators.clear()
            self._disable_compilation(f"`{name}` has changed, and each change would take minutes to compile")
            if self._frequent_change_count >= MAX_FREQUENT_CHANGE_COUNT:
                self._fall_back(f"`{name}` changes every few calls")
        elif self._verify and signature in self._captures:
            interval = RECHECK_INTERVALS[min(self._recheck_counts[signature], len(RECHECK_INTERVALS) - 1)]
            if self._captures[signature].replay_count >= interval:
                self._recheck_counts[signature] += 1
                self._discard_graphs([signature])

    def _discard_graphs(self, signatures: Sequence[Hashable] | None = None) -> None:
        """Make `signatures`, by default all that have a graph, repeat their last traced call and their capture."""
        for signature in list(self._captures) if signatures is None else signatures:
            del self._captures[signature]
            self._eager_call_counts[signature] = VERIFICATION_CALL_COUNT - 1

    def _poll_python_state(self) -> str | None:
        """Return the name of something that has changed since the last poll, or None."""
        name = self._python_state.find_change() if self._python_state else None
        if name:
            self._snapshot_python_state()
        return name

    def _snapshot_python_state(self) -> None:
        if self._model is not None:
            self._python_state = PythonStateSnapshot(self._model, self._device)

    def _snapshot_device_state(self) -> DeviceStateSnapshot:
        model_tensors = self._python_state.device_tensors if self._python_state else []
        return DeviceStateSnapshot(model_tensors + self._mutated_tensors, self._device)

    def _run_eagerly(self, signature: Hashable, inputs: tuple[Any, ...]) -> Any:
        """Run the next stage of `signature`: initialization, tracing, warm-up, or warm-up and capture."""
        if self._python_state is None:
            self._snapshot_python_state()
        self._eager_call_counts[signature] += 1
        call_count = self._eager_call_counts[signature]
        warmup_count = call_count - (VERIFICATION_CALL_COUNT if self._verify else 0)
        if warmup_count <= 0 and call_count > 1:
            return self._run_traced(signature, inputs)
        if warmup_count >= WARMUP_CALL_COUNT and len(self._captures) < MAX_CAPTURE_COUNT:
            return self._run_and_capture(signature, inputs)
        is_warmup = warmup_count > 0
        outputs = self._run_warmup(inputs, []) if is_warmup else self._function(*self._copy_to_device(inputs))
        # A cache that this shape has filled may have replaced a tensor that the graph of another shape reads.
        if self._poll_python_state() and self._verify:
            self._discard_graphs()
        elif call_count == 1:
            self._snapshot_python_state()  # includes the globals and class attributes that the call has created
        return outputs

    def _run_traced(self, signature: Hashable, inputs: tuple[Any, ...]) -> Any:
        trace = OperatorTrace(self._device)
        outputs = trace.record_call(self._function, self._copy_to_device(inputs))
        earlier_operators = self._traced_operators.setdefault(signature, trace.operators)
        if cause := trace.capture_obstacle or self._find_side_effect() or trace.find_difference(earlier_operators):
            self._fall_back(cause)
        return outputs

    def _find_side_effect(self) -> str | None:
        name = self._poll_python_state()
        return f"its Python code changes `{name}`, which a replay would not do" if name and self._verify else None

    def _run_warmup(self, inputs: tuple[Any, ...], host_results: list[Tensor]) -> Any:
        """Call the function that is to be captured, and append the results of its host calls to `host_results`."""
        if self._compiled_function:
            initial_state = self._snapshot_device_state()
            try:
                with memoize_host_calls(host_results):
                    return self._compiled_function(*self._copy_to_device(inputs))
            except Exception as error:  # if the compiler is not the cause, `function` raises it again
                self._disable_compilation(f"it failed with {_summarize_error(error)}")
            initial_state.restore()
        with memoize_host_calls(host_results):
            return self._function(*self._copy_to_device(inputs))

    def _run_and_capture(self, signature: Hashable, inputs: tuple[Any, ...]) -> Any:
        initial_state = self._snapshot_device_state() if self._verify else None
        host_results: list[Tensor] = []
        outputs = self._run_warmup(inputs, host_results)
        if self._is_memory_low():
            torch.cuda.empty_cache()  # the graphs' pool cannot reuse the eager call's memory
        if not self._captures:
            self._memory_pool = torch.cuda.graph_pool_handle()  # a pool ends with its last graph
        function = self._compiled_function or self._function
        try:
            capture = CapturedCall(function, self._copy_to_device(inputs), host_results, self._memory_pool)
            cause = self._find_side_effect()
            if initial_state and not cause:
                cause = self._compare_replay(capture, inputs, host_results, initial_state, outputs)
            self._captures[signature] = capture
        except Exception as error:
            cause = f"the capture failed with {_summarize_error(error)}"
        if cause:
            self._fall_back(cause)
        return outputs

    def _compare_replay(
        self,
        capture: CapturedCall,
        inputs: tuple[Any, ...],
        host_results: list[Tensor],
        initial_state: DeviceStateSnapshot,
        expected_outputs: Any,
    ) -> str | None:
        """Repeat the latest eager call as a replay, undo that, and return a clause if the results differ."""
        expected_state = self._snapshot_device_state()
        try:
            initial_state.restore()
            outputs = capture.replay(tree_leaves(inputs), host_results)
            state_error = expected_state.compute_max_error()
        finally:
            expected_state.restore()
        pairs = zip(tree_leaves(outputs), tree_leaves(expected_outputs), strict=True)
        output_error = compute_max_relative_error(pair for pair in pairs if isinstance(pair[0], Tensor))
        if output_error > MAX_OUTPUT_ERROR:
            return f"a replay's outputs differ from an eager call's by {output_error:.0%}"
        if state_error > MAX_STATE_ERROR:
            return f"a replay's gradients or buffers differ from an eager call's by {state_error:.0%}"
        return None

    def _disable_compilation(self, cause: str) -> None:
        if self._compiled_function:
            self._compiled_function = None
            log.warning(f"Continuing without torch.compile: {cause}.")

    def _fall_back(self, cause: str) -> None:
        self.fallback_cause = cause
        self._captures.clear()
        self._python_state = None
        options = "CUDA graphs or torch.compile" if self._compiled_function else "CUDA graphs"
        _warn_once(f"The model runs without {options}, which is slower: {cause}. cuda_graphs=false skips this check.")


@cache
def _warn_once(message: str) -> None:
    """Each validation of a training run has a runner of its own."""
    log.warning(message)


def _summarize_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line.rstrip('.')}"
