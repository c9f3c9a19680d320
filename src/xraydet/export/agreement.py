"""Comparing the outputs of an exported model with PyTorch's.

Rounding flips some elements of GCE's mask and changes which queries a DETR selects last, so the outputs cannot be
compared elementwise. Instead, each backend's top-scoring boxes are matched against all boxes of the other.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import logit

from xraydet.evaluation.matching import compute_box_iou
from xraydet.inference.backend import Crops, InferenceBackend

TOP_BOX_COUNT = 10
"""The number of boxes of each image and backend that are matched."""
MIN_MATCH_RATE = 0.8


class Tolerance(NamedTuple):
    """Two boxes match if their scores differ by at most `max_logit_difference` and their IoU is at least `min_iou`."""

    max_logit_difference: float
    min_iou: float


TOLERANCES = {"fp32": Tolerance(0.05, 0.97), "fp16": Tolerance(0.3, 0.9), "int8": Tolerance(1.0, 0.7)}


def compute_match_rate(
    reference: InferenceBackend,
    exported: InferenceBackend,
    batches: Iterable[tuple[np.ndarray, Crops | None]],
    tolerance: Tolerance,
) -> float:
    """Return the fraction of both backends' top-scoring boxes that have a match in the other.

    Args:
        reference: The PyTorch model.
        exported: The exported model. If one of its outputs is not finite, the result is 0.
        batches: Results of `collate_images`.
        tolerance: When two boxes match.
    """
    match_masks = []
    for images, crops in batches:
        reference_boxes, reference_scores = reference(images, crops, 0)
        dense_boxes, dense_scores = exported(images, crops, 0)
        # A positive min_score, as in deployment, exercises the graph's sparse box branch.
        min_score = float(np.sort(dense_scores.max(2))[:, -TOP_BOX_COUNT:].min())
        for boxes, scores in ((dense_boxes, dense_scores), exported(images, crops, min_score)):
            if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
                return 0.0
            for index in range(len(images)):
                expected = (reference_boxes[index], reference_scores[index])
                actual = (boxes[index], scores[index])
                match_masks.append(_match_top_boxes(expected, actual, tolerance))
                match_masks.append(_match_top_boxes(actual, expected, tolerance))
    return float(np.concatenate(match_masks).mean())


def _match_top_boxes(
    output: tuple[np.ndarray, np.ndarray], other_output: tuple[np.ndarray, np.ndarray], tolerance: Tolerance
) -> np.ndarray:
    """Return whether each top-scoring box of `output` has a match. An output is boxes [N, 4] and scores [N, K]."""
    boxes, scores = output
    other_boxes, other_scores = other_output
    rows = np.argsort(-scores.max(1))[:TOP_BOX_COUNT]
    labels = scores[rows].argmax(1)
    logit_differences = _compute_logits(scores[rows, labels][:, None]) - _compute_logits(other_scores[:, labels].T)
    has_similar_score = np.abs(logit_differences) <= tolerance.max_logit_difference
    has_similar_box = compute_box_iou(boxes[rows, None], other_boxes) >= tolerance.min_iou
    return (has_similar_score & has_similar_box).any(1)


def _compute_logits(scores: np.ndarray) -> np.ndarray:
    return logit(scores.clip(1e-6, 1 - 1e-6))
