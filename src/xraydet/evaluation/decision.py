"""The status of a bag, decided from the detections and faults of all its views."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from xraydet.data.split import Split
from xraydet.data.views import build_bag, group_indices_by_bag
from xraydet.faults import Cause, Fault
from xraydet.structures import Detections

Status = Literal["alarm", "clear", "error"]


class Decision(NamedTuple):
    """The verdict on one bag.

    Attributes:
        status: `alarm`, `clear` or `error`.
        detections: The detections of each view.
        error: The messages of all faults. None unless `status` is `error`.
        cause: The cause of the first fatal fault, or else of the first fault. None unless `status` is `error`.
    """

    status: Status
    detections: list[Detections]
    error: str | None = None
    cause: Cause | None = None


class BagDecision(NamedTuple):
    """The verdict on one bag of a split.

    Attributes:
        name: The name of the bag, or None if the bag is a single image.
        image_indices: The index of each view in the split.
        decision: The verdict.
    """

    name: str | None
    image_indices: np.ndarray
    decision: Decision


def decide_status(
    detections: Sequence[Detections], faults: Iterable[Fault | None], thresholds: Sequence[float]
) -> Decision:
    """Decide the status of one bag.

    The first rule that applies wins: a fatal fault gives `error`, a detection that reaches its threshold gives `alarm`,
    any other fault gives `error`, and otherwise the bag is `clear`.

    Args:
        detections: The detections of each view.
        faults: The faults of the views and of the bag itself. None entries are skipped.
        thresholds: The lowest score that raises an alarm, for each class.
    """
    sorted_faults = sorted(filter(None, faults), key=lambda fault: not fault.is_fatal)
    has_alarm = any(len(view.filter_by_score(thresholds)) for view in detections)
    if sorted_faults and (sorted_faults[0].is_fatal or not has_alarm):
        message = " ".join(fault.message for fault in sorted_faults)
        return Decision("error", list(detections), message, sorted_faults[0].cause)
    return Decision("alarm" if has_alarm else "clear", list(detections))


def decide_bag_statuses(
    split: Split, detections: Sequence[Detections], faults: Mapping[int, Fault], thresholds: Sequence[float]
) -> list[BagDecision]:
    """Apply `decide_status` to each bag of `split`. `detections` and `faults` are indexed by image."""
    bag_decisions = []
    for image_indices in group_indices_by_bag(split):
        bag = build_bag(split, image_indices)
        view_detections = [detections[index] for index in image_indices]
        view_faults = [faults.get(index) for index in image_indices]
        decision = decide_status(view_detections, [*view_faults, bag.fault], thresholds)
        bag_decisions.append(BagDecision(bag.name, image_indices, decision))
    return bag_decisions


def count_refused_images(bag_decisions: Iterable[BagDecision], faults: Mapping[int, Fault]) -> Counter[Cause]:
    """Count, by cause, the images that failed a content check and whose bag has the status `error`."""
    error_indices = {index for bag in bag_decisions if bag.decision.status == "error" for index in bag.image_indices}
    return Counter(fault.cause for index, fault in faults.items() if index in error_indices and not fault.is_fatal)
