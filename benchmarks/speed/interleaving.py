"""Cooperative time slicing between two processes, so that drift in the machine's speed affects both equally.

The processes pass a one-byte token over a socket pair, and only the one that holds it runs.
"""

import os
import time
from contextlib import suppress

SPIN_DOWN_SECONDS = 0.1  # idle OpenMP threads busy-wait for a while before they sleep

_socket_fd: int | None = None
_suspended_seconds = 0.0


def enable_interleaving(socket_fd: int, *, runs_first: bool) -> None:
    """Connect to the other process. Unless `runs_first`, block until that process yields."""
    global _socket_fd
    _socket_fd = socket_fd
    if not runs_first:
        os.read(socket_fd, 1)


def yield_time_slice() -> None:
    """Block until the other process yields or exits. It has no effect unless interleaving is enabled.

    Call it before the first measurement too, because the other process starts up during its first time slice.
    """
    global _suspended_seconds
    if _socket_fd is None:
        return
    start_time = time.perf_counter()
    time.sleep(SPIN_DOWN_SECONDS)
    with suppress(ConnectionError):
        os.write(_socket_fd, b".")
        os.read(_socket_fd, 1)
    _suspended_seconds += time.perf_counter() - start_time


def get_active_seconds() -> float:
    """Return `time.perf_counter()` minus the time that this process has spent in `yield_time_slice`."""
    return time.perf_counter() - _suspended_seconds
