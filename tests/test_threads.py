"""`prefetch_map` keeps the order of its input, bounds its buffer, and cancels the calls that nobody waits for."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from xraydet.threads import prefetch_map


def test_prefetch_map_yields_in_order_and_consumes_input_lazily():
    counter = itertools.count()
    results = prefetch_map(str, counter, buffer_size=4, max_workers=3)
    assert list(itertools.islice(results, 10)) == [str(index) for index in range(10)]
    assert next(counter) == 13


@pytest.mark.parametrize("first_call_raises", [False, True])
def test_prefetch_map_cancels_pending_calls_when_abandoned(first_call_raises, monkeypatch):
    shutdown_started = threading.Event()
    called_indices = []

    class ObservedExecutor(ThreadPoolExecutor):
        def shutdown(self, wait=True, *, cancel_futures=False):
            super().shutdown(wait=False, cancel_futures=cancel_futures)
            shutdown_started.set()
            super().shutdown(wait)

    def record_call(index):
        called_indices.append(index)
        if index > 0:
            shutdown_started.wait(timeout=10)
        elif first_call_raises:
            raise ValueError("first call")

    monkeypatch.setattr("xraydet.threads.ThreadPoolExecutor", ObservedExecutor)
    results = prefetch_map(record_call, range(100), buffer_size=8, max_workers=1)
    if first_call_raises:
        with pytest.raises(ValueError, match="first call"):
            next(results)
    else:
        next(results)
        del results
    assert shutdown_started.is_set()
    assert called_indices in ([0], [0, 1])
