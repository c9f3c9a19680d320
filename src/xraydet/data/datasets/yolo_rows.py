"""Parsing of the rows of a YOLO label file: boxes, polygons, oriented boxes and poses."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from xraydet.data.datasets.labels import parse_floats
from xraydet.data.records import Item

MAX_NORMALIZED_COORDINATE = 1.5
"""Boxes may extend slightly beyond the image. A larger value indicates coordinates in pixels."""
BOX_VALUE_COUNT = 4


class RowFormat(NamedTuple):
    """The columns that follow the box or polygon. An integer track id may always come last.

    Attributes:
        keypoint_value_count: The product of `kpt_shape`, or 0 if the dataset does not declare it.
        has_confidence: Whether a confidence precedes the track id.
    """

    keypoint_value_count: int = 0
    has_confidence: bool = False


def parse_row(class_names: Mapping[int, str], row_format: RowFormat, fields: list[str], line_number: int) -> Item:
    """Convert a row to an annotation with a normalized xyxy box. A polygon gives its bounding box.

    Raises:
        ValueError: If the row is invalid or ambiguous. The message is meant for the user.
    """
    coordinate_count = BOX_VALUE_COUNT if len(fields) == 1 + BOX_VALUE_COUNT else _count_coordinates(fields, row_format)
    label, *values = parse_floats(fields)
    class_name = class_names.get(int(label)) if label.is_integer() else None
    if class_name is None:
        is_contiguous = max(class_names) == len(class_names) - 1
        expected = f"an integer from 0 to {max(class_names)}" if is_contiguous else f"one of {sorted(class_names)}"
        raise ValueError(f"Unknown class {fields[0]}. Expected {expected}.")
    coordinates = values[:coordinate_count]
    if max(coordinates) > MAX_NORMALIZED_COORDINATE:
        raise ValueError(
            f"The coordinate {max(coordinates):g} is not normalized to [0, 1]. "
            "Divide x and width by the image width, and y and height by the image height."
        )
    if coordinate_count == BOX_VALUE_COUNT:
        center_x, center_y, width, height = coordinates
        box = (center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2)
    elif math.isfinite(sum(coordinates)):
        x_values = coordinates[::2]
        y_values = coordinates[1::2]
        box = (min(x_values), min(y_values), max(x_values), max(y_values))
    else:
        raise ValueError("The polygon must have finite coordinates.")
    return Item(class_name, box, line_number)


def _count_coordinates(fields: Sequence[str], row_format: RowFormat) -> int:
    """Return the number of values after the class that belong to the box or polygon."""
    value_count = len(fields) - 1 - row_format.has_confidence
    ends_with_integer = fields[-1].removeprefix("-").isdecimal()
    if row_format.keypoint_value_count:
        extra_count = value_count - BOX_VALUE_COUNT - row_format.keypoint_value_count
        if extra_count == 0 or (extra_count == 1 and ends_with_integer):
            return BOX_VALUE_COUNT
        raise ValueError(
            f"Expected {len(fields) - extra_count} space-separated values according to `kpt_shape`, got {len(fields)}."
        )
    if _has_visibility_flags(fields):
        if len(fields) == 8:
            raise ValueError(
                "The 8 values may be a box with one keypoint, or a triangle with a track id. "
                "Add `kpt_shape: [1, 3]` to the dataset YAML, or remove the track id."
            )
        return BOX_VALUE_COUNT
    # Ultralytics' tracker writes a box, a confidence and an id, which are as many values as a triangle.
    if value_count == 6 and ends_with_integer and not row_format.has_confidence:
        raise ValueError(
            "The 7 values may be a triangle, or a box with a confidence and a track id. "
            "Write the last coordinate with a decimal point, or set +data.confidence_column=true."
        )
    if value_count >= BOX_VALUE_COUNT and (value_count % 2 == 0 or ends_with_integer):
        return value_count - value_count % 2
    message = f"Expected 5 space-separated values (class, center x, center y, width, height), got {len(fields)}."
    if value_count > BOX_VALUE_COUNT and not row_format.has_confidence:
        message += " If the last one is a confidence, set +data.confidence_column=true."
    raise ValueError(message)


def _has_visibility_flags(fields: Sequence[str]) -> bool:
    """Return whether the box is followed by (x, y, visibility) keypoints, which Label Studio does not declare."""
    keypoint_fields = fields[1 + BOX_VALUE_COUNT :]
    if not keypoint_fields or len(keypoint_fields) % 3:
        return False
    flags = set(parse_floats(keypoint_fields[2::3]))
    may_be_polygon = len(keypoint_fields) % 2 == 0 and 2 not in flags
    return flags <= {0, 1, 2} and not may_be_polygon
