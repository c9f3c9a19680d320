"""Matching detections to annotations. All metrics of a split and of its subsets derive from one `Matches`."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from xraydet.data.split import Split, compute_rounded_areas
from xraydet.errors import FileError
from xraydet.files import open_atomic
from xraydet.structures import Detections

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)

TRUE_POSITIVE = 1
FALSE_POSITIVE = 0
IGNORED = -1  # the detection lies on a crowd annotation, or is outside the evaluated area range

COCO_MAX_DETECTIONS = 100  # per image and class
PAPER_MAX_DETECTIONS = 300  # per image


class Matches(NamedTuple):
    """The D detections of a split, matched to the B annotations of its N images.

    Detections are sorted by label, and then by descending score. The field names are the array names in `matches.npz`.

    Attributes:
        scans: [D], the image index of each detection.
        labels: [D], class indices.
        scores: [D], from 0 to 1.
        boxes: [D, 4] xyxy pixels. Empty after `load`.
        outcomes: int8 [len(IOU_THRESHOLDS), D]: TRUE_POSITIVE, FALSE_POSITIVE or IGNORED.
        counts: [N, K], the number of non-crowd annotations for each image and class.
        found: [B], the score of the detection that matches each annotation at IoU 0.5, or -1 if there is none.
    """

    scans: np.ndarray
    labels: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray
    outcomes: np.ndarray
    counts: np.ndarray
    found: np.ndarray

    def get_class_slice(self, label: int | np.integer) -> slice:
        """Return the range of the detections that have `label`."""
        start, stop = np.searchsorted(self.labels, np.arange(label, label + 2))
        return slice(start, stop)

    def save(self, path: Path) -> None:
        """Write an `.npz` file. The boxes are omitted, since no metric needs them."""
        with open_atomic(path) as file:
            np.savez_compressed(file, **self._replace(boxes=self.boxes[:0])._asdict())

    @classmethod
    def load(cls, path: Path) -> Matches:
        try:
            with np.load(path, allow_pickle=False) as arrays:
                return cls(**arrays)
        except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile):
            raise FileError(path, "The file is missing or corrupt. Run `xraydet eval` again.") from None


def match_detections(split: Split, detections: Sequence[Detections], protocol: str) -> Matches:
    """Match detections to the annotations of the same image and class, at each of IOU_THRESHOLDS.

    Args:
        split: The ground truth.
        detections: The detections of each image of `split`, sorted by descending score.
        protocol: `coco`, `paper` or `voc`. It selects the matching rule and the limit on detections per image.
    """
    image_indices = np.repeat(np.arange(len(split)), [len(image_detections) for image_detections in detections])
    boxes = np.concatenate([image_detections.boxes for image_detections in detections])
    scores = np.concatenate([image_detections.scores for image_detections in detections])
    labels = np.concatenate([image_detections.labels for image_detections in detections])
    keep = _limit_detections(image_indices, image_indices * len(split.class_names) + labels, protocol)
    keep = keep[np.lexsort((-scores[keep], labels[keep]))]  # a stable sort: equal scores stay in image order
    sorted_detections = Detections(boxes[keep], scores[keep], labels[keep])
    return _match_sorted_detections(split, image_indices[keep], sorted_detections, protocol, split.annotations.crowd)


def match_in_area_range(split: Split, matches: Matches, protocol: str, area_range: tuple[float, float]) -> Matches:
    """Match the detections of `matches` again, for the objects whose area is in `area_range`, as pycocotools does.

    Annotations outside the range are ignored, and so are the detections that match one of them. An unmatched detection
    is ignored if its own area is outside the range.

    Args:
        split: The ground truth.
        matches: The result of `match_detections` for `split` and `protocol`.
        protocol: `coco`, `paper` or `voc`.
        area_range: The lowest and the highest area in square pixels, both inclusive.
    """

    def is_outside_range(areas: np.ndarray) -> np.ndarray:
        return (areas < area_range[0]) | (areas > area_range[1])

    is_ignored = split.annotations.crowd | is_outside_range(split.compute_annotation_areas())
    detections = Detections(matches.boxes, matches.scores, matches.labels)
    range_matches = _match_sorted_detections(split, matches.scans, detections, protocol, is_ignored)
    is_outside = is_outside_range(compute_rounded_areas(matches.boxes))
    range_matches.outcomes[(range_matches.outcomes == FALSE_POSITIVE) & is_outside] = IGNORED
    return range_matches


def _match_sorted_detections(
    split: Split, image_indices: np.ndarray, detections: Detections, protocol: str, is_ignored: np.ndarray
) -> Matches:
    """Match the detections of all images, which are in the order of a `Matches`.

    `is_ignored` [B] marks the annotations that do not count, including all crowd annotations. A detection can match one
    of them only if it matches no other annotation.
    """
    num_classes = len(split.class_names)
    annotations = split.annotations
    group_ids = image_indices * num_classes + detections.labels  # one group for each image and class
    annotation_group_ids = split.get_annotation_image_indices() * num_classes + annotations.labels
    detection_indices, annotation_indices = find_equal_pairs(group_ids, annotation_group_ids)
    is_crowd = annotations.crowd[annotation_indices]
    ious = compute_box_iou(detections.boxes[detection_indices], annotations.boxes[annotation_indices], use_ioa=is_crowd)

    # Sort each detection's candidates by descending IoU. On ties pycocotools prefers the last annotation, and the other
    # protocols the first.
    pairs = np.flatnonzero(ious >= IOU_THRESHOLDS[0])
    tie_breaker = -annotation_indices[pairs] if protocol == "coco" else annotation_indices[pairs]
    pairs = pairs[np.lexsort((tie_breaker, -ious[pairs], detection_indices[pairs]))]
    detection_indices = detection_indices[pairs]
    is_ignored_pair = is_ignored[annotation_indices[pairs]]
    # A crowd annotation can match any number of detections, so it has another index in each pair.
    annotation_indices = np.where(is_crowd[pairs], -1 - pairs, annotation_indices[pairs])
    ious = ious[pairs]

    match_pairs = _match_best_unmatched_annotation if protocol == "coco" else _match_best_annotation_only
    outcomes = np.full((len(IOU_THRESHOLDS), len(detections)), FALSE_POSITIVE, np.int8)
    annotation_scores = np.full(len(annotation_group_ids), -1.0)
    for threshold_index, threshold in enumerate(IOU_THRESHOLDS):
        is_overlapping = ious > threshold if protocol == "voc" else ious >= threshold
        is_candidate = is_overlapping & ~is_ignored_pair
        matched_detections, matched_annotations = match_pairs(
            detection_indices[is_candidate], annotation_indices[is_candidate]
        )
        outcomes[threshold_index, matched_detections] = TRUE_POSITIVE
        if threshold_index == 0:
            annotation_scores[matched_annotations] = detections.scores[matched_detections]
        is_candidate = (
            is_overlapping & is_ignored_pair & (outcomes[threshold_index, detection_indices] != TRUE_POSITIVE)
        )
        ignored_detections, _ = match_pairs(detection_indices[is_candidate], annotation_indices[is_candidate])
        outcomes[threshold_index, ignored_detections] = IGNORED

    counts = np.bincount(annotation_group_ids[~is_ignored], minlength=len(split) * num_classes)
    return Matches(
        scans=image_indices,
        labels=detections.labels,
        scores=detections.scores,
        boxes=detections.boxes,
        outcomes=outcomes,
        counts=counts.reshape(-1, num_classes),
        found=annotation_scores,
    )


def compute_box_iou(boxes1: np.ndarray, boxes2: np.ndarray, use_ioa: np.ndarray | bool = False) -> np.ndarray:
    """Compute the IoU of boxes elementwise, with broadcasting.

    Args:
        boxes1: [..., 4] xyxy.
        boxes2: [..., 4] xyxy.
        use_ioa: Where true, divide the intersection by the area of `boxes1` instead of the union (IoA), as COCO does
            for crowd annotations. A mask broadcasts against the result.

    Returns:
        float64 [...].
    """
    boxes1 = boxes1.astype(np.float64)
    boxes2 = boxes2.astype(np.float64)
    top_left = np.maximum(boxes1[..., :2], boxes2[..., :2])
    bottom_right = np.minimum(boxes1[..., 2:], boxes2[..., 2:])
    intersection = compute_box_area(np.concatenate([top_left, bottom_right], -1))
    area1 = compute_box_area(boxes1)
    union = area1 + compute_box_area(boxes2) - intersection
    return intersection / np.maximum(np.where(use_ioa, area1, union), 1e-12)


def compute_box_area(boxes: np.ndarray) -> np.ndarray:
    """Return the areas [...] of xyxy boxes [..., 4]. An inverted box has area 0."""
    return (boxes[..., 2] - boxes[..., 0]).clip(min=0) * (boxes[..., 3] - boxes[..., 1]).clip(min=0)


def _limit_detections(image_indices: np.ndarray, group_ids: np.ndarray, protocol: str) -> np.ndarray:
    """Return the indices of the detections that are within the limit of `protocol`."""
    if protocol == "voc":
        return np.arange(len(image_indices))
    if protocol == "coco":
        return np.flatnonzero(_compute_rank_in_group(group_ids) < COCO_MAX_DETECTIONS)
    return np.flatnonzero(_compute_rank_in_group(image_indices) < PAPER_MAX_DETECTIONS)


def _compute_rank_in_group(group_ids: np.ndarray) -> np.ndarray:
    """Return, for each element, the number of earlier elements with the same group id."""
    order = np.argsort(group_ids, kind="stable")
    sorted_ids = group_ids[order]
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(sorted_ids, sorted_ids)
    return ranks


def find_equal_pairs(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index arrays (i, j) of all pairs with `left[i] == right[j]`."""
    order = np.argsort(right, kind="stable")
    starts = np.searchsorted(right[order], left, "left")
    stops = np.searchsorted(right[order], left, "right")
    pair_counts = stops - starts
    left_indices = np.repeat(np.arange(len(left)), pair_counts)
    # The concatenation of range(start, stop) over all elements of `left`.
    sorted_indices = np.arange(len(left_indices)) - np.repeat(pair_counts.cumsum() - stops, pair_counts)
    return left_indices, order[sorted_indices]


def _match_best_unmatched_annotation(
    detection_indices: np.ndarray, annotation_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Apply COCO matching: in order of score, each detection takes the highest-IoU annotation that is still unmatched.

    The arguments are the candidate pairs, sorted by detection and then by descending IoU. The result is the matched
    pairs.
    """
    detection_by_annotation: dict[int, int] = {}
    last_matched_detection = -1
    for detection, annotation in zip(detection_indices.tolist(), annotation_indices.tolist(), strict=True):
        if detection != last_matched_detection and annotation not in detection_by_annotation:
            detection_by_annotation[annotation] = detection
            last_matched_detection = detection
    return np.fromiter(detection_by_annotation.values(), int), np.fromiter(detection_by_annotation, int)


def _match_best_annotation_only(
    detection_indices: np.ndarray, annotation_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Apply VOC matching: each detection is compared with its highest-IoU annotation only.

    Of the detections that select the same annotation, the one with the highest score is the true positive. The
    arguments and the result are those of `_match_best_unmatched_annotation`.
    """
    detections, best_pairs = np.unique(detection_indices, return_index=True)
    annotations, first_detections = np.unique(annotation_indices[best_pairs], return_index=True)
    return detections[first_detections], annotations
