"""Converting annotation shapes to axis-aligned boxes."""

import math
from collections.abc import Sequence


def compute_rotated_box_extent(box: Sequence[float], degrees: float) -> tuple[float, float, float, float]:
    """Return the smallest axis-aligned box that contains `box` after a rotation about its center, as CVAT stores it.

    Args:
        box: (x1, y1, x2, y2) in pixels, before the rotation. A box without area is returned unchanged, so that
            validation reports it.
        degrees: The angle. Its sign does not affect the result.

    Returns:
        (x1, y1, x2, y2) in pixels.
    """
    x1, y1, x2, y2 = box
    width = x2 - x1
    height = y2 - y1
    if degrees % 180 == 0 or width <= 0 or height <= 0:
        return x1, y1, x2, y2
    radians = math.radians(degrees % 180)
    cosine = abs(round(math.cos(radians), 15))  # Rounding makes it exactly 0 at 90 degrees.
    sine = math.sin(radians)
    half_width = (width * cosine + height * sine) / 2
    half_height = (width * sine + height * cosine) / 2
    center_x = (x1 + x2) / 2
    center_y = (y1 + y2) / 2
    return center_x - half_width, center_y - half_height, center_x + half_width, center_y + half_height
