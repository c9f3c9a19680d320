"""Inference over many images: a split that is sharded among the ranks, or a stream of bags."""

import logging
from collections.abc import Generator, Iterable
from itertools import tee
from typing import NamedTuple

import numpy as np

from xraydet.data import Split
from xraydet.data.classes import map_class_indices
from xraydet.data.views import Bag
from xraydet.distributed import all_gather_object, get_rank, get_world_size
from xraydet.evaluation.decision import Decision, decide_status
from xraydet.evaluation.difficulty import measure_clutter
from xraydet.evaluation.relabeling import merge_thresholds, relabel_detections
from xraydet.faults import Fault
from xraydet.inference.predictor import ImageCallback, ImagePrediction, Predictor
from xraydet.ops.postprocess import MIN_SCORE
from xraydet.progress import track_progress
from xraydet.structures import Detections

log = logging.getLogger(__name__)


class SplitPredictions(NamedTuple):
    """A detector's results on a split, in the dataset's labels.

    Attributes:
        detections: For each image. Empty if the image has a fatal fault.
        faults: By image index, for the images that have one.
        thresholds: The alarm threshold of each class, if known.
        clutter: The result of `measure_image_clutter` for each image, [N, 3], if it was requested.
    """

    detections: list[Detections]
    faults: dict[int, Fault]
    thresholds: list[float] | None = None
    clutter: np.ndarray | None = None

    @property
    def errors(self) -> dict[int, Fault]:
        """The fatal faults, by image index. These images gave no result."""
        return {index: fault for index, fault in self.faults.items() if fault.is_fatal}


class BagPrediction(NamedTuple):
    """A bag, the prediction for each of its files, and the decision over all of them."""

    bag: Bag
    predictions: list[ImagePrediction]
    decision: Decision

    @property
    def faults(self) -> list[Fault]:
        """The faults of the bag's images and of the bag itself, including those that an alarm overrides."""
        return _collect_faults(self.bag, self.predictions)


def _collect_faults(bag: Bag, predictions: Iterable[ImagePrediction]) -> list[Fault]:
    faults = [prediction.fault for prediction in predictions] + [bag.fault]
    return [fault for fault in faults if fault]


def run_inference_on_bags(
    predictor: Predictor, bags: Iterable[Bag], min_score: float, image_callback: ImageCallback | None = None
) -> Generator[BagPrediction]:
    """Yield a prediction for each of `bags`, in order and in constant memory.

    `min_score` and `image_callback` are passed to `Predictor.predict_stream`. Decisions use `predictor.thresholds`.
    """
    bags, prefetched_bags = tee(bags)
    image_paths = (path for bag in prefetched_bags for path in bag.files)
    stream = predictor.predict_stream(image_paths, min_score, image_callback)
    for bag in bags:
        predictions = [next(stream) for _ in bag.files]
        detections = [prediction.detections for prediction in predictions]
        decision = decide_status(detections, _collect_faults(bag, predictions), predictor.thresholds)
        yield BagPrediction(bag, predictions, decision)


class _ImageResult(NamedTuple):
    """The part of an ImagePrediction that is sent to the other ranks."""

    detections: Detections
    fault: Fault | None
    clutter: np.ndarray | None


def run_inference_on_split(
    predictor: Predictor, split: Split, *, min_score: float = MIN_SCORE, compute_clutter: bool = False
) -> SplitPredictions:
    """Detect on every image of `split`. All ranks must call this, and each gets the complete result.

    The ranks' shards are not padded to equal length, so no image is counted twice.

    Args:
        predictor: Its classes are mapped to those of `split` by name, and through `split.class_map`.
        split: The images.
        min_score: The lowest score of a detection.
        compute_clutter: Whether to measure each image's clutter while it is decoded.
    """
    dataset_labels = map_class_indices(
        predictor.classes, "the checkpoint", split.class_names, class_map=split.class_map
    )
    # In order of aspect ratio, consecutive images have the same input shape, so they fill whole batches.
    heights, widths = split.image_sizes.T
    order = np.argsort(heights / np.maximum(widths, 1), kind="stable")
    shard_indices = order[get_rank() :: get_world_size()].tolist()

    def measure_shard_image(position: int, image: np.ndarray) -> np.ndarray:
        return measure_image_clutter(split, shard_indices[position], image)

    image_paths = map(split.get_image_path, shard_indices)
    stream = predictor.predict_stream(image_paths, min_score, measure_shard_image if compute_clutter else None)
    progress = track_progress(stream, f"Detecting on {split.name}", len(shard_indices))
    shard_results = {}
    for image_index, prediction in zip(shard_indices, progress, strict=True):
        detections = relabel_detections(prediction.detections, dataset_labels, predictor.thresholds)
        shard_results[image_index] = _ImageResult(detections, prediction.fault, prediction.callback_result)

    results_by_index = {index: result for shard in all_gather_object(shard_results) for index, result in shard.items()}
    results = [results_by_index[image_index] for image_index in range(len(split))]
    clutter_measures = None
    if compute_clutter:
        clutter_measures = np.array([np.zeros(3) if result.clutter is None else result.clutter for result in results])
    predictions = SplitPredictions(
        detections=[result.detections for result in results],
        faults={index: result.fault for index, result in enumerate(results) if result.fault},
        thresholds=merge_thresholds(predictor.thresholds, dataset_labels),
        clutter=clutter_measures,
    )
    if errors := list(predictions.errors.values()):
        log.warning(
            "%d %s scans gave no result, so none of their annotations is detected. %s",
            len(errors),
            split.name,
            errors[0].message,
        )
    return predictions


def measure_image_clutter(split: Split, image_index: int, image: np.ndarray) -> np.ndarray:
    """Return `measure_clutter` of `image` and its annotations in `split`, [3]. It is zero if there are none."""
    boxes = split.get_ground_truth(image_index).boxes
    return measure_clutter(image, boxes) if len(boxes) else np.zeros(3)
