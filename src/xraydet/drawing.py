"""Drawing of boxes, captions and image grids. All images are uint8 RGB [H, W, 3]."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from xraydet.fonts import escape_undrawable, find_font, format_class_names
from xraydet.structures import Detections, GroundTruth, Sample

Color = tuple[int, int, int]

# These contrast with the orange, green and blue of X-ray pseudo-color.
CLASS_COLORS: list[Color] = [(220, 0, 40), (170, 0, 200), (20, 20, 20), (235, 60, 150), (110, 50, 10), (0, 110, 120)]
GROUND_TRUTH_COLOR: Color = (0, 140, 0)
WHITE: Color = (255, 255, 255)
BLACK: Color = (0, 0, 0)

ASCII_FONT = cv2.FONT_HERSHEY_SIMPLEX
FONT_PIXELS_PER_SCALE = 32
MIN_FONT_SCALE = 0.1

GRID_BACKGROUND_VALUE = 235
GRID_PADDING = 4
CAPTION_HEIGHT = 24
CAPTION_BASELINE = 17


class _LabeledBox(NamedTuple):
    box: np.ndarray  # [4], xyxy pixels
    text: str
    color: Color
    prefers_above: bool  # whether the caption is above the box or below it, if that position is free


def draw_detections(
    image: np.ndarray, detections: Detections, class_names: Sequence[str], ground_truth: GroundTruth | None = None
) -> np.ndarray:
    """Return a copy of `image` with each detection's box, class name and score, and `ground_truth` in green.

    Captions are inside the image and do not overlap. One that cannot be next to its box is connected to it by a line.
    If the image has no room for all of them, those of the lowest scores are omitted.
    """
    class_names = format_class_names(class_names)
    labeled_boxes = [] if ground_truth is None else _label_annotations(ground_truth, class_names)
    for box, label, score in zip(detections.boxes, detections.labels, detections.scores, strict=True):
        color = CLASS_COLORS[label % len(CLASS_COLORS)]
        labeled_boxes.append(_LabeledBox(box, f"{class_names[label]} {score:.2f}", color, prefers_above=True))
    return _draw_labeled_boxes(image, labeled_boxes)


def draw_ground_truth(image: np.ndarray, ground_truth: GroundTruth | Sample, class_names: Sequence[str]) -> np.ndarray:
    """Return a copy of `image` with each annotation's box and class name in green."""
    return _draw_labeled_boxes(image, _label_annotations(ground_truth, format_class_names(class_names)))


def make_image_grid(
    images: Sequence[np.ndarray], captions: Sequence[str], *, max_columns: int = 4, tile_size: int = 416
) -> np.ndarray:
    """Arrange images in a grid, row by row, each below its caption.

    Args:
        images: At least one image. Their sizes may differ.
        captions: One line of text for each image. The font shrinks until the line fits.
        max_columns: Maximum number of images in a row.
        tile_size: Length in pixels to which the longer side of each image is resized.

    Returns:
        The grid as one image.
    """
    tiles = [resize_longer_side(image, tile_size) for image in images]
    column_count = min(max_columns, len(tiles))
    row_count = math.ceil(len(tiles) / column_count)
    cell_height = max(tile.shape[0] for tile in tiles) + CAPTION_HEIGHT + GRID_PADDING
    cell_width = tile_size + GRID_PADDING
    grid = np.full((row_count * cell_height, column_count * cell_width, 3), GRID_BACKGROUND_VALUE, np.uint8)
    for index, (tile, caption) in enumerate(zip(tiles, captions, strict=True)):
        row, column = divmod(index, column_count)
        top = row * cell_height
        left = column * cell_width
        cell = grid[top : top + cell_height, left : left + tile_size]
        cell[CAPTION_HEIGHT : CAPTION_HEIGHT + tile.shape[0], : tile.shape[1]] = tile
        font_scale = _fit_font_scale(caption, 0.5, tile_size - 2 * GRID_PADDING)
        _draw_text(cell, caption, (GRID_PADDING, CAPTION_BASELINE), font_scale, BLACK)
    return grid


def resize_longer_side(image: np.ndarray, length: int) -> np.ndarray:
    """Return `image` with its longer side at `length` pixels, and the same aspect ratio."""
    height, width = image.shape[:2]
    scale = length / max(height, width)
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)


def _label_annotations(ground_truth: GroundTruth | Sample, class_names: Sequence[str]) -> list[_LabeledBox]:
    return [
        _LabeledBox(box, class_names[label], GROUND_TRUTH_COLOR, prefers_above=False)
        for box, label in zip(ground_truth.boxes, ground_truth.labels, strict=True)
    ]


def _draw_labeled_boxes(image: np.ndarray, labeled_boxes: Sequence[_LabeledBox]) -> np.ndarray:
    """Return a copy of `image` with all boxes, and their captions on top. Earlier entries are positioned first."""
    image = image.copy()
    height, width = image.shape[:2]
    # Limit the aspect ratio to 2, so that the scan of a long belt gets the font size of a single bag.
    reference_length = min(max(height, width), 2 * min(height, width))
    thickness = max(1, round(reference_length / 450))
    max_font_scale = max(0.35, reference_length / 1300)

    occupied = np.empty((0, 4), int)
    captions = []
    for box, text, color, prefers_above in labeled_boxes:
        x1, y1, x2, y2 = box.clip(0, (width - 1, height - 1) * 2).round().astype(int).tolist()
        cv2.rectangle(image, (x1, y1), (x2, y2), color, thickness)
        font_scale = _fit_font_scale(text, max_font_scale, width)
        text_width, ascent, descent = _measure_text(text, font_scale)
        size = (min(text_width + 1, width), ascent + descent + 2)
        rectangle = _find_caption_rectangle((x1, y1, x2, y2), size, (width, height), occupied, prefers_above)
        if rectangle is not None:
            occupied = np.vstack([occupied, rectangle])
            # The line joins the nearest points of the caption and the box. It has length 0 if they touch.
            box_point = ((rectangle[:2] + rectangle[2:]) // 2).clip((x1, y1), (x2, y2))
            cv2.line(image, box_point.tolist(), box_point.clip(rectangle[:2], rectangle[2:]).tolist(), color, thickness)
            captions.append((rectangle, text, color, font_scale, ascent))
    for (left, top, right, bottom), text, color, font_scale, ascent in captions:
        region = image[top:bottom, left:right]
        region[:] = color
        _draw_text(region, text, (0, ascent), font_scale, WHITE)
    return image


def _find_caption_rectangle(
    box: tuple[int, int, int, int],
    size: tuple[int, int],
    image_size: tuple[int, int],
    occupied: np.ndarray,
    prefers_above: bool,
) -> np.ndarray | None:
    """Return the free xyxy rectangle that is nearest to `box`, or None if the image has none.

    Args:
        box: xyxy pixels.
        size: The width and height of the caption.
        image_size: The width and height of the image.
        occupied: [N, 4], the rectangles of the earlier captions.
        prefers_above: Whether the position above `box` is preferred to that below it.
    """
    x1, y1, x2, y2 = box
    width, height = size
    max_left, max_top = np.subtract(image_size, size)
    if max_top < 0:
        return None
    lefts = np.clip([x1, x2 - width, *range(0, max_left, width), max_left], 0, max_left)
    tops = np.clip([y1 - height, y2, *(occupied[:, 1] - height), *occupied[:, 3]], 0, max_top)
    overlaps_x = (lefts[:, None] < occupied[:, 2]) & (lefts[:, None] + width > occupied[:, 0])
    overlaps_y = (tops[:, None] < occupied[:, 3]) & (tops[:, None] + height > occupied[:, 1])
    is_blocked = overlaps_y @ overlaps_x.T  # [tops, lefts]
    if is_blocked.all():
        return None
    preferred_top, other_top = (y1 - height, y2) if prefers_above else (y2, y1 - height)
    vertical_distances = np.minimum(abs(tops - preferred_top), abs(tops - other_top) + 1)
    distances = np.where(is_blocked, np.inf, vertical_distances[:, None] + abs(lefts - x1))
    row, column = np.unravel_index(distances.argmin(), distances.shape)
    return np.array([lefts[column], tops[row], lefts[column] + width, tops[row] + height])


def _fit_font_scale(text: str, max_font_scale: float, max_width: int) -> float:
    """Return `max_font_scale`, reduced until `text` is at most `max_width` pixels wide, or down to MIN_FONT_SCALE."""
    font_scale = max_font_scale
    while font_scale > MIN_FONT_SCALE and _measure_text(text, font_scale)[0] > max_width:
        font_scale *= 0.95
    return font_scale


def _measure_text(text: str, font_scale: float) -> tuple[int, int, int]:
    """Return the width, ascent and descent of `text` in pixels. `font_scale` is in OpenCV's units."""
    text = escape_undrawable(text)
    if text.isascii():
        (width, ascent), descent = cv2.getTextSize(text, ASCII_FONT, font_scale, 1)
        return width, ascent, descent
    _, top, right, bottom = _load_font(text, font_scale).getbbox(text, anchor="ls")
    return int(right), 1 - int(top), max(int(bottom), 0)


def _draw_text(image: np.ndarray, text: str, origin: tuple[int, int], font_scale: float, color: Color) -> None:
    """Draw `text` in place, with the left end of its baseline at `origin` (x, y).

    OpenCV's font covers few scripts, so Pillow draws non-ASCII text with an installed font.
    """
    text = escape_undrawable(text)
    if text.isascii():
        cv2.putText(image, text, origin, ASCII_FONT, font_scale, color, 1, cv2.LINE_AA)
        return
    width, ascent, descent = _measure_text(text, font_scale)
    x, y = origin
    top = max(y - ascent, 0)
    region = image[top : y + descent + 1, x : x + width + 1]
    patch = Image.fromarray(region)
    ImageDraw.Draw(patch).text((0, y - top), text, color, _load_font(text, font_scale), anchor="ls")
    region[:] = np.asarray(patch)


def _load_font(text: str, font_scale: float) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(str(find_font(text)), max(round(FONT_PIXELS_PER_SCALE * font_scale), 1))
