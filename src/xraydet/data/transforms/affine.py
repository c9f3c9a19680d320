"""Sampling the augmentation of whole scans: mosaic, scale, translation, color jitter and flips. It reads no pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xraydet.config.augment import AugmentConfig
from xraydet.data.transforms.params import IDENTITY_COLOR_GAINS, Tiles, TransformParams

# A clipped box remains a target only within these limits.
MIN_BOX_SIDE = 2  # pixels
MIN_VISIBLE_FRACTION = 0.1
MAX_ASPECT_RATIO = 100

MOSAIC_QUADRANTS = ((1, 1), (0, 1), (1, 0), (0, 0))
"""For each tile, whether it lies left of the mosaic's junction point, and whether it lies above it."""
CENTERED = ((0.5, 0.5),)


class MosaicTile(NamedTuple):
    """The size and the targets of one resized image.

    Attributes:
        image_index: The image's index in the split.
        size: Height and width in pixels.
        boxes: xyxy [N, 4] in the pixels of the resized image.
        labels: Class indices [N].
    """

    image_index: int
    size: tuple[int, int]
    boxes: np.ndarray
    labels: np.ndarray


def sample_transform(
    tiles: Sequence[MosaicTile], output_size: tuple[int, int], config: AugmentConfig, rng: np.random.Generator
) -> TransformParams:
    """Draw the augmentation of one training image, and transform its boxes.

    Args:
        tiles: One tile, or four for a mosaic. The unscaled mosaic is never materialized.
        output_size: Height and width of the training image.
        config: The ranges and probabilities.
        rng: The source of all random numbers.
    """
    output_extent = output_size[::-1]
    layout = _sample_tile_layout([tile.size[::-1] for tile in tiles], output_extent, config, rng)
    source_corners, destination_corners = layout

    tile_indices = np.array([index for index, tile in enumerate(tiles) for _ in range(len(tile.labels))], int)
    sources = source_corners[tile_indices]
    destinations = destination_corners[tile_indices]
    scales = (destinations[:, 1:] - destinations[:, :1]) / np.maximum(sources[:, 1:] - sources[:, :1], 1)
    corners = np.concatenate([tile.boxes for tile in tiles]).reshape(-1, 2, 2)
    corners = (corners - sources[:, :1]) * scales + destinations[:, :1]
    corners, keep = clip_boxes(corners, destinations, MIN_VISIBLE_FRACTION)

    hsv_gains = np.array([1 + rng.uniform(-1, 1) * limit for limit in (config.hue, config.saturation, config.value)])
    for axis, probability in enumerate((config.flip_horizontal, config.flip_vertical)):
        if rng.random() < probability:
            corners[..., axis] = output_extent[axis] - corners[:, ::-1, axis]
            destination_corners[..., axis] = output_extent[axis] - destination_corners[:, ::-1, axis]
            source_corners[..., axis] = source_corners[:, ::-1, axis]
    return TransformParams(
        Tiles(
            image_indices=np.array([tile.image_index for tile in tiles]),
            destination_boxes=destination_corners.reshape(-1, 4).astype(np.int64),
            source_boxes=source_corners.reshape(-1, 4),
            is_transposed=np.zeros(len(tiles), bool),
            is_cropped=np.ones(len(tiles), bool),
            color_gains=IDENTITY_COLOR_GAINS.repeat(len(tiles), 0),
        ),
        hsv_gains,
        boxes=corners[keep].reshape(-1, 4).astype(np.float32),
        labels=np.concatenate([tile.labels for tile in tiles])[keep],
    )


def _sample_tile_layout(
    tile_extents: Sequence[tuple[int, int]],
    output_extent: tuple[int, int],
    config: AugmentConfig,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the tiles' source regions and their destination regions, as corner pairs [2, T, 2, 2].

    An extent is a width and a height. With so few numbers, Python's arithmetic is several times as fast as NumPy's.
    """
    scale = rng.uniform(1 - config.scale, 1 + config.scale)
    if config.unscaled and rng.random() < config.unscaled:
        scale = 1.0
    center = [length * (0.5 + rng.uniform(-config.shift, config.shift)) for length in output_extent]
    is_mosaic = len(tile_extents) > 1
    junction = [length * rng.uniform(-0.5, 0.5) if is_mosaic else 0 for length in output_extent]
    # Before scaling, the mosaic has twice the output's size. Only its intersection with the output is rendered.
    visible_starts = [max(center[axis] - scale * output_extent[axis], 0) for axis in (0, 1)]
    visible_ends = [min(center[axis] + scale * output_extent[axis], output_extent[axis]) for axis in (0, 1)]

    def compute_intervals(axis: int, length: int, fraction_before_junction: float) -> list[int]:
        origin = center[axis] + scale * (junction[axis] - length * fraction_before_junction)
        start = round(max(origin, visible_starts[axis]))
        end = round(min(origin + scale * length, visible_ends[axis]))
        source_start = min(max(round((start - origin) / scale), 0), length)
        source_end = min(max(round((end - origin) / scale), 0), length)
        return [source_start, source_end, start, end]

    rows = []
    for (width, height), (left, above) in zip(tile_extents, MOSAIC_QUADRANTS if is_mosaic else CENTERED, strict=True):
        x_intervals = compute_intervals(0, width, left)
        y_intervals = compute_intervals(1, height, above)
        if any(entry[1] <= entry[0] or entry[3] <= entry[2] for entry in (x_intervals, y_intervals)):
            x_intervals[3] = x_intervals[2]
            y_intervals[3] = y_intervals[2]
        rows += x_intervals + y_intervals
    return np.array(rows, np.float64).reshape(-1, 2, 2, 2).transpose(2, 0, 3, 1)


def clip_boxes(corners: np.ndarray, regions: np.ndarray, min_visible_fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """Clip each box to its own region.

    Args:
        corners: The boxes as corner pairs [N, 2, 2].
        regions: One region per box, likewise.
        min_visible_fraction: A box remains a target only if more than this fraction of its area is in the region.

    Returns:
        The clipped corner pairs [N, 2, 2], and a bool mask [N] of the boxes that remain targets.
    """
    clipped = np.minimum(np.maximum(corners, regions[:, :1]), regions[:, 1:])
    widths, heights = (clipped[:, 1] - clipped[:, 0]).T
    short_sides = np.minimum(widths, heights)
    long_sides = np.maximum(widths, heights)
    original_areas = np.multiply(*(corners[:, 1] - corners[:, 0]).T)
    keep = (
        (short_sides > MIN_BOX_SIDE)
        & (long_sides < MAX_ASPECT_RATIO * short_sides)
        & (short_sides * long_sides > min_visible_fraction * original_areas)
    )
    return clipped, keep
