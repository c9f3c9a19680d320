"""Thread pools for work that releases the GIL, such as image decoding."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

DEFAULT_MAX_THREADS = 8


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def prefetch_map[In, Out](
    function: Callable[[In], Out],
    iterable: Iterable[In],
    *,
    buffer_size: int = 16,
    max_workers: int | None = None,
    initializer: Callable[[], None] | None = None,
) -> Generator[Out]:
    """Yield `function(element)` for each element of `iterable`, in order, computed in a thread pool.

    If the generator is closed or garbage-collected, or if a call raises, the calls that have not started are canceled
    and the running ones are awaited.

    Args:
        function: Must be thread-safe.
        iterable: Is consumed lazily, in the caller's thread.
        buffer_size: Maximum number of submitted calls whose results have not been yielded. It bounds the memory use.
        max_workers: Number of worker threads. The default is the number of CPUs, up to `DEFAULT_MAX_THREADS`.
        initializer: Is called once in each worker thread, before its first call of `function`.
    """
    # This is Executor.map(buffersize=), which needs Python 3.14. GPU images still have Python 3.12.
    executor = ThreadPoolExecutor(max_workers or min(DEFAULT_MAX_THREADS, get_cpu_count()), initializer=initializer)
    pending: deque[Future[Out]] = deque()
    try:
        for element in iterable:
            pending.append(executor.submit(function, element))
            if len(pending) >= buffer_size:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(cancel_futures=True)
