"""Shelf packing of rectangles into an image, without gaps."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy as np

TARGET_FILL_FRACTION = 0.8
"""The requested areas add up to this fraction of the image. The remainder is slack for the packing."""


@dataclass
class _Shelf:
    """A row of rectangles."""

    height: int
    free_width: int
    indices: list[int] = field(default_factory=list)


def pack_rectangles(
    requested_extents: np.ndarray, image_extent: tuple[int, ...], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Tile an image with as many of the leading rectangles as fit, and enlarge them until no gap remains.

    Args:
        requested_extents: Minimum widths and heights [N, 2], in random order. They are limited to `image_extent`.
        image_extent: Width and height of the image.
        rng: Shuffles the rows.

    Returns:
        The indices [M] of the packed rectangles, and their integer xyxy boxes [M, 4].
    """
    width, height = image_extent
    extents = np.ceil(np.minimum(np.maximum(requested_extents, 1), image_extent)).astype(int)
    cumulative_areas = (extents[:, 0] * extents[:, 1]).cumsum()
    count = max(1, int(cumulative_areas.searchsorted(TARGET_FILL_FRACTION * width * height)))
    widths, heights = extents[:count].T.tolist()
    shelves = _assign_shelves(widths, heights, width, height)
    shelves = [shelves[index] for index in rng.permutation(len(shelves))]

    packed_indices = []
    boxes: list[int] = []
    row_intervals = _partition_interval(height, [shelf.height for shelf in shelves])
    for shelf, (top, bottom) in zip(shelves, row_intervals, strict=True):
        indices = sorted(shelf.indices)  # restores the random order of the input
        packed_indices += indices
        for left, right in _partition_interval(width, [widths[index] for index in indices]):
            boxes += (left, top, right, bottom)
    return np.array(packed_indices), np.array(boxes).reshape(-1, 4)


def _assign_shelves(widths: list[int], heights: list[int], width: int, height: int) -> list[_Shelf]:
    """Assign rectangles to shelves by first-fit decreasing height. Those that do not fit are skipped."""
    shelves: list[_Shelf] = []
    free_height = height
    for index in sorted(range(len(heights)), key=heights.__getitem__, reverse=True):
        for shelf in shelves:
            if widths[index] <= shelf.free_width:
                break
        else:
            if heights[index] > free_height:
                continue
            shelf = _Shelf(heights[index], width)
            shelves.append(shelf)
            free_height -= heights[index]
        shelf.indices.append(index)
        shelf.free_width -= widths[index]
    return shelves


def _partition_interval(length: int, weights: list[int]) -> Iterator[tuple[int, int]]:
    """Split [0, `length`) in proportion to `weights`, and return the integer start and end of each part."""
    total_weight = sum(weights)
    return pairwise([end * length // total_weight for end in accumulate(weights, initial=0)])
