"""Timing loops that xraydet's and the peers' workloads share."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.speed.inputs import IMAGE_COUNT, BenchmarkInputs
from benchmarks.speed.interleaving import yield_time_slice
from xraydet.data.directories import walk_files
from xraydet.data.images import IMAGE_SUFFIXES

TIME_SLICE_COUNT = 8
DETR_IMAGE_COUNT = 16  # RT-DETR is too slow on a CPU to be timed on every image
IDLE_SECONDS = 15

DetectFunction = Callable[[str], object]
"""Runs a detector on the image file at a path."""


class Timing(NamedTuple):
    """The result of one workload.

    Attributes:
        milliseconds: The median time of a call, or the time of the only one.
        p99_milliseconds: The 99th percentile, if it is measured.
        output: Values that must be equal for xraydet and the peer, if there are any.
    """

    milliseconds: float
    p99_milliseconds: float | None = None
    output: list[float] | None = None


def time_each_call[T](function: Callable[[T], object], arguments: Sequence[T]) -> list[float]:
    """Return the milliseconds of `function(argument)` for each argument, spread over up to 8 time slices."""
    calls_per_slice = math.ceil(len(arguments) / TIME_SLICE_COUNT)
    durations = []
    for index, argument in enumerate(arguments):
        if index % calls_per_slice == 0:
            yield_time_slice()
        start_time = time.perf_counter()
        function(argument)
        durations.append(1000 * (time.perf_counter() - start_time))
    return durations


def time_median_call[T](function: Callable[[T], object], arguments: Sequence[T], *, warmup_count: int = 2) -> Timing:
    """Return the median of `time_each_call`, without the first `warmup_count` calls."""
    return Timing(statistics.median(time_each_call(function, arguments)[warmup_count:]))


def time_alternately[T](functions: Sequence[Callable[[T], object]], arguments: Sequence[T]) -> list[float]:
    """Return each function's median milliseconds over `arguments`, the first of which is a warm-up."""
    durations: list[list[float]] = [[] for _ in functions]
    for argument in arguments:
        for function, function_durations in zip(functions, durations, strict=True):
            start_time = time.perf_counter()
            function(argument)
            function_durations.append(1000 * (time.perf_counter() - start_time))
    return [statistics.median(function_durations[1:]) for function_durations in durations]


def time_detection(detect: DetectFunction, inputs: BenchmarkInputs, family: str, image_set: str) -> Timing:
    """Return the median time from an image file to its boxes.

    Args:
        detect: The detector.
        inputs: Locates the images.
        family: `yolo` or `detr`.
        image_set: `air`, `cropped`, or `warm`, which is `air` after as many other images, as in a running service.
    """
    if image_set == "warm":
        for image_path in walk_files(inputs.warmup_directory, IMAGE_SUFFIXES):
            detect(image_path)
    image_paths = list(walk_files(inputs.get_image_directory(image_set), IMAGE_SUFFIXES))
    if family == "detr":
        image_paths = image_paths[:: len(image_paths) // DETR_IMAGE_COUNT]
    return time_median_call(detect, image_paths)


def time_steady_state_detection(detect: DetectFunction, inputs: BenchmarkInputs) -> Timing:
    """Time 400 of the dataset's unmodified files as in a running service: after 300 others and an idle period."""
    image_paths = list(walk_files(inputs.originals_directory, IMAGE_SUFFIXES))
    timed_count = 2 * IMAGE_COUNT
    time_each_call(detect, image_paths[:-timed_count])
    time.sleep(IDLE_SECONDS)
    durations = time_each_call(detect, image_paths[-timed_count:])
    return Timing(statistics.median(durations), p99_milliseconds=float(np.percentile(durations, 99)))
