"""Conversion of detections from the classes of a model to those of a dataset, which may merge or drop some."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from xraydet.data.classes import DROPPED_LABEL
from xraydet.evaluation.merging import find_duplicates
from xraydet.structures import Detections


def relabel_detections(
    detections: Detections, dataset_labels: np.ndarray, thresholds: Sequence[float] | None = None
) -> Detections:
    """Return `detections` with the dataset's labels, without dropped classes and without duplicates from merging.

    A box is a duplicate if it overlaps a kept box with a higher score, the same new label and another original label.
    Boxes of one original class never suppress each other, so a detector without NMS keeps its own overlaps.

    Args:
        detections: Sorted by descending score.
        dataset_labels: int64 [K], the result of `map_class_indices`.
        thresholds: The alarm thresholds of the K classes. If those of merged classes differ, scores are rescaled, so
            that a detection reaches its threshold from `merge_thresholds` exactly if it reached that of its own class.
    """
    has_merged_classes = (np.bincount(dataset_labels[dataset_labels != DROPPED_LABEL]) > 1).any()
    if has_merged_classes and thresholds is not None:
        detections = _rescale_scores(detections, dataset_labels, thresholds)
    relabeled = replace(detections, labels=dataset_labels[detections.labels])
    is_kept = relabeled.labels != DROPPED_LABEL
    if has_merged_classes:
        is_kept &= ~find_duplicates(relabeled, sources=detections.labels)
    return relabeled.select(is_kept)


def merge_thresholds(thresholds: Sequence[float], dataset_labels: np.ndarray) -> list[float]:
    """Return the alarm threshold of each of the dataset's labels: the highest of the classes that map to it.

    Args:
        thresholds: The threshold of each of the model's K classes.
        dataset_labels: int64 [K], the result of `map_class_indices`.
    """
    values = np.asarray(thresholds, np.float64)
    return [float(values[dataset_labels == label].max()) for label in range(dataset_labels.max() + 1)]


def _rescale_scores(detections: Detections, dataset_labels: np.ndarray, thresholds: Sequence[float]) -> Detections:
    """Map each class's scores piecewise linearly, so that its threshold becomes the merged one, and sort again."""
    merged_thresholds = merge_thresholds(thresholds, dataset_labels)
    scores = detections.scores.astype(np.float64)
    for source_label, (label, threshold) in enumerate(zip(dataset_labels, thresholds, strict=True)):
        if label != DROPPED_LABEL and threshold != merged_thresholds[label]:
            rows = detections.labels == source_label
            scores[rows] = np.interp(scores[rows], (0, threshold, 1), (0, merged_thresholds[label], 1))
    return replace(detections, scores=scores).select(np.argsort(-scores, kind="stable"))
