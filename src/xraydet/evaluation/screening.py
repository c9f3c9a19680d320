"""Bag-level metrics: the detection rate on threat bags against the false-alarm rate on benign bags."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaincinv

from xraydet.data.split import Split
from xraydet.evaluation.matching import Matches
from xraydet.faults import Fault
from xraydet.ops.postprocess import MIN_SCORE
from xraydet.structures import Detections

FALSE_ALARM_RATES = (0.001, 0.01, 0.05)
CONFIDENCE_LEVEL = 0.95
MAX_STORED_SCORES = 2000


class BagScores(NamedTuple):
    """The maximum score of each bag for each of K classes, over all its views.

    A benign bag with any fault cannot be cleared, and scores infinity. A threat bag with a fatal fault scores 0.

    Attributes:
        benign: [benign bags, K].
        any_alarm: [threat bags, K].
        right_object: [threat bags that have a box, K], over the detections that match an annotation at IoU 0.5.
    """

    benign: np.ndarray
    any_alarm: np.ndarray
    right_object: np.ndarray


def compute_bag_scores(
    split: Split, detections: Sequence[Detections], matches: Matches, faults: Mapping[int, Fault]
) -> BagScores:
    """Reduce the detections of each bag to one score for each class.

    Args:
        split: The ground truth, and the grouping of images into bags.
        detections: The detections of each image.
        matches: The result of `match_detections` for `detections`.
        faults: The faults by image index.
    """
    num_classes = len(split.class_names)
    bag_indices = split.get_bag_indices()
    bag_count = bag_indices.max() + 1

    def build_bag_mask(image_selection: np.ndarray | list[int]) -> np.ndarray:
        return np.isin(np.arange(bag_count), bag_indices[image_selection])

    max_scores = np.zeros((bag_count, num_classes))
    image_scores = [image_detections.get_max_score_per_class(num_classes) for image_detections in detections]
    np.maximum.at(max_scores, bag_indices, image_scores)

    is_scored = ~split.annotations.crowd
    annotation_bag_indices = bag_indices[split.get_annotation_image_indices()[is_scored]]
    matched_scores = np.zeros((bag_count, num_classes))
    np.maximum.at(
        matched_scores, (annotation_bag_indices, split.annotations.labels[is_scored]), matches.found[is_scored]
    )

    is_threat = build_bag_mask(split.has_threat)
    has_fault = build_bag_mask(list(faults))
    has_fatal_fault = build_bag_mask([index for index, fault in faults.items() if fault.is_fatal])
    if split.views:
        has_fatal_fault |= split.views.is_incomplete
    max_scores[~is_threat & (has_fault | has_fatal_fault)] = np.inf
    max_scores[is_threat & has_fatal_fault] = 0
    matched_scores[has_fatal_fault] = 0
    return BagScores(max_scores[~is_threat], max_scores[is_threat], matched_scores[np.unique(annotation_bag_indices)])


def compute_screening_metrics(scores: BagScores, thresholds: Sequence[float] | None) -> dict[str, Any]:
    """Compute the `screening` section of `metrics.json`.

    Args:
        scores: The scores of a split with at least one benign bag.
        thresholds: The model's threshold for each class, or None if the detections come from a file.
    """
    benign_scores = np.sort(scores.benign.max(1))
    threat_scores = scores.any_alarm.max(1)
    operating_points = {}
    for rate in FALSE_ALARM_RATES:
        required_count = compute_required_bag_count(rate, CONFIDENCE_LEVEL)
        point: dict[str, Any] = {"benign_bags_needed": required_count}
        if len(benign_scores) >= required_count:
            allowed_alarm_count = int(rate * len(benign_scores))
            highest_cleared_score = min(benign_scores[-1 - allowed_alarm_count], 1)
            threshold = max(compute_next_higher_score(highest_cleared_score), MIN_SCORE)
            point |= {"threshold": threshold, **_compute_alarm_rates(scores, threshold)}
        operating_points[f"{rate:g}"] = point
    return {
        "benign_bags": len(benign_scores),
        "threat_bags": len(threat_scores),
        "auc": _compute_roc_auc(benign_scores, threat_scores) if len(threat_scores) else None,
        "at_false_alarm_rate": operating_points,
        "at_thresholds": None if thresholds is None else _compute_alarm_rates(scores, thresholds),
    }


def compute_roc_curve(scores: BagScores) -> np.ndarray:
    """Compute the alarm rates as functions of one threshold for all classes.

    Returns:
        [T, 4]: descending thresholds, and the fraction of bags that reach them in each field of `scores`.
    """
    sorted_scores = [np.sort(class_scores.max(1)) for class_scores in scores]
    _, any_alarm_scores, right_object_scores = sorted_scores
    thresholds = np.unique(np.concatenate([any_alarm_scores, right_object_scores, [0]]))[::-1]
    rates = [(len(values) - np.searchsorted(values, thresholds)) / max(len(values), 1) for values in sorted_scores]
    return np.column_stack([thresholds, *rates])


def sample_annotation_scores(split: Split, matches: Matches) -> list[list[float]]:
    """Return, for each class, the sorted scores with which its annotations were detected at IoU 0.5. A miss scores 0.

    A large split is subsampled by the same factor in every class, to about MAX_STORED_SCORES in total.
    """
    is_scored = ~split.annotations.crowd
    step = math.ceil(is_scored.sum() / MAX_STORED_SCORES) or 1
    scores = matches.found.clip(min=0).round(4)
    scores_by_class = (
        np.sort(scores[is_scored & (split.annotations.labels == label)]) for label in range(len(split.class_names))
    )
    return [class_scores[step // 2 :: step].tolist() for class_scores in scores_by_class]


def compute_required_bag_count(rate: float, confidence: float) -> int:
    """Return the fewest benign bags for which zero alarms show, with `confidence`, a false-alarm rate below `rate`."""
    return math.ceil(math.log1p(-confidence) / math.log1p(-rate))


def compute_next_higher_score(score: float) -> float:
    """Return the float32 value that follows `score`, which is the next score that a model can output."""
    return float(np.nextafter(np.float32(score), np.float32(2)))


def _compute_roc_auc(sorted_benign_scores: np.ndarray, threat_scores: np.ndarray) -> float:
    """Return the probability that a threat bag scores higher than a benign bag. A tie counts half."""
    lower_counts = np.searchsorted(sorted_benign_scores, threat_scores, "left")
    lower_or_equal_counts = np.searchsorted(sorted_benign_scores, threat_scores, "right")
    return float((lower_counts + lower_or_equal_counts).mean() / (2 * len(sorted_benign_scores)))


def _compute_alarm_rates(scores: BagScores, thresholds: float | Sequence[float]) -> dict[str, Any]:
    scores_by_key = {"false_alarms": scores.benign, "any_alarm": scores.any_alarm, "right_object": scores.right_object}
    return {key: _estimate_rate(np.any(values >= thresholds, axis=1)) for key, values in scores_by_key.items()}


def _estimate_rate(has_alarm: np.ndarray) -> dict[str, float] | None:
    """Return the mean of `has_alarm` with its confidence interval, or None if it is empty."""
    bag_count = len(has_alarm)
    if not bag_count:
        return None
    alarm_count = int(has_alarm.sum())
    low, high = compute_rate_interval(alarm_count, bag_count)
    return {"rate": alarm_count / bag_count, "low": low, "high": high}


def compute_rate_interval(count: int, bag_count: int) -> tuple[float, float]:
    """Return the exact binomial (Clopper-Pearson) interval for the rate of an event that `count` bags have."""
    other_count = bag_count - count
    tail_probability = (1 - CONFIDENCE_LEVEL) / 2
    low = float(betaincinv(count, other_count + 1, tail_probability)) if count else 0.0
    high = float(betaincinv(count + 1, other_count, 1 - tail_probability)) if other_count else 1.0
    return low, high
