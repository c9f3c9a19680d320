"""`errors.json`: the annotations and alarms of each image, marked as correct or wrong."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from xraydet.data.images import read_image_info
from xraydet.data.split import Split
from xraydet.errors import FileError
from xraydet.evaluation.error_types import ERROR_TYPES, NO_ERROR, DetectionErrors
from xraydet.evaluation.matching import Matches


def build_error_listing(
    split: Split, matches: Matches, errors: DetectionErrors, thresholds: Sequence[float]
) -> dict[str, Any]:
    """Return the content of `errors.json`. It lists each image that has an annotation, or a detection that alarms.

    Args:
        split: The ground truth.
        matches: The matches of `split`, with their boxes.
        errors: The result of `classify_errors` for `matches`.
        thresholds: The lowest score that raises an alarm, for each class.
    """
    class_thresholds = np.asarray(thresholds)
    annotations = split.annotations
    annotation_image_indices = split.get_annotation_image_indices()
    alarm_indices = np.flatnonzero(matches.scores >= class_thresholds[matches.labels])
    alarm_indices = alarm_indices[np.argsort(-matches.scores[alarm_indices], kind="stable")]
    image_indices = np.union1d(annotation_image_indices, matches.scans[alarm_indices])
    entries = {image_index: _build_image_entry(split, image_index) for image_index in image_indices.tolist()}

    is_missed = (matches.found < class_thresholds[annotations.labels]) & ~annotations.crowd
    for index, image_index in enumerate(annotation_image_indices.tolist()):
        annotation = {
            "label": split.class_names[annotations.labels[index]],
            "box": annotations.boxes[index].tolist(),
            "missed": bool(is_missed[index]),
        }
        entries[image_index]["annotations"].append(annotation | ({"crowd": True} if annotations.crowd[index] else {}))
    for index in alarm_indices.tolist():
        detection = {
            "label": split.class_names[matches.labels[index]],
            "score": float(matches.scores[index]),
            "box": matches.boxes[index].tolist(),
            "error": None if errors.types[index] == NO_ERROR else ERROR_TYPES[errors.types[index]],
        }
        entries[matches.scans[index]]["detections"].append(detection)
    return {"threshold": dict(zip(split.class_names, thresholds, strict=True)), "images": list(entries.values())}


def _build_image_entry(split: Split, image_index: int) -> dict[str, Any]:
    """Return an entry without annotations and detections. Its size is 0 if the file has become unreadable."""
    path = os.path.abspath(split.get_image_path(image_index))
    height, width = split.image_sizes[image_index].tolist()
    if not width:  # The split has not opened this benign image.
        with suppress(FileError):
            height, width = read_image_info(path).size
    return {
        "file": split.files[image_index],
        "path": path,
        "width": width,
        "height": height,
        "annotations": [],
        "detections": [],
    }
