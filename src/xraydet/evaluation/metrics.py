"""Precision, recall and mAP of a split and of its subsets."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

from xraydet.data.split import Split
from xraydet.evaluation.average_precision import compute_average_precision
from xraydet.evaluation.matching import FALSE_POSITIVE, IOU_THRESHOLDS, TRUE_POSITIVE, Matches, match_in_area_range
from xraydet.ops.postprocess import MIN_SCORE

SCORE_THRESHOLDS = np.linspace(0, 1, 1000)
SMOOTHING_RADIUS = 50  # in steps of SCORE_THRESHOLDS
MIN_PEAK_FRACTION = 0.9
IOU_75_INDEX = IOU_THRESHOLDS.tolist().index(0.75)
AREA_RANGES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
"""COCO's object sizes, in square pixels of the original image. An area on a boundary is in both ranges."""


class ConfidenceCurves(NamedTuple):
    """Metrics at IoU 0.5 as functions of the score threshold, for the K classes that have annotations.

    Attributes:
        labels: [K], the class index of each row.
        precision: [K, len(SCORE_THRESHOLDS)].
        recall: [K, len(SCORE_THRESHOLDS)].
        f1: [K, len(SCORE_THRESHOLDS)].
    """

    labels: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray

    def find_best_threshold_index(self) -> int:
        """Return the index into SCORE_THRESHOLDS that maximizes the smoothed mean F1 of the classes.

        Smoothing shifts a peak that is narrower than its window, or whose window extends past 0 or 1. In that case the
        result is the center of the unsmoothed peak in that window.
        """
        if not self.f1.any():
            return 0
        mean_f1 = self.f1.mean(0)
        smoothed_peak = int(uniform_filter1d(mean_f1, 2 * SMOOTHING_RADIUS + 1, mode="nearest").argmax())
        window_start = max(smoothed_peak - SMOOTHING_RADIUS, 0)
        raw_peak = window_start + int(mean_f1[window_start : smoothed_peak + SMOOTHING_RADIUS + 1].argmax())
        is_interior = SMOOTHING_RADIUS < smoothed_peak < len(mean_f1) - 1 - SMOOTHING_RADIUS
        if is_interior and mean_f1[smoothed_peak] >= MIN_PEAK_FRACTION * mean_f1[raw_peak]:
            return smoothed_peak
        plateau_length = np.argmax(np.append(mean_f1[raw_peak:], -1) != mean_f1[raw_peak])
        return raw_peak + int(plateau_length) // 2


def compute_confidence_curves(matches: Matches, image_mask: np.ndarray) -> ConfidenceCurves:
    """Compute the curves over the images that the bool mask `image_mask` [N] selects."""
    annotation_counts = matches.counts[image_mask].sum(0)
    labels = np.flatnonzero(annotation_counts)

    def count_above_thresholds(outcome: int) -> np.ndarray:
        counts = np.zeros((len(labels), len(SCORE_THRESHOLDS)))
        for index, label in enumerate(labels):
            rows = matches.get_class_slice(label)
            is_counted = (matches.outcomes[0, rows] == outcome) & image_mask[matches.scans[rows]]
            counts[index] = np.searchsorted(-matches.scores[rows][is_counted], -SCORE_THRESHOLDS, side="right")
        return counts

    true_positives = count_above_thresholds(TRUE_POSITIVE)
    detection_counts = true_positives + count_above_thresholds(FALSE_POSITIVE)
    annotation_counts = annotation_counts[labels, None]
    return ConfidenceCurves(
        labels,
        precision=true_positives / np.maximum(detection_counts, 1),
        recall=true_positives / annotation_counts,
        f1=2 * true_positives / (detection_counts + annotation_counts),
    )


def compute_metrics(
    matches: Matches, class_names: Sequence[str], protocol: str, subset_masks: Mapping[str, np.ndarray]
) -> dict[str, Any]:
    """Compute the detection metrics of `metrics.json`.

    Args:
        matches: The matches of a split with N images.
        class_names: The name of each label.
        protocol: The protocol with which `matches` was computed.
        subset_masks: A bool mask [N] for each subset, by name.

    Returns:
        The metrics of the whole split, with those of each subset under `subsets`. A class without annotations has None
        for each metric, and is excluded from the means.
    """
    image_masks = np.stack([np.ones(len(matches.counts), bool), *subset_masks.values()])
    average_precisions = compute_average_precision(matches, image_masks, protocol)
    split_metrics, *subset_metrics = (
        _compute_subset_metrics(matches, class_names, image_mask, average_precision)
        for image_mask, average_precision in zip(image_masks, average_precisions, strict=True)
    )
    return {"protocol": protocol, **split_metrics, "subsets": dict(zip(subset_masks, subset_metrics, strict=True))}


def compute_size_metrics(split: Split, matches: Matches, protocol: str) -> dict[str, float | None]:
    """Return mAP50:95 for each of AREA_RANGES, as `map_small` and so on. It is None if the range has no annotation."""
    metrics = {}
    for name, area_range in AREA_RANGES.items():
        range_matches = match_in_area_range(split, matches, protocol, area_range)
        average_precision = compute_average_precision(range_matches, np.ones((1, len(split))), protocol)
        metrics[f"map_{name}"] = float(np.nanmean(average_precision)) if range_matches.counts.any() else None
    return metrics


def compute_fitness(metrics: Mapping[str, Any]) -> float:
    """Return the weighted mean of mAP50 and mAP50:95 by which training selects the best epoch."""
    return 0.1 * (metrics["map50"] or 0) + 0.9 * (metrics["map50_95"] or 0)


def _compute_subset_metrics(
    matches: Matches, class_names: Sequence[str], image_mask: np.ndarray, average_precision: np.ndarray
) -> dict[str, Any]:
    """Return the metrics of the images in `image_mask`, whose `average_precision` is [K, len(IOU_THRESHOLDS)]."""
    curves = compute_confidence_curves(matches, image_mask)
    threshold_index = curves.find_best_threshold_index()
    class_values = {
        "ap50": average_precision[curves.labels, 0],
        "ap75": average_precision[curves.labels, IOU_75_INDEX],
        "ap50_95": average_precision[curves.labels],
        "precision": curves.precision[:, threshold_index],
        "recall": curves.recall[:, threshold_index],
    }

    def average_classes(class_mask: np.ndarray) -> dict[str, float | None]:
        if not class_mask.any():
            return dict.fromkeys(class_values)
        return {key: float(values[class_mask].mean()) for key, values in class_values.items()}

    means = average_classes(np.ones(len(curves.labels), bool))
    annotation_counts = matches.counts[image_mask].sum(0)
    return {
        "images": int(image_mask.sum()),
        "map50": means["ap50"],
        "map75": means["ap75"],
        "map50_95": means["ap50_95"],
        "precision": means["precision"],
        "recall": means["recall"],
        "threshold": max(float(SCORE_THRESHOLDS[threshold_index]), MIN_SCORE),
        "per_class": {
            name: {**average_classes(curves.labels == label), "boxes": int(annotation_counts[label])}
            for label, name in enumerate(class_names)
        },
    }
