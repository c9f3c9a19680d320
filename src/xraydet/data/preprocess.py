"""Resizing, padding and foreground cropping of an image for inference."""

import math
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from xraydet.config.schema import PreprocessConfig
from xraydet.data.foreground import find_foreground_box
from xraydet.structures import ResizePadTransform

RESIZE_MARGIN = 2
"""Pixels over which resizing may fade the edge of a low-contrast object into the background."""
MAX_DISTINCT_CROP_LENGTHS = 10
"""Limits the lengths that a crop's side can have, since every runtime prepares kernels for each new input shape."""


class PreprocessedImage(NamedTuple):
    """The network's input for one image or tile.

    Attributes:
        pixels: uint8 RGB [H, W, 3]. It is the padded canvas, or with `skip_air` its foreground crop.
        crop_origin: x and y of the first pixel of `pixels` on the canvas.
        canvas_size: Height and width of the uncropped canvas.
        transform: Maps coordinates from the original image to the canvas.
    """

    pixels: np.ndarray
    crop_origin: tuple[int, int]
    canvas_size: tuple[int, int]
    transform: ResizePadTransform

    @property
    def shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The sizes of `pixels` and of the canvas. Images can be batched together if both are equal."""
        return (self.pixels.shape[0], self.pixels.shape[1]), self.canvas_size


def compute_fit_scale(size: tuple[int, int], preprocess: PreprocessConfig) -> tuple[float, float]:
    """Return the x and y factors that fit an image of `size` (height, width) into `preprocess.size`."""
    scale_x = preprocess.size[1] / size[1]
    scale_y = preprocess.size[0] / size[0]
    if preprocess.resize == "stretch":
        return scale_x, scale_y
    return min(scale_x, scale_y), min(scale_x, scale_y)


def compute_resized_size(size: tuple[int, int], preprocess: PreprocessConfig) -> tuple[int, int]:
    """Return the height and width that `resize_image` gives an image of `size` (height, width)."""
    scale_x, scale_y = compute_fit_scale(size, preprocess)
    return max(1, round(size[0] * scale_y)), max(1, round(size[1] * scale_x))


def resize_image(image: np.ndarray, preprocess: PreprocessConfig) -> np.ndarray:
    """Resize `image` [H, W, 3] bilinearly to fit `preprocess.size`. If its size is unchanged, it is not copied."""
    size = compute_resized_size((image.shape[0], image.shape[1]), preprocess)
    return image if size == image.shape[:2] else cv2.resize(image, size[::-1])


def pad_to_canvas(
    image: np.ndarray, transform: ResizePadTransform, preprocess: PreprocessConfig, stride: int
) -> PreprocessedImage:
    """Center a resized image or tile on the smallest canvas whose sides are multiples of `stride`.

    A model that was trained with `resize=stretch` has seen one shape only, so its canvas is never smaller than that.
    With `skip_air`, the canvas is cropped at multiples of `stride`, which keeps the feature grid aligned.

    Args:
        image: uint8 RGB [H, W, 3], at most `preprocess.size`.
        transform: Maps coordinates from the original image to `image`.
        preprocess: The resize mode, the pad value and `skip_air`.
        stride: The model's largest stride in pixels.
    """
    height, width = image.shape[:2]
    min_height, min_width = preprocess.size if preprocess.resize == "stretch" else (height, width)
    canvas_height = math.ceil(min_height / stride) * stride
    canvas_width = math.ceil(min_width / stride) * stride
    top = (canvas_height - height) // 2
    left = (canvas_width - width) // 2
    borders = (top, canvas_height - height - top, left, canvas_width - width - left)
    canvas = cv2.copyMakeBorder(image, *borders, cv2.BORDER_CONSTANT, value=(preprocess.pad,) * 3)
    canvas_size = (canvas_height, canvas_width)
    transform = replace(transform, offset=(transform.offset[0] + left, transform.offset[1] + top))
    if not preprocess.skip_air:
        return PreprocessedImage(canvas, (0, 0), canvas_size, transform)

    x1, y1, x2, y2 = find_foreground_box(image)
    margin = 0 if transform.scale == (1, 1) else RESIZE_MARGIN * math.ceil(max(transform.scale))
    columns = _compute_aligned_crop(x1 + left - margin, x2 + left + margin, canvas_width, stride)
    rows = _compute_aligned_crop(y1 + top - margin, y2 + top + margin, canvas_height, stride)
    return PreprocessedImage(canvas[rows, columns], (columns.start, rows.start), canvas_size, transform)


def _compute_aligned_crop(start: int, end: int, canvas_length: int, stride: int) -> slice:
    """Return a stride-aligned slice of one canvas axis that contains the pixels from `start` to `end`."""
    cell_count = canvas_length // stride
    start_cell = max(start, 0) // stride
    end_cell = min(max(math.ceil(end / stride), 1), cell_count)  # a blank image keeps one cell
    # Round the length up to one of MAX_DISTINCT_CROP_LENGTHS values.
    length_step = math.ceil(cell_count / MAX_DISTINCT_CROP_LENGTHS)
    extra_cells = (cell_count - (end_cell - start_cell)) % length_step
    crop_length = end_cell - start_cell + extra_cells
    # Center the crop on the foreground, as far as it still contains the foreground and stays on the canvas.
    centered_start = round((start + end) / (2 * stride) - crop_length / 2)
    min_start = max(start_cell - extra_cells, 0)
    max_start = min(start_cell, cell_count - crop_length)
    crop_start = min(max(centered_start, min_start), max_start)
    return slice(crop_start * stride, (crop_start + crop_length) * stride)
