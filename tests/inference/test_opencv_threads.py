"""A predictor on the CPU disables OpenCV's threads only while it works."""

import time
from contextlib import ExitStack

import cv2
import pytest

import xraydet
from tests.helpers import FORMAT_1_CHECKPOINT, load_threat_scan
from xraydet.inference.opencv_threads import disable_opencv_threads

THREAD_COUNT = 3
IMAGE = load_threat_scan()


@pytest.fixture(autouse=True)
def _opencv_thread_count():
    previous_count = cv2.getNumThreads()
    cv2.setNumThreads(THREAD_COUNT)
    yield
    cv2.setNumThreads(previous_count)


@pytest.fixture
def detector():
    detector = xraydet.load(FORMAT_1_CHECKPOINT, device="cpu")
    detector.batch_size = 1
    return detector


def test_disable_opencv_threads_restores_the_count_after_the_last_exit():
    first = ExitStack()
    first.enter_context(disable_opencv_threads())
    with disable_opencv_threads():
        first.close()
        assert cv2.getNumThreads() == 1
    assert cv2.getNumThreads() == THREAD_COUNT


def test_predictor_restores_the_count_after_calls_and_errors(detector):
    detector(IMAGE)
    detector([IMAGE] * 4)
    detector.screen([IMAGE])
    for source in (None, [IMAGE, None] * 2):
        with pytest.raises(xraydet.UserError, match="not NoneType"):
            detector(source)
    assert cv2.getNumThreads() == THREAD_COUNT


@pytest.mark.parametrize("worker_count", [2, None])
def test_suspended_stream_restores_the_count(detector, worker_count):
    detector.backend.thread_count = worker_count
    detector.backend.set_single_threaded = lambda: None  # it would make worker_count torch's default
    stream = detector.predict_stream([IMAGE] * 20, 0.5, lambda index, image: cv2.getNumThreads())
    assert next(stream).callback_result == 1
    deadline = time.monotonic() + 30
    while cv2.getNumThreads() != THREAD_COUNT:  # until the prefetched tasks are complete
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert {prediction.callback_result for prediction in stream} == {1}
    assert cv2.getNumThreads() == THREAD_COUNT
