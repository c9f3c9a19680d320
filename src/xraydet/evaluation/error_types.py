"""The types of a detector's errors, and the AP50 that each type costs, as in TIDE (Bolya et al., ECCV 2020)."""

from typing import NamedTuple

import numpy as np

from xraydet.data.split import Split
from xraydet.evaluation.average_precision import compute_average_precision
from xraydet.evaluation.matching import (
    FALSE_POSITIVE,
    IGNORED,
    IOU_THRESHOLDS,
    TRUE_POSITIVE,
    Matches,
    compute_box_iou,
    find_equal_pairs,
)

ERROR_TYPES = ("class", "localization", "both", "duplicate", "background", "miss")
CLASS, LOCALIZATION, BOTH, DUPLICATE, BACKGROUND, MISS = range(len(ERROR_TYPES))
NO_ERROR = -1

FOREGROUND_IOU = IOU_THRESHOLDS[0]
BACKGROUND_IOU = 0.1


class DetectionErrors(NamedTuple):
    """The errors of the D detections of a `Matches`, at IoU 0.5.

    Attributes:
        types: int8 [D], an index into ERROR_TYPES for a false positive, and otherwise NO_ERROR.
        correctable_indices: [C], the detections that become true positives if their class or box is corrected.
        target_indices: [C], the unmatched annotation that each of those would match. No annotation occurs twice.
    """

    types: np.ndarray
    correctable_indices: np.ndarray
    target_indices: np.ndarray


def classify_errors(split: Split, matches: Matches) -> DetectionErrors:
    """Give each false positive of `matches`, which must have its boxes, the first of these types that applies.

    - `localization`: its highest IoU with an annotation of its class is from BACKGROUND_IOU to FOREGROUND_IOU.
    - `class`: it has an IoU of at least FOREGROUND_IOU with an annotation of another class.
    - `duplicate`: it overlaps an annotation of its class by more than FOREGROUND_IOU, but another detection matches it.
    - `background`: no IoU exceeds BACKGROUND_IOU.
    - `both`: it has neither the class nor the position of an annotation that it overlaps.
    """
    is_false_positive = matches.outcomes[0] == FALSE_POSITIVE
    types = np.full(len(is_false_positive), NO_ERROR, np.int8)
    types[is_false_positive] = BACKGROUND
    # The false positives of benign images, which may be millions, need no comparison.
    indices = np.flatnonzero(is_false_positive & matches.counts.any(1)[matches.scans])
    same_class_ious, same_class_targets = _find_best_annotations(split, matches, indices, same_class=True)
    other_class_ious, other_class_targets = _find_best_annotations(split, matches, indices, same_class=False)
    conditions = {
        LOCALIZATION: (same_class_ious >= BACKGROUND_IOU) & (same_class_ious <= FOREGROUND_IOU),
        CLASS: other_class_ious >= FOREGROUND_IOU,
        DUPLICATE: same_class_ious > FOREGROUND_IOU,
        BOTH: other_class_ious > BACKGROUND_IOU,
    }
    types[indices] = np.select(list(conditions.values()), list(conditions), BACKGROUND)

    # Of the class and localization errors on one unmatched annotation, only the highest-scoring can be corrected.
    targets = np.where(conditions[LOCALIZATION], same_class_targets, other_class_targets)
    rows = np.flatnonzero((conditions[LOCALIZATION] | conditions[CLASS]) & (matches.found[targets] < 0))
    rows = rows[np.argsort(-matches.scores[indices[rows]], kind="stable")]
    target_indices, first_rows = np.unique(targets[rows], return_index=True)
    return DetectionErrors(types, indices[rows[first_rows]], target_indices)


def compute_lost_ap(split: Split, matches: Matches, errors: DetectionErrors, protocol: str) -> dict[str, float | None]:
    """Return, for each of ERROR_TYPES, the gain in mAP50 if only the errors of that type were fixed.

    The gains are independent, and do not add up to 1 - mAP50. They are None if `split` has no annotation.
    """
    is_present = matches.counts.any(0)
    if not is_present.any():
        return dict.fromkeys(ERROR_TYPES)
    image_weights = np.ones((1, len(split)))

    def compute_map50(matches: Matches) -> float:
        average_precision = compute_average_precision(matches, image_weights, protocol)[0, is_present, 0]
        # If all annotations of a class are misses, none remains after the fix, and the class lost its whole AP to them.
        return float(np.nan_to_num(average_precision, nan=1).mean())

    matches = matches._replace(outcomes=matches.outcomes[:1])
    map50 = compute_map50(matches)
    return {
        name: max(compute_map50(_fix_errors(split, matches, errors, error_type)) - map50, 0.0)
        for error_type, name in enumerate(ERROR_TYPES)
    }


def _find_best_annotations(
    split: Split, matches: Matches, detection_indices: np.ndarray, *, same_class: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return each detection's highest IoU with a non-crowd annotation of its image, and that annotation's index.

    Only annotations of the detection's class count if `same_class`, and otherwise only the others. Both results are 0
    if there is none.
    """
    annotations = split.annotations
    rows, annotation_indices = find_equal_pairs(matches.scans[detection_indices], split.get_annotation_image_indices())
    has_same_class = matches.labels[detection_indices[rows]] == annotations.labels[annotation_indices]
    is_compared = (has_same_class == same_class) & ~annotations.crowd[annotation_indices]
    rows = rows[is_compared]
    annotation_indices = annotation_indices[is_compared]
    ious = compute_box_iou(matches.boxes[detection_indices[rows]], annotations.boxes[annotation_indices])

    order = np.lexsort((-ious, rows))
    best_pairs = order[np.unique(rows[order], return_index=True)[1]]
    best_ious = np.zeros(len(detection_indices))
    best_ious[rows[best_pairs]] = ious[best_pairs]
    best_indices = np.zeros(len(detection_indices), int)
    best_indices[rows[best_pairs]] = annotation_indices[best_pairs]
    return best_ious, best_indices


def _fix_errors(split: Split, matches: Matches, errors: DetectionErrors, error_type: int) -> Matches:
    """Return `matches` without the errors of `error_type`, with valid values in the fields that AP depends on.

    A false positive is corrected if it is correctable, and is otherwise removed. A miss is an unmatched annotation that
    no detection can be corrected to, and is removed.
    """
    annotations = split.annotations
    if error_type == MISS:
        is_miss = (matches.found < 0) & ~annotations.crowd
        is_miss[errors.target_indices] = False
        counts = matches.counts.copy()
        np.subtract.at(counts, (split.get_annotation_image_indices()[is_miss], annotations.labels[is_miss]), 1)
        return matches._replace(counts=counts)

    is_corrected = errors.types[errors.correctable_indices] == error_type
    corrected_indices = errors.correctable_indices[is_corrected]
    outcomes = matches.outcomes.copy()
    outcomes[:, errors.types == error_type] = IGNORED
    outcomes[:, corrected_indices] = TRUE_POSITIVE
    if error_type != CLASS:
        return matches._replace(outcomes=outcomes)
    labels = matches.labels.copy()
    labels[corrected_indices] = annotations.labels[errors.target_indices[is_corrected]]
    order = np.lexsort((-matches.scores, labels))
    return matches._replace(scans=matches.scans[order], labels=labels[order], outcomes=outcomes[:, order])
