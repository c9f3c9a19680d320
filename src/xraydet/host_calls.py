"""Calls in the middle of a device computation that cannot be part of a CUDA graph: CPU code, and collectives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

HostFunction = Callable[[Tensor], Tensor]
HostCallHandler = Callable[[HostFunction, Tensor], Tensor]

_handler: ContextVar[HostCallHandler | None] = ContextVar("handler", default=None)
"""Set by the graph runner. During a capture, the handler ends the graph at a host call, and begins another."""


def run_on_host(function: HostFunction, tensor: Tensor) -> Tensor:
    """Return `function(tensor)`, and run it between two graphs in a replay. The result's shape must not vary."""
    handler = _handler.get()
    return function(tensor) if handler is None else handler(function, tensor)


@contextmanager
def handle_host_calls(handler: HostCallHandler) -> Iterator[None]:
    """Redirect `run_on_host(function, tensor)` to `handler(function, tensor)`."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)
