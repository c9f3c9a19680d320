"""Ranking of suspect annotations by their disagreement with a model's detections.

The odds of each error are a power of `support / opposition`. The support is the score of the detection that suggests a
correction. The opposition is the weighted evidence for the annotation as it is, plus an offset that discounts weak
detections. The weights, the offsets and the exponent are maximum-likelihood fits to errors that were injected into 5%
of the annotations of SIXray's validation scans and OPIXray's training scans, so scores are comparable between kinds.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np

from xraydet.data import Split
from xraydet.evaluation.matching import compute_box_iou
from xraydet.inference.runner import SplitPredictions
from xraydet.structures import Detections, GroundTruth

ErrorKind = Literal["wrong_class", "missing_box", "loose_box", "spurious_box"]
ERROR_KINDS: tuple[ErrorKind, ...] = get_args(ErrorKind)

MIN_SUSPECT_SCORE = 0.02
MATCH_IOU = 0.5
"""The IoU from which a detection and an annotation are the same object."""
MIN_OVERLAP_IOU = 0.1
"""The IoU below which a detection is no evidence about an annotation."""
TIGHT_IOU = 0.7
"""The IoU from which a box is not loose."""
LOOSE_IOU = 0.4
"""The IoU up to which a detection fully supports `loose_box`."""
DUPLICATE_IOU = 0.3
"""The IoU from which two suggested boxes are the same object."""

ODDS_EXPONENT = 1.5
WRONG_CLASS_WEIGHT = 17.0
WRONG_CLASS_OFFSET = 0.02
LOOSE_BOX_WEIGHT = 5.0
LOOSE_BOX_OFFSET = 0.25
MISSING_BOX_WEIGHT = 1.9
SPURIOUS_BOX_OFFSET = 0.005
"""Not fitted. It is also the support, which limits the score to 0.5, since the model may have missed an object."""


class Suspect(NamedTuple):
    """One suspected error in the annotations of a split.

    Attributes:
        kind: The type of the error.
        score: From 0 to 1, and comparable between kinds. A higher score is more likely an error.
        image_index: The index of the image in the split.
        annotation_index: The index among that image's annotations. None for `missing_box`.
        suggestion: The one detection that suggests the correction. Empty for `spurious_box`.
    """

    kind: ErrorKind
    score: float
    image_index: int
    annotation_index: int | None
    suggestion: Detections


def rank_suspects(
    splits: Sequence[Split], split_predictions: Sequence[SplitPredictions]
) -> list[tuple[Split, Suspect]]:
    """Return the suspects of all `splits` that reach MIN_SUSPECT_SCORE, each with its split, by descending score.

    An annotation has at most one suspect, and a crowd region has none. An image with a fatal fault has none either, so
    the caller must report it. After any other fault, the absence of detections does not imply `spurious_box`.

    Args:
        splits: The annotations.
        split_predictions: For each split, its detections down to the lowest score that is evaluated.
    """
    ranking = []
    for split, predictions in zip(splits, split_predictions, strict=True):
        for image_index, detections in enumerate(predictions.detections):
            fault = predictions.faults.get(image_index)
            if fault and fault.is_fatal:
                continue
            suspects = _find_image_suspects(image_index, _clip_ground_truth(split, image_index), detections)
            ranking += [(split, suspect) for suspect in suspects if not (fault and suspect.kind == "spurious_box")]
    return sorted(ranking, key=lambda entry: -entry[1].score)


def _clip_ground_truth(split: Split, image_index: int) -> GroundTruth:
    """Return an image's annotations clipped to it, as its detections are."""
    ground_truth = split.get_ground_truth(image_index)
    height, width = split.image_sizes[image_index]
    boxes = ground_truth.boxes.clip(0, (width, height, width, height))
    return GroundTruth(boxes, ground_truth.labels, ground_truth.crowd)


def _find_image_suspects(image_index: int, ground_truth: GroundTruth, detections: Detections) -> Iterator[Suspect]:
    # These arrays are [D, A], for D detections and A annotations.
    ious = compute_box_iou(detections.boxes[:, None], ground_truth.boxes, ground_truth.crowd)
    is_same_class = detections.labels[:, None] == ground_truth.labels
    is_match = is_same_class & (ious >= MATCH_IOU)

    is_suggested = np.zeros(len(detections), bool)
    for annotation_index in np.flatnonzero(~ground_truth.crowd).tolist():
        # A detection that matches another annotation better is no evidence against this one.
        has_better_match = (is_match & (ious > ious[:, [annotation_index]])).any(1)
        has_other_class_match = (is_match & ~is_same_class[:, [annotation_index]]).any(1)
        kind, score, detection_indices = _score_annotation(
            detections.scores,
            ious[:, annotation_index],
            is_same_class[:, annotation_index],
            ~(has_better_match | has_other_class_match),
        )
        if score >= MIN_SUSPECT_SCORE:
            is_suggested[detection_indices] = True
            yield Suspect(kind, score, image_index, annotation_index, detections.select(detection_indices))

    scores = _score_missing_boxes(detections.scores, ious)
    for index in np.argsort(-scores, kind="stable")[: np.count_nonzero(scores >= MIN_SUSPECT_SCORE)]:
        if not (compute_box_iou(detections.boxes[index], detections.boxes[is_suggested]) >= DUPLICATE_IOU).any():
            is_suggested[index] = True
            yield Suspect("missing_box", float(scores[index]), image_index, None, detections.select(np.array([index])))


def _score_annotation(
    detection_scores: np.ndarray, ious: np.ndarray, is_same_class: np.ndarray, is_available: np.ndarray
) -> tuple[ErrorKind, float, np.ndarray]:
    """Return the most likely error of one annotation, its score, and the index [0 or 1] of the suggested detection.

    Args:
        detection_scores: [D].
        ious: [D], the IoU of each detection with the annotation.
        is_same_class: bool [D], whether the detection has the annotation's class.
        is_available: bool [D], false if the detection belongs to another annotation.
    """
    overlap_scores = detection_scores * _interpolate_iou_weights(ious, MIN_OVERLAP_IOU, MATCH_IOU)
    class_evidence = overlap_scores[is_same_class].max(initial=0)
    class_support = overlap_scores * (is_available & ~is_same_class)
    class_scores = _compute_scores(class_support, WRONG_CLASS_WEIGHT * class_evidence + WRONG_CLASS_OFFSET)

    tightness = _interpolate_iou_weights(ious, LOOSE_IOU, TIGHT_IOU)
    box_evidence = (detection_scores * tightness)[is_same_class].max(initial=0)
    box_support = detection_scores * (1 - tightness) * (is_available & is_same_class & (ious >= MIN_OVERLAP_IOU))
    box_scores = _compute_scores(box_support, LOOSE_BOX_WEIGHT * box_evidence + LOOSE_BOX_OFFSET)

    object_evidence = detection_scores[ious >= MIN_OVERLAP_IOU].max(initial=0)
    spurious_score = _compute_scores(np.array(SPURIOUS_BOX_OFFSET), object_evidence + SPURIOUS_BOX_OFFSET)

    candidates: list[tuple[ErrorKind, float, np.ndarray]] = [("spurious_box", float(spurious_score), np.zeros(0, int))]
    if len(detection_scores):
        candidates.append(("wrong_class", float(class_scores.max()), class_scores.argmax(keepdims=True)))
        candidates.append(("loose_box", float(box_scores.max()), box_scores.argmax(keepdims=True)))
    return max(candidates, key=lambda candidate: candidate[1])


def _score_missing_boxes(detection_scores: np.ndarray, ious: np.ndarray) -> np.ndarray:
    """Return the `missing_box` score [D] of each detection, given its IoU [D, A] with each annotation."""
    overlap = _interpolate_iou_weights(ious.max(1, initial=0), MIN_OVERLAP_IOU, MATCH_IOU)
    support = detection_scores * (1 - overlap)
    return _compute_scores(support, MISSING_BOX_WEIGHT * (1 - support))


def _compute_scores(support: np.ndarray, opposition: np.ndarray) -> np.ndarray:
    """Return the probabilities whose odds are `(support / opposition) ** ODDS_EXPONENT`."""
    return support**ODDS_EXPONENT / (support**ODDS_EXPONENT + opposition**ODDS_EXPONENT)


def _interpolate_iou_weights(ious: np.ndarray, low_iou: float, high_iou: float) -> np.ndarray:
    """Return weights that rise linearly from 0 at `low_iou` to 1 at `high_iou`."""
    return np.interp(ious, (low_iou, high_iou), (0, 1))
