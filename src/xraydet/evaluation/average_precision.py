"""Average precision (AP) under the `coco`, `paper` and `voc` protocols, vectorized over image weights.

Weights of 0 and 1 select a subset of the images, and integer weights represent a bootstrap resample.
"""

import numpy as np
from scipy.sparse import csr_array

from xraydet.evaluation.matching import FALSE_POSITIVE, TRUE_POSITIVE, Matches

RECALL_THRESHOLDS = np.linspace(0, 1, 101)


def compute_average_precision(matches: Matches, image_weights: np.ndarray, protocol: str) -> np.ndarray:
    """Compute the AP of each class at each IoU threshold, for each row of `image_weights`.

    Args:
        matches: The matches of a split with N images and K classes.
        image_weights: [W, N], how many times each image counts.
        protocol: `coco`, `paper` or `voc`. It selects how the precision-recall curve is integrated.

    Returns:
        float64 [W, K, len(matches.outcomes)]. NaN where a class has no annotation with a positive weight.
    """
    weights_by_image = np.ascontiguousarray(image_weights.T, np.float64)
    annotation_counts = weights_by_image.T @ matches.counts
    average_precision = np.full((*annotation_counts.shape, len(matches.outcomes)), np.nan)
    for label in np.flatnonzero(annotation_counts.any(0)):
        rows = matches.get_class_slice(label)
        is_present = annotation_counts[:, label] > 0
        for threshold_index, outcomes in enumerate(matches.outcomes[:, rows]):
            true_positives, false_positives = _accumulate_outcomes(matches.scans[rows], outcomes, weights_by_image)
            average_precision[is_present, label, threshold_index] = _integrate_precision_recall(
                true_positives[is_present], false_positives[is_present], annotation_counts[is_present, label], protocol
            )
    return average_precision


def _accumulate_outcomes(
    image_indices: np.ndarray, outcomes: np.ndarray, weights_by_image: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the cumulative weights of true and of false positives, [W, R + 1] each.

    They are sampled at each of the R true positives and after the last detection. Only these points affect the
    interpolated curve, and they are a small fraction of all detections.
    """
    is_true_positive = outcomes == TRUE_POSITIVE
    is_false_positive = outcomes == FALSE_POSITIVE
    # A false positive first counts at the point of the next true positive.
    point_indices = is_true_positive.cumsum()[is_false_positive]
    false_positive_counts = csr_array(
        (np.ones(len(point_indices)), (point_indices, image_indices[is_false_positive])),
        shape=(is_true_positive.sum() + 1, len(weights_by_image)),
    )
    true_positive_weights = np.pad(weights_by_image[image_indices[is_true_positive]], ((0, 1), (0, 0)))
    false_positive_weights = false_positive_counts @ weights_by_image
    return true_positive_weights.cumsum(0).T, false_positive_weights.cumsum(0).T


def _integrate_precision_recall(
    true_positives: np.ndarray, false_positives: np.ndarray, annotation_counts: np.ndarray, protocol: str
) -> np.ndarray:
    """Return the area [W] under each curve, from cumulative counts [W, R + 1] and `annotation_counts` [W]."""
    recall = true_positives / annotation_counts[:, None]
    precision = true_positives / np.maximum(true_positives + false_positives, 1)
    envelope = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
    if protocol == "voc":
        return (np.diff(recall, prepend=0) * envelope).sum(1)

    side = "left" if protocol == "coco" else "right"
    point_indices = np.array([np.searchsorted(row, RECALL_THRESHOLDS, side) for row in recall])  # type: ignore[call-overload]
    curve = np.take_along_axis(np.pad(envelope, ((0, 0), (0, 1))), point_indices, 1)
    if protocol == "coco":
        return curve.mean(1)

    # The `paper` protocol credits recall that was never reached, with a line from the last detection to (1, 0).
    slope = precision[:, -1:] / np.maximum(1 - recall[:, -1:], 1e-12)
    is_beyond_max_recall = point_indices == recall.shape[1]
    curve = np.where(is_beyond_max_recall, slope * (1 - RECALL_THRESHOLDS), curve)
    return (curve[:, 1:] + curve[:, :-1]).mean(1) / 2
