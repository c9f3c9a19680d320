"""Disabling OpenCV's thread pool while a predictor works on the CPU.

After a parallel call, OpenCV's idle workers spin on the cores that the network needs, which costs about a tenth of a
small network's time. The thread count is process-wide, so it is reference-counted and restored by the last user.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import cv2

_lock = threading.RLock()  # reentrant, since the garbage collector may exit an abandoned context on any thread
_reference_count = 0
_saved_thread_count = 1


@contextmanager
def disable_opencv_threads() -> Iterator[None]:
    """Run OpenCV single-threaded until every thread has left this context. It may be exited on another thread.

    OpenCV does not synchronize disabling its pool with the start of a parallel call, so enter the context on the
    thread that makes the program's other OpenCV calls. If the pool is disabled already, nothing is changed.
    """
    global _reference_count, _saved_thread_count
    with _lock:
        if _reference_count == 0:
            _saved_thread_count = cv2.getNumThreads()
            if _saved_thread_count > 1:
                cv2.setNumThreads(0)  # 1 would join the workers, which deadlocks in a forked process
        _reference_count += 1
    try:
        yield
    finally:
        with _lock:
            _reference_count -= 1
            if _reference_count == 0 and _saved_thread_count > 1:
                cv2.setNumThreads(_saved_thread_count)
