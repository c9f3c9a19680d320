"""Checks that hold for every reader: an image must exist and be complete, and its annotations must fit it."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from xraydet.config.data import DataConfig
from xraydet.data.classes import DROPPED_LABEL, DatasetClasses
from xraydet.data.images import ImageInfo, read_image_info
from xraydet.data.records import Item, Problem, Record
from xraydet.errors import FileError, format_suggestions

EDGE_TOLERANCE = 1.0
"""Pixels by which a box may extend beyond the image without a warning, to allow for rounding."""
MAX_NORMALIZED_VALUE = 1.01
"""A box in pixels looks normalized if its x1, y1, width and height are all at most this."""


class ValidationResult(NamedTuple):
    """The result of `validate_record`.

    Attributes:
        image_size: (height, width) in pixels after the EXIF rotation, or (0, 0) if the image cannot be read.
        annotations: (x1, y1, x2, y2, label, crowd, area) for each valid annotation, in pixels of the upright image.
            The area is NaN unless the label file states it.
        problems: The record's own problems, followed by those from validation.
        repeated_count: The number of annotations that were dropped as repeats of an earlier one.
        crowd_count: The number of `annotations` that the label file marks as crowd regions.
    """

    image_size: tuple[int, int]
    annotations: list[tuple[float, ...]]
    problems: list[Problem]
    repeated_count: int = 0
    crowd_count: int = 0


def validate_record(record: Record, classes: DatasetClasses, config: DataConfig) -> ValidationResult:
    """Read the header of the record's image, convert its boxes to upright pixels, and validate them.

    Args:
        record: The image and its annotations.
        classes: The labels of the class names. Annotations of a dropped class are omitted.
        config: Provides `crowd` and `exif_frame`.
    """
    problems = list(record.problems)
    try:
        header = read_image_info(record.image)
    except FileError as error:
        reference = f" It is referenced by {record.label_file}." if record.label_file else ""
        problems.append(Problem(error.file, error.message + reference))
        return ValidationResult((0, 0), [], problems)
    items = [item for item in record.items or () if classes.get_label(item.label) != DROPPED_LABEL]
    if not items:
        return ValidationResult(header.size, [], problems)

    label_file = record.label_file or record.image
    is_stored, frame_problem = _infer_box_frame(record, header, config.exif_frame)
    problems += filter(None, [frame_problem])
    if frame_problem and frame_problem.blocking:
        return ValidationResult(header.size, [], problems)
    height, width = header.size[::-1] if is_stored and header.orientation.transpose else header.size
    image_description = f"{record.image} ({width} x {height})"
    if not record.relative and _get_declared_size(record) not in (None, (height, width)):
        declared_height, declared_width = record.labelled_size or (0, 0)
        message = (
            f"The declared size {declared_width:g} x {declared_height:g} differs from that of {image_description}. "
            "The boxes are not rescaled."
        )
        problems.append(Problem(label_file, message, blocking=False))
    boxes = np.array([item.box for item in items], np.float64)
    if record.relative:
        boxes *= (width, height, width, height)
    upright_boxes = header.orientation.apply_to_boxes(boxes, header.size) if is_stored else boxes

    crowd_flags: dict[tuple[float, ...], bool] = {}  # by annotation
    annotations = []
    repeated_count = 0
    for item, box, upright_box in zip(items, boxes.tolist(), upright_boxes.tolist(), strict=True):
        x1, y1, x2, y2 = box
        label = classes.get_label(item.label)
        if label is None:
            message = f"Unknown class '{item.label}'. {format_suggestions(item.label, classes.source_names)}"
            problems.append(Problem(label_file, message, item.line))
            continue
        annotation = (*upright_box, label, item.crowd and config.crowd != "object")
        is_blocking = True
        if not math.isfinite(x1 + y1 + x2 + y2) or x2 < x1 or y2 < y1:
            defect = "must have finite coordinates with x1 < x2 and y1 < y2."
        elif x2 == x1 or y2 == y1:
            defect = "is empty, and is skipped."
            is_blocking = False
        elif x1 >= width or y1 >= height or x2 <= 0 or y2 <= 0:
            defect = f"is outside {image_description}."
        elif not record.relative and max(x1, y1, x2 - x1, y2 - y1) <= MAX_NORMALIZED_VALUE:
            defect = f"looks normalized, but this format has pixels. Multiply it by the size of {image_description}."
        elif annotation in crowd_flags:
            defect = f"of {record.image} repeats an earlier annotation, and is dropped."
            is_blocking = False
            repeated_count += 1
        else:
            crowd_flags[annotation] = item.crowd
            annotations.append((*annotation, item.area or math.nan))
            if max(-x1, -y1, x2 - width, y2 - height) <= EDGE_TOLERANCE:
                continue
            defect = f"extends beyond the edge of {image_description}."
            is_blocking = False
        problems.append(Problem(label_file, f"{_describe_box(item, box)} {defect}", item.line, is_blocking))
    return ValidationResult(header.size, annotations, problems, repeated_count, sum(crowd_flags.values()))


def find_crowd_problems(annotations: Iterable[Item], classes: DatasetClasses, root: str) -> list[Problem]:
    """Return a blocking problem for each class of which more than half of the `annotations` are crowd regions."""
    counts = Counter((classes.get_label(annotation.label), annotation.crowd) for annotation in annotations)
    problems = []
    for label, name in enumerate(classes.names):
        crowd_count = counts[label, True]
        if crowd_count > counts[label, False]:
            message = (
                f"{crowd_count:,} of {crowd_count + counts[label, False]:,} annotations of the class '{name}' are "
                "crowd regions (iscrowd=1). If they are single objects, as CVAT's masks are, set data.crowd=object. "
                "To ignore them in training and evaluation, set data.crowd=ignore."
            )
            problems.append(Problem(root, message))
    return problems


def _get_declared_size(record: Record) -> tuple[float, ...] | None:
    return tuple(record.labelled_size) if record.labelled_size and all(record.labelled_size) else None


def _infer_box_frame(record: Record, header: ImageInfo, exif_frame: str | None) -> tuple[bool, Problem | None]:
    """Return whether the record's boxes refer to the pixels before the EXIF rotation, and a problem if that is unknown.

    A declared size decides if the rotation changes it. Otherwise `exif_frame`, the value of `data.exif_frame`, does.
    """
    if not any(header.orientation):
        return False, None
    height, width = header.size
    declared_size = _get_declared_size(record)
    if header.orientation.transpose and height != width and declared_size in ((height, width), (width, height)):
        return declared_size != header.size, None
    if exif_frame:
        return exif_frame == "stored", None
    if record.relative:  # YOLO's labels refer to the upright image, which is what its trainers load.
        message = (
            "The image has an EXIF orientation. Its normalized boxes are applied to the upright image. "
            "If they were drawn on the stored pixels, set data.exif_frame=stored."
        )
        return False, Problem(record.image, message, blocking=False)
    message = (
        f"The image has an EXIF orientation, and {record.label_file or 'its label file'} does not tell whether its "
        "boxes refer to the upright image or to the stored pixels. Set data.exif_frame=upright or "
        "data.exif_frame=stored, and check the samples that `xraydet audit` draws."
    )
    return False, Problem(record.image, message)


def _describe_box(annotation: Item, pixel_box: Sequence[float]) -> str:
    coordinates = ", ".join(f"{value:g}" for value in pixel_box)
    return f"The {annotation.label} box ({coordinates})"
