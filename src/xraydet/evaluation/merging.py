"""Combining detections from several sources: tiles, passes of test-time augmentation, or merged classes."""

from collections.abc import Sequence

import numpy as np

from xraydet.evaluation.matching import compute_box_iou
from xraydet.structures import Detections

MERGE_IOU = 0.5
"""The IoU above which the boxes of two sources are duplicates."""


def concatenate_detections(parts: Sequence[Detections]) -> Detections:
    """Return the detections of all `parts`, of which there must be at least one. They are not sorted."""
    return Detections(
        np.concatenate([part.boxes for part in parts]),
        np.concatenate([part.scores for part in parts]),
        np.concatenate([part.labels for part in parts]),
    )


def find_duplicates(detections: Detections, sources: np.ndarray, iou_threshold: float = MERGE_IOU) -> np.ndarray:
    """Return a mask [N] of the boxes that overlap a kept box with a higher score, the same label and another source.

    Args:
        detections: Sorted by descending score.
        sources: [N], the source of each detection. Boxes of one source never suppress each other.
        iou_threshold: The IoU above which two boxes overlap.
    """
    is_compared = (detections.labels[:, None] == detections.labels) & (sources[:, None] != sources)
    pairs = np.argwhere(np.triu(is_compared, 1))
    ious = compute_box_iou(detections.boxes[pairs[:, 0]], detections.boxes[pairs[:, 1]])
    is_duplicate = np.zeros(len(detections), bool)
    for index, later_index in pairs[ious > iou_threshold].tolist():
        if not is_duplicate[index]:
            is_duplicate[later_index] = True
    return is_duplicate
