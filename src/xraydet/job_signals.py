"""The signals that a terminal or Slurm sends to every process of a job, and shielding child processes from them.

Only the parent process handles them, since it needs its ranks and loader workers until the run is saved.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def get_requeue_signal() -> int | None:
    """Return the signal on which submitit requeues a job. Windows has none."""
    return getattr(signal, "SIG" + os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2"), None)


def list_job_signals() -> list[int]:
    """Return `STOP_SIGNALS` and the requeue signal."""
    return [number for number in (*STOP_SIGNALS, get_requeue_signal()) if number]


def ignore_job_signals() -> None:
    """Ignore the signals in this process."""
    for signal_number in list_job_signals():
        signal.signal(signal_number, signal.SIG_IGN)


@contextmanager
def block_job_signals() -> Iterator[None]:
    """Block the signals within the context. A process that starts in it inherits that, so they cannot end it."""
    with ExitStack() as stack:
        if hasattr(signal, "pthread_sigmask"):  # not on Windows
            previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, list_job_signals())
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, previous_mask)
        yield
