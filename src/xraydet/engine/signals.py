"""Deferring termination signals until the run has been saved."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from xraydet.errors import TrainingInterrupted
from xraydet.job_signals import STOP_SIGNALS, get_requeue_signal

DEFAULT_HANDLERS = (signal.SIG_DFL, signal.default_int_handler)

stop_event: Any = threading.Event()
"""Set when this process is asked to save and stop. In a rank of `launch`, it is the parent's multiprocessing event."""
save_event: Any = threading.Event()
"""Likewise, set when it is asked to save and continue."""


def consume_save_request() -> bool:
    """Return whether `save_event` is set, and clear it."""
    is_requested = save_event.is_set()
    if is_requested:
        save_event.clear()
    return is_requested


@contextmanager
def defer_stop_signals(
    request_stop: Callable[[], None], request_save: Callable[[], None] | None = None
) -> Iterator[None]:
    """Make SIGINT and SIGTERM call `request_stop` instead of ending the process. A second SIGINT acts at once.

    A signal that is ignored or has a custom handler is left alone, and outside the main thread all are.
    The exceptions are submitit's two handlers:

    - The requeue signal calls `request_stop`, and is re-raised on exit, so that submitit requeues a saved run.
    - SIGTERM, which submitit ignores, calls `request_save`, by default `save_event.set`. Slurm sends it both for
      preemption and for `scancel`, so the job continues until Slurm kills it, and Slurm decides whether to requeue it.

    A `TrainingInterrupted` that leaves the context gets the exit code 128 + the number of the first signal.
    """
    received_signals: list[int] = []

    def handle_stop_signal(signal_number: int, _frame: object) -> None:
        if signal_number == signal.SIGINT and signal_number in received_signals:
            raise KeyboardInterrupt
        received_signals.append(signal_number)
        request_stop()

    def handle_save_signal(_signal_number: int, _frame: object) -> None:
        (request_save or save_event.set)()

    handlers: dict[int, Callable[[int, object], None]] = {}
    requeue_signal = get_requeue_signal()
    if threading.current_thread() is threading.main_thread():
        if "SUBMITIT_FOLDER" in os.environ and _has_custom_handler(signal.SIGTERM):
            handlers[signal.SIGTERM] = handle_save_signal
        if requeue_signal and _has_custom_handler(requeue_signal):
            handlers[requeue_signal] = handle_stop_signal
        for stop_signal in STOP_SIGNALS:
            if signal.getsignal(stop_signal) in DEFAULT_HANDLERS:
                handlers[stop_signal] = handle_stop_signal
    previous_handlers = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    except TrainingInterrupted as interruption:
        if received_signals:
            interruption.code = 128 + received_signals[0]
        raise
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        if requeue_signal and requeue_signal in received_signals:
            signal.raise_signal(requeue_signal)


def _has_custom_handler(signal_number: int) -> bool:
    handler = signal.getsignal(signal_number)
    return callable(handler) and handler not in DEFAULT_HANDLERS
