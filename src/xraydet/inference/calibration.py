"""Alarm thresholds whose false-alarm rate is bounded with a stated confidence.

A threshold just above the m-th highest score of n benign bags gives a false-alarm rate that is distributed as
Beta(m, n - m + 1), whatever the distribution of the scores. That also holds if the m ranks are split among the classes,
and each class takes its highest scores among the remaining bags (Tukey's statistically equivalent blocks, 1947).
So the classes share one false-alarm budget exactly.
"""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import bdtr

from xraydet.config.base import BaseConfig
from xraydet.errors import UserError
from xraydet.evaluation.screening import compute_next_higher_score, compute_required_bag_count
from xraydet.inference.predictor import Predictor
from xraydet.ops.postprocess import MIN_SCORE

MIN_RETAINED_FRACTION = 0.5
"""Thresholds collapse if they retain a smaller fraction of the validation detections, overall or in any class."""
MIN_DETECTED_COUNT = 5
"""Fewer detected annotations than this cannot show a collapse."""

log = logging.getLogger(__name__)


def calibrate_thresholds(
    scores: np.ndarray, error_count: int, false_alarm_rate: float, confidence: float
) -> list[float]:
    """Compute a score threshold for each class from benign bags.

    Args:
        scores: The highest score of each bag in each class, [num_bags, num_classes].
        error_count: The number of further bags that have a fault and no scores. They count as false alarms.
        false_alarm_rate: The upper bound on the fraction of new benign bags that raise an alarm of any class.
        confidence: The probability with which that bound holds.

    Raises:
        UserError: No thresholds meet the bound, because there are too few bags, or too many errors or scores of 1.
    """
    bag_count = len(scores) + error_count
    num_classes = scores.shape[1]
    require_bag_count(bag_count, false_alarm_rate, confidence)
    budget = int((bdtr(np.arange(bag_count), bag_count, false_alarm_rate) <= 1 - confidence).sum())
    if error_count >= budget:
        raise UserError(
            f"{error_count} of the {bag_count} calibration bags have a fault, which exhausts the false-alarm budget of "
            f"false_alarm_rate={false_alarm_rate:g}. Repair or remove them."
        )
    budget -= error_count
    if budget < num_classes:  # too small to split, so the classes get one threshold
        thresholds = [compute_next_higher_score(np.sort(scores.max(1))[-budget])] * num_classes
    else:
        thresholds = _compute_per_class_thresholds(scores, budget)
    if max(thresholds) > 1:
        saturated_count = np.count_nonzero(scores.max(1) >= 1)
        raise UserError(
            f"Cannot meet false_alarm_rate={false_alarm_rate:g}: {saturated_count} of {bag_count} calibration bags "
            "have score 1.0. Check that source contains only benign images."
        )
    return [max(threshold, MIN_SCORE) for threshold in thresholds]


def _compute_per_class_thresholds(scores: np.ndarray, budget: int) -> list[float]:
    """Split `budget` ranks evenly among the classes. A class's unused quota carries over to the remaining ones."""
    num_classes = scores.shape[1]
    thresholds = []
    for label in range(num_classes):
        order = np.argsort(-scores[:, label], kind="stable")
        detected_count = int((scores[:, label] >= MIN_SCORE).sum())
        quota = min(budget // (num_classes - label), detected_count + 1)
        thresholds.append(compute_next_higher_score(scores[order[quota - 1], label]))
        scores = scores[order[min(quota, detected_count) :]]
        budget -= quota
    return thresholds


def require_bag_count(bag_count: int, false_alarm_rate: float, confidence: float) -> None:
    """Raise UserError if `bag_count` benign bags are too few to bound `false_alarm_rate` with `confidence`."""
    required_count = compute_required_bag_count(false_alarm_rate, confidence)
    if bag_count < required_count:
        raise UserError(
            f"false_alarm_rate={false_alarm_rate:g} at confidence={confidence:g} needs {required_count:,} benign bags "
            f"that the model has not seen, and there are {bag_count:,}. "
            "Provide more with source=DIRECTORY, or increase false_alarm_rate."
        )


def compute_detection_rate(scores: Sequence[Sequence[float]], thresholds: Sequence[float]) -> float | None:
    """Return the fraction of `scores`, a list for each class, that reach their threshold. None if there are none."""
    annotation_count = sum(map(len, scores))
    return int(_count_detected(scores, thresholds).sum()) / annotation_count if annotation_count else None


def describe_collapse(
    class_names: Sequence[str],
    validation_scores: Sequence[Sequence[float]] | None,
    old_thresholds: Sequence[float],
    new_thresholds: Sequence[float],
) -> str | None:
    """Describe how the detection rate collapses under `new_thresholds`, or return None if it does not.

    Args:
        class_names: The model's classes.
        validation_scores: For each class, the score with which each validation annotation was detected. If None, the
            scores are assumed to be uniform above the old threshold.
        old_thresholds: For each class, the threshold before calibration.
        new_thresholds: For each class, the threshold after calibration.
    """
    if validation_scores is None:
        for name, old_threshold, new_threshold in zip(class_names, old_thresholds, new_thresholds, strict=True):
            if 1 - new_threshold < MIN_RETAINED_FRACTION * (1 - old_threshold):
                return f"the threshold of {name} rises from {old_threshold:.3f} to {new_threshold:.3f}"
        return None
    old_counts = _count_detected(validation_scores, old_thresholds)
    new_counts = _count_detected(validation_scores, new_thresholds)
    groups = [("all classes", old_counts.sum(), new_counts.sum())]
    groups += zip(class_names, old_counts, new_counts, strict=True)
    for name, old_count, new_count in groups:
        if old_count >= MIN_DETECTED_COUNT and new_count < MIN_RETAINED_FRACTION * old_count:
            return f"of the {old_count} detected validation annotations of {name}, {new_count} would remain"
    return None


def _count_detected(scores: Sequence[Sequence[float]], thresholds: Sequence[float]) -> np.ndarray:
    pairs = zip(scores, thresholds, strict=True)
    return np.array([np.count_nonzero(np.array(class_scores) >= threshold) for class_scores, threshold in pairs])


def void_calibration(predictor: Predictor, option: str) -> None:
    """Record on `predictor` that `option` differs from its value at calibration, and log a warning."""
    predictor.calibration_voided_by.append(option)
    log.warning("The model was calibrated with a different `%s`, so its false-alarm rate is not guaranteed.", option)


def describe_calibration(calibration: BaseConfig | None, predictor: Predictor) -> dict[str, Any] | None:
    """Return the `calibration` entry of a result file: the stored guarantee, and whether it holds for `predictor`.

    Args:
        calibration: The model's `Calibration`. If it is None, so is the result.
        predictor: The predictor that was built from the model.
    """
    if calibration is None:
        return None
    voided_by = predictor.calibration_voided_by
    return calibration.to_dict() | {"valid": not voided_by, "voided_by": voided_by}
