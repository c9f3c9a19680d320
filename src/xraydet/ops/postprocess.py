"""Score thresholding and non-maximum suppression (NMS) of one image's candidate boxes."""

from typing import TypeGuard

import cv2
import numpy as np

MIN_SCORE = 0.001
"""The lowest score that is evaluated, and therefore the lowest alarm threshold."""
MAX_DETECTIONS = 300
MAX_NMS_CANDIDATES = 30_000


def needs_nms(nms_iou: float | None) -> TypeGuard[float]:
    """Return whether NMS with the IoU threshold `nms_iou` can suppress a box."""
    return nms_iou is not None and nms_iou < 1


def select_detections(
    boxes: np.ndarray, scores: np.ndarray, *, min_score: float, nms_iou: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Select the candidates to report. A higher `min_score` gives a prefix of the result for a lower one.

    Args:
        boxes: [N, 4] xyxy.
        scores: [N, K] for each class.
        min_score: The lowest score that is kept.
        nms_iou: The IoU threshold of class-wise NMS, under which a box can be reported for several classes. With
            1 it suppresses nothing. With None there is no NMS, and each box is reported for its best class.

    Returns:
        The indices into `boxes` and the labels of at most MAX_DETECTIONS detections, by descending score.
    """
    if nms_iou is None:
        box_indices = np.flatnonzero(scores.max(-1) >= min_score)
        labels = scores[box_indices].argmax(-1)
    else:
        box_indices, labels = np.divmod(np.flatnonzero(scores >= min_score), scores.shape[1])
    order = np.argsort(-scores[box_indices, labels], kind="stable")[:MAX_NMS_CANDIDATES]
    box_indices = box_indices[order]
    labels = labels[order]
    keep = _find_top_nms_survivors(boxes[box_indices], labels, nms_iou) if needs_nms(nms_iou) else slice(MAX_DETECTIONS)
    return box_indices[keep], labels[keep]


def _find_top_nms_survivors(sorted_boxes: np.ndarray, labels: np.ndarray, iou_threshold: float) -> np.ndarray:
    """Return the indices of the first MAX_DETECTIONS boxes that NMS keeps.

    NMS is quadratic, and only a higher score can suppress a box. So it runs on a growing prefix of the boxes.
    """
    prefix_length = 4 * MAX_DETECTIONS
    while True:
        keep = _run_classwise_nms(sorted_boxes[:prefix_length], labels[:prefix_length], iou_threshold)
        if len(keep) >= MAX_DETECTIONS or prefix_length >= len(sorted_boxes):
            return keep[:MAX_DETECTIONS]
        prefix_length *= 4


def _run_classwise_nms(sorted_boxes: np.ndarray, labels: np.ndarray, iou_threshold: float) -> np.ndarray:
    if len(sorted_boxes) < 2:
        return np.arange(len(sorted_boxes))
    # OpenCV separates the classes by adding offsets to the coordinates, which would round float32.
    xywh_boxes = sorted_boxes.astype(np.float64) - sorted_boxes.min()
    xywh_boxes[:, 2:] -= xywh_boxes[:, :2]
    ranks = range(len(sorted_boxes), 0, -1)
    return np.asarray(cv2.dnn.NMSBoxesBatched(xywh_boxes.tolist(), ranks, labels.tolist(), 0, iou_threshold), int)
