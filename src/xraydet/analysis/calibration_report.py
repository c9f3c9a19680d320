"""The report of `calibrate`: the detection rate before and after, and the bags that determined the thresholds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

from xraydet.data.images import read_image, write_image
from xraydet.data.views import Bag
from xraydet.drawing import draw_detections, make_image_grid
from xraydet.fonts import format_class_names
from xraydet.inference.predictor import Predictor
from xraydet.ops.postprocess import MIN_SCORE

MAX_BAGS_DRAWN = 12
MAX_BAGS_LOGGED = 10


class ThresholdBag(NamedTuple):
    """A calibration bag that raised the threshold of the class `label`. `score` is its maximum for that class."""

    bag: Bag
    label: int
    score: float


def find_bags_nearest_thresholds(
    bags: Sequence[Bag], scores: np.ndarray, thresholds: Sequence[float]
) -> list[ThresholdBag]:
    """Return the bags whose score is directly below a threshold or reaches it, by descending score.

    Args:
        bags: The calibration bags.
        scores: [len(bags), K], the maximum score of each bag for each class.
        thresholds: The calibrated threshold of each class.
    """
    highest_cleared_scores = np.nextafter(np.array(thresholds, np.float32), np.float32(0))
    index_pairs = np.argwhere(scores >= np.maximum(highest_cleared_scores, MIN_SCORE)).tolist()
    threshold_bags = [ThresholdBag(bags[index], label, float(scores[index, label])) for index, label in index_pairs]
    return sorted(threshold_bags, key=lambda threshold_bag: -threshold_bag.score)


def draw_bags_nearest_thresholds(path: Path, threshold_bags: Sequence[ThresholdBag], predictor: Predictor) -> None:
    """Write a grid of the first `threshold_bags`: for each, its highest-scoring view with the detection in it."""
    images = []
    captions = []
    class_names = format_class_names(predictor.classes)
    for bag, label, score in threshold_bags[:MAX_BAGS_DRAWN]:
        views = [read_image(file, predictor.preprocess.white_level) for file in bag.files]
        view_detections = [prediction.detections for prediction in predictor.predict_stream(views, MIN_SCORE)]
        view_scores = [detections.get_max_score_per_class(len(class_names))[label] for detections in view_detections]
        view_index = int(np.argmax(view_scores))
        detections = view_detections[view_index]
        top_detection = detections.select(detections.labels == label).select(slice(1))
        images.append(draw_detections(views[view_index], top_detection, predictor.classes))
        captions.append(f"{Path(bag.files[view_index]).name}  {class_names[label]} {score:.2f}")
    if images:
        write_image(path, make_image_grid(images, captions))


def format_calibration_report(report: dict[str, Any]) -> str:
    """Format the content of `calibration.json` as a table and a list of bags."""
    keys = ("threshold_before", "threshold", "alarms", "detection_rate_before", "detection_rate")
    rows = [[name, *map(values.get, keys)] for name, values in report["per_class"].items()]
    rows.append(["all", *map(report.get, keys)])
    headers = ["", "Threshold before", "after", "Alarms", "Detection rate before", "after"]
    float_formats = ("", ".4f", ".4f", "", ".1%", ".1%")
    lines = [tabulate(rows, headers, floatfmt=float_formats, disable_numparse=[0])]
    if report["detection_rate"] is None:
        lines.append("The detection rates are unknown, since the model stores no validation scores.")
    bags = report["threshold_bags"]
    if bags:
        lines.append("These bags set the thresholds. Check in threshold_bags.png that they are benign:")
    lines += [f"  {' + '.join(bag['files'])}: {bag['label']} {bag['score']:.3f}" for bag in bags[:MAX_BAGS_LOGGED]]
    if len(bags) > MAX_BAGS_LOGGED:
        lines.append(f"  ... and {len(bags) - MAX_BAGS_LOGGED:,} more, in calibration.json")
    return "\n".join(lines)
