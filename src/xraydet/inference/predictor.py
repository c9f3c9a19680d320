"""The path from images to detections that validation, `eval`, `predict` and `xraydet.load` share, on any backend."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched, chain, islice
from typing import Any, NamedTuple, overload

import numpy as np

from xraydet.config.schema import PreprocessConfig, ViewLayout
from xraydet.data.images import convert_to_rgb, read_image
from xraydet.data.preprocess import PreprocessedImage
from xraydet.data.views import SINGLE_VIEW_HINT, count_distinct_views
from xraydet.errors import UserError
from xraydet.evaluation.decision import Decision, decide_status
from xraydet.faults import Fault, ScanError
from xraydet.files import StrPath
from xraydet.inference.backend import InferenceBackend, group_by_shape
from xraydet.inference.content_checks import ContentLimits, find_content_fault, measure_content
from xraydet.inference.flip_tta import flip_input, merge_flipped_detections
from xraydet.inference.opencv_threads import disable_opencv_threads
from xraydet.inference.tile_merging import merge_tile_detections
from xraydet.inference.tiling import Tile, find_scale_fault, tile_image
from xraydet.ops.batched_postprocess import select_batch_detections
from xraydet.structures import Candidates, Detections
from xraydet.threads import prefetch_map

MAX_BATCH_SIZE = 32
MAX_BATCH_PIXELS = {"cpu": 640 * 640, "cuda": MAX_BATCH_SIZE * 640 * 640}
GROUPED_BATCH_COUNT = {"cpu": 1, "cuda": 4}
"""A stream's images are grouped by shape within this many batches, so that varied shapes still fill a GPU."""

ImageSource = StrPath | np.ndarray
"""The path of an image file, or its RGB pixels [H, W, 3]."""
ImageCallback = Callable[[int, np.ndarray], Any]
"""Receives the index of an image in a stream, and its pixels as uint8 RGB [H, W, 3]."""


@dataclass
class ImagePrediction:
    """The result for one image.

    Attributes:
        source: The path or array that was passed in.
        detections: In the image's original pixels.
        fault: Why the image cannot be cleared, even if it has no detections. None if it can.
        tiles: The network's inputs. Empty if the image could not be read.
        callback_result: The return value of the image callback, if there is one.
        unchecked_image: The image at the network's scale, until its content has been checked.
    """

    source: ImageSource
    detections: Detections = field(default_factory=Detections.create_empty)
    fault: Fault | None = None
    tiles: Sequence[Tile] = ()
    callback_result: Any = None
    unchecked_image: np.ndarray | None = None


class _Batch(NamedTuple):
    """The network's output for the inputs at `indices`. The tiles come first, and then their mirror images."""

    indices: Sequence[int]
    candidates: Candidates


class Predictor:
    """A trained detector with its pre- and post-processing. Call it on a path, an RGB array, or a list of them.

    Attributes:
        backend: Runs the network.
        classes: The class name of each label.
        preprocess: How images become network inputs.
        thresholds: For each class, the lowest score that is reported.
        content_limits: What an image must satisfy to be cleared.
        views: The names and the number of a bag's views.
        calibration_voided_by: The options that differ from those with which the model was calibrated.
        batch_size: The maximum number of tiles in one call of the backend.
    """

    def __init__(
        self,
        backend: InferenceBackend,
        class_names: Sequence[str],
        preprocess: PreprocessConfig,
        thresholds: Sequence[float],
        content_limits: ContentLimits,
        views: ViewLayout,
    ) -> None:
        self.backend = backend
        self.classes = list(class_names)
        self.preprocess = preprocess
        self.thresholds = list(thresholds)
        self.content_limits = content_limits
        self.views = views
        self.calibration_voided_by: list[str] = []
        self.batch_size = choose_batch_size(backend.device_type, preprocess)

    @overload
    def __call__(self, source: ImageSource) -> Detections: ...
    @overload
    def __call__(self, source: list[ImageSource]) -> list[Detections]: ...
    def __call__(self, source: ImageSource | list[ImageSource]) -> Detections | list[Detections]:
        """Return the detections that reach `thresholds`, in original pixels. A list of images gives a list.

        Raises:
            ScanError: An image has the status `error`. So an empty result means `clear`.
        """
        if not isinstance(source, list | tuple):
            with self._limit_opencv_threads():
                (prediction,) = self._detect_images([self._tile_source(source)], min(self.thresholds))
            return self._get_reported_detections(prediction)
        predictions = self.predict_stream(source, min(self.thresholds))
        return [self._get_reported_detections(prediction) for prediction in predictions]

    def screen(self, views: Sequence[ImageSource | None]) -> Decision:
        """Decide whether one bag is `alarm`, `clear` or `error`.

        Args:
            views: The bag's images, with None for a view that did not arrive. The status is `error` if a view is None
                or unreadable, or if the model needs more views.
        """
        if not isinstance(views, list | tuple) or not views:
            raise UserError("screen takes a list of one bag's views, with at least one entry.")
        missing_view = ImagePrediction("", fault=Fault("missing_view", "A view is missing."))
        with self._limit_opencv_threads():
            predictions = [missing_view if view is None else self._tile_source(view) for view in views]
            predictions = self._detect_images(predictions, min(self.thresholds))
        faults = [prediction.fault for prediction in predictions]
        view_count = count_distinct_views(views, self.views.names) if self.views.count > 1 else 1
        if view_count < self.views.count:
            message = f"The model needs {self.views.count} distinct views of a bag, and was given {view_count}."
            faults.append(Fault("missing_view", f"{message} {SINGLE_VIEW_HINT}"))
        detections = [prediction.detections.filter_by_score(self.thresholds) for prediction in predictions]
        return decide_status(detections, faults, self.thresholds)

    def predict_stream(
        self, sources: Iterable[ImageSource], min_score: float, image_callback: ImageCallback | None = None
    ) -> Iterator[ImagePrediction]:
        """Yield a prediction for each of `sources`, in order and in constant memory. Faults are not raised.

        Args:
            sources: The images. They are read ahead on worker threads.
            min_score: The lowest score of a detection. `thresholds` is not applied.
            image_callback: Called, usually on a worker thread, for each readable image, to fill in `callback_result`.
        """

        def load_indexed_image(indexed_source: tuple[int, ImageSource]) -> ImagePrediction:
            index, source = indexed_source
            return self.load_image(source, partial(image_callback, index) if image_callback else None)

        def predict_batch(indexed_sources: Sequence[tuple[int, ImageSource]]) -> list[ImagePrediction]:
            return self._detect_images(list(map(load_indexed_image, indexed_sources)), min_score)

        thread_count = self.backend.thread_count
        sources = iter(sources)
        first_sources = list(islice(sources, thread_count or 2))
        sources = chain(first_sources, sources)
        if len(first_sources) < (thread_count or 2):  # too few to occupy the workers, so each gets all threads
            for indexed_source in enumerate(sources):
                with self._limit_opencv_threads():
                    predictions = predict_batch([indexed_source])
                yield from predictions
        elif thread_count:
            # A small network gains little from intra-op threads, so each worker takes its batches from file to boxes.
            for predictions in prefetch_map(
                partial(_run_in_context, predict_batch),
                self._pair_with_opencv_thread_guards(batched(enumerate(sources), self.batch_size)),
                buffer_size=2 * thread_count,
                max_workers=thread_count,
                initializer=self.backend.set_single_threaded,
            ):
                yield from predictions
        else:
            tasks = self._pair_with_opencv_thread_guards(enumerate(sources))
            chunk_size = self.batch_size * GROUPED_BATCH_COUNT[self.backend.device_type]
            buffer_size = chunk_size + self.batch_size
            loaded = prefetch_map(partial(_run_in_context, load_indexed_image), tasks, buffer_size=buffer_size)
            for chunk in batched(loaded, chunk_size):
                yield from self._detect_images(list(chunk), min_score)

    def load_image(
        self, source: ImageSource, image_callback: Callable[[np.ndarray], Any] | None = None
    ) -> ImagePrediction:
        """Decode, check and tile an image. The result has no detections yet, and any fault is recorded, not raised.

        Args:
            source: The image.
            image_callback: Called with the decoded pixels, uint8 RGB [H, W, 3], to fill in `callback_result`.
        """
        prediction = self._tile_source(source, image_callback)
        self._check_content(prediction)
        return prediction

    def detect_tiles(self, tiles: Sequence[Tile], min_score: float) -> list[Detections | None]:
        """Return each tile's detections in its image's original pixels, or None where the output is not finite."""
        return self._collect_detections(tiles, self._launch_batches(tiles, min_score), min_score)

    def _tile_source(
        self, source: ImageSource, image_callback: Callable[[np.ndarray], Any] | None = None
    ) -> ImagePrediction:
        """Like `load_image`, but leave the content check to `_detect_images`."""
        if not isinstance(source, str | os.PathLike | np.ndarray):
            raise UserError(f"A detector takes a path, a NumPy array or a list of them, not {type(source).__name__}.")
        white_level = self.preprocess.white_level
        try:
            if isinstance(source, np.ndarray):
                image = convert_to_rgb(source, white_level)
            else:
                image = read_image(source, white_level)
            tiles, resized = tile_image(image, self.preprocess, self.backend.stride)
        except ScanError as error:
            return ImagePrediction(source, fault=_prefix_source_name(Fault(error.cause, error.message), source))
        except UserError as error:
            return ImagePrediction(source, fault=Fault("unreadable", str(error)))
        fault = find_scale_fault((image.shape[0], image.shape[1]), self.preprocess)
        return ImagePrediction(
            source,
            fault=_prefix_source_name(fault, source) if fault else None,
            tiles=tiles,
            callback_result=image_callback(image) if image_callback else None,
            unchecked_image=None if fault else resized,
        )

    def _check_content(self, prediction: ImagePrediction) -> None:
        """Record the content fault of `prediction.unchecked_image`, if there is one, and release that image."""
        if prediction.unchecked_image is None:
            return
        measures = measure_content(prediction.unchecked_image, self.preprocess.size)
        if fault := find_content_fault(measures, self.content_limits):
            prediction.fault = _prefix_source_name(fault, prediction.source)
        prediction.unchecked_image = None

    def _launch_batches(self, tiles: Sequence[Tile], min_score: float) -> list[_Batch]:
        """Run the network on `tiles`, and with `flip_tta` on their mirror images. It does not wait for a GPU."""
        inputs = [tile.preprocessed for tile in tiles]
        if self.preprocess.flip_tta:
            inputs += [flip_input(image) for image in inputs]
        return [
            _Batch(indices, self.backend.compute_candidates([inputs[index] for index in indices], min_score))
            for group in group_by_shape(dict(enumerate(inputs)))
            for indices in batched(group, self.batch_size)
        ]

    def _collect_detections(
        self, tiles: Sequence[Tile], batches: Sequence[_Batch], min_score: float
    ) -> list[Detections | None]:
        """Return the result of `detect_tiles`, given that of `_launch_batches`."""
        nms_iou = self.backend.nms_iou
        selected: dict[int, Detections | None] = {}
        for indices, candidates in batches:
            batch_detections = select_batch_detections(candidates, min_score=min_score, nms_iou=nms_iou)
            selected.update(zip(indices, batch_detections, strict=True))

        def collect_tile_detections(index: int, image: PreprocessedImage) -> Detections | None:
            detections = selected[index]
            if detections is None:
                return None
            if self.preprocess.flip_tta:
                flipped_detections = selected[len(tiles) + index]
                if flipped_detections is None:
                    return None
                detections = merge_flipped_detections(detections, flipped_detections, image.canvas_size[1], nms_iou)
            return replace(detections, boxes=image.transform.invert_boxes(detections.boxes))

        return [collect_tile_detections(index, tile.preprocessed) for index, tile in enumerate(tiles)]

    def _detect_images(self, predictions: list[ImagePrediction], min_score: float) -> list[ImagePrediction]:
        """Fill in the detections and the remaining faults of results of `load_image` or `_tile_source`, in place."""
        tiles = [tile for prediction in predictions for tile in prediction.tiles]
        batches = self._launch_batches(tiles, min_score)
        for prediction in predictions:  # while a GPU runs the network
            self._check_content(prediction)
        tile_results = iter(self._collect_detections(tiles, batches, min_score))
        for prediction in predictions:
            detections = [result for result in islice(tile_results, len(prediction.tiles)) if result is not None]
            if len(detections) < len(prediction.tiles):
                fault = Fault("non_finite_output", "The model's output for it is not finite. Try precision=fp32.")
                prediction.fault = _prefix_source_name(fault, prediction.source)
            elif detections:
                prediction.detections = merge_tile_detections(prediction.tiles, detections)
        return predictions

    def _get_reported_detections(self, prediction: ImagePrediction) -> Detections:
        """Return the detections that reach `thresholds`, or raise ScanError if the image's status is `error`."""
        detections = prediction.detections.filter_by_score(self.thresholds)
        if prediction.fault and decide_status([detections], [prediction.fault], self.thresholds).status == "error":
            raise ScanError(prediction.fault.cause, prediction.fault.message)
        return detections

    def _pair_with_opencv_thread_guards[T](self, arguments: Iterable[T]) -> Iterator[tuple[T, ExitStack]]:
        """Pair each task's argument with an entered `_limit_opencv_threads` context, which its worker exits.

        So the limit starts on the submitting thread, and ends even if a stream is never resumed.
        """
        for argument in arguments:
            yield argument, self._limit_opencv_threads()

    def _limit_opencv_threads(self) -> ExitStack:
        """Disable OpenCV's threads now if the network runs on the CPU, until the returned context is exited."""
        context = ExitStack()
        if self.backend.device_type == "cpu":
            context.enter_context(disable_opencv_threads())
        return context


def _run_in_context[In, Out](function: Callable[[In], Out], task: tuple[In, ExitStack]) -> Out:
    argument, context = task
    with context:
        return function(argument)


def _prefix_source_name(fault: Fault, source: ImageSource) -> Fault:
    name = "The array" if isinstance(source, np.ndarray) else os.fspath(source)
    return fault._replace(message=f"{name}: {fault.message}")


def choose_batch_size(device_type: str, preprocess: PreprocessConfig) -> int:
    """Return how many inputs of `preprocess.size` fit the pixel budget of `device_type`, which is `cpu` or `cuda`."""
    return int(np.clip(MAX_BATCH_PIXELS[device_type] // np.prod(preprocess.size), 1, MAX_BATCH_SIZE))
