"""Training images that are tiled with windows: small crops of many scans, each at about its original scale.

A threat covers about 1% of a scan, and the rest is background that the model learns early. A crop mosaic costs as much
to train on as one scan, and contains dozens of threats. It has the size of a whole scan, so it works with any model.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xraydet.config.augment import AugmentConfig
from xraydet.data.cache import ResizedImageCache
from xraydet.data.hard_negatives import HardNegativePool
from xraydet.data.transforms.affine import clip_boxes
from xraydet.data.transforms.curriculum import RunProgress, apply_curriculum
from xraydet.data.transforms.packing import pack_rectangles
from xraydet.data.transforms.params import Tiles, TransformParams

MAX_WINDOWS = 128
MIN_VISIBLE_FRACTION = 0.4
"""A box remains a target if a window shows more than this fraction of its area."""
DENSE_POINT_CANDIDATE_COUNT = 16

ImageReader = Callable[[int], tuple[int, np.ndarray]]
"""Maps an image index to that index and its pixels, or to those of a substitute if the file is unreadable."""


class _SourceRegions(NamedTuple):
    """The region of a resized image that each of N windows must contain."""

    image_indices: np.ndarray  # [N]
    centers: np.ndarray  # [N, 2] x, y
    extents: np.ndarray  # [N, 2] width, height
    is_clutter: np.ndarray  # [N] bool: the center is a placeholder, to be replaced by a dense point of the image


class CropMosaic:
    """Samples training images from windows, each of which has the size of an annotation plus a context margin.

    Args:
        image_cache: The resized images of the training split, which must have at least one annotation.
        config: The window options, and the ranges of scale, flips and color jitter.
        pixel_stride: An `ImageReader` returns every `pixel_stride`-th row and column of a resized image.
    """

    def __init__(self, image_cache: ResizedImageCache, config: AugmentConfig, pixel_stride: int = 1) -> None:
        self.image_cache = image_cache
        self.config = config
        self.pixel_stride = pixel_stride
        # One entry per annotation, sorted by image index.
        self._image_indices = np.repeat(np.arange(len(image_cache.split)), np.diff(image_cache.box_offsets))
        self._centers, self._extents = _compute_centers_and_extents(image_cache.boxes)
        self._median_long_side = float(np.median(self._extents.max(1)))
        self._median_side_fraction = self._median_long_side / max(image_cache.preprocess.size)
        self._median_box_size = float(np.sqrt(np.median(self._extents.prod(1))))
        self._cumulative_weights = (
            np.bincount(image_cache.labels)[image_cache.labels] ** -float(config.balance)
        ).cumsum()

    def sample_transform(
        self,
        clutter_image_indices: np.ndarray,
        hard_negatives: HardNegativePool,
        read_image: ImageReader,
        progress: RunProgress,
        rng: np.random.Generator,
    ) -> TransformParams:
        """Draw the windows of one training image, and transform their boxes.

        Args:
            clutter_image_indices: The images for windows that show neither an annotation nor a hard negative.
            hard_negatives: Mined false positives. While it is empty, their windows show clutter instead.
            read_image: Called once per window.
            progress: The position in the run, for the curriculum.
            rng: The source of all random numbers.
        """
        config, zoom = apply_curriculum(self.config, progress, self._median_box_size, self._median_side_fraction)
        regions = self._sample_source_regions(clutter_image_indices, hard_negatives, config, rng)
        scales, is_transposed = _sample_geometry(MAX_WINDOWS, config, rng)
        scales *= zoom
        extents = np.abs(_transform_vectors(regions.extents, scales, is_transposed))
        margins = zoom * config.context * self._median_long_side * rng.uniform(0, 2, extents.shape)
        output_extent = self.image_cache.preprocess.size[::-1]
        packed_indices, window_boxes = pack_rectangles(extents + margins, output_extent, rng)
        requested_indices, source_centers, is_clutter, scales, is_transposed, extents = (
            values[packed_indices]
            for values in (regions.image_indices, regions.centers, regions.is_clutter, scales, is_transposed, extents)
        )
        window_extents = window_boxes[:, 2:] - window_boxes[:, :2]
        centers_in_window = extents / 2 + rng.random(extents.shape) * (window_extents - extents)

        sources = [read_image(index) for index in requested_indices.tolist()]
        image_indices = np.array([index for index, _ in sources])
        clutter_windows = np.flatnonzero(is_clutter | (image_indices != requested_indices))
        if len(clutter_windows):
            source_centers[clutter_windows] = self._sample_dense_points([sources[i] for i in clutter_windows], rng)

        corner_vectors = np.array([-centers_in_window, window_extents - centers_in_window])
        source_corners = source_centers + np.where(is_transposed, corner_vectors[..., ::-1], corner_vectors) / scales
        tiles = Tiles(
            image_indices=image_indices,
            destination_boxes=window_boxes,
            source_boxes=np.concatenate(source_corners, 1),
            is_transposed=is_transposed[:, 0],
            is_cropped=np.zeros(len(sources), bool),
            color_gains=_sample_color_gains(len(sources), config, rng),
        )
        translations = centers_in_window - _transform_vectors(source_centers, scales, is_transposed)
        return TransformParams(tiles, np.ones(3), *self._transform_annotations(tiles, scales, translations))

    def _sample_source_regions(
        self,
        clutter_image_indices: np.ndarray,
        hard_negatives: HardNegativePool,
        config: AugmentConfig,
        rng: np.random.Generator,
    ) -> _SourceRegions:
        """Draw MAX_WINDOWS regions. All are sized like boxes, so that a window's shape does not reveal its kind."""
        if config.balance:
            annotation_indices = self._cumulative_weights.searchsorted(
                rng.random(MAX_WINDOWS) * self._cumulative_weights[-1]
            )
        else:
            annotation_indices = rng.integers(len(self._centers), size=MAX_WINDOWS)
        image_indices = self._image_indices[annotation_indices]
        centers = self._centers[annotation_indices]
        extents = self._extents[annotation_indices]

        kind_samples = rng.random(MAX_WINDOWS)
        mined_fraction = config.clutter * config.mined if len(hard_negatives) else 0
        is_mined = kind_samples < mined_fraction
        if is_mined.any():
            negatives = hard_negatives.sample(int(is_mined.sum()), rng)
            image_indices[is_mined] = negatives.image_indices
            centers[is_mined], extents[is_mined] = _compute_centers_and_extents(negatives.boxes)
        is_clutter = (kind_samples < config.clutter) & ~is_mined
        clutter_choices = clutter_image_indices[rng.integers(len(clutter_image_indices), size=MAX_WINDOWS)]
        image_indices = np.where(is_clutter, clutter_choices, image_indices)
        return _SourceRegions(image_indices, centers, extents, is_clutter)

    def _sample_dense_points(self, sources: list[tuple[int, np.ndarray]], rng: np.random.Generator) -> np.ndarray:
        """Return for each result of an `ImageReader` the x and y of the random pixel that differs most from the pad.

        Most false positives lie on dense clutter.
        """
        extents = np.array([self.image_cache.get_size(index, pixels)[::-1] for index, pixels in sources])
        points = rng.integers(extents[:, None], size=(len(sources), DENSE_POINT_CANDIDATE_COUNT, 2))
        columns, rows = points.transpose(2, 0, 1) // self.pixel_stride
        colors = np.array([pixels[rows[index], columns[index]] for index, (_, pixels) in enumerate(sources)])
        differences = np.abs(colors.sum(2, dtype=int) - 3 * self.image_cache.preprocess.pad)
        return points[np.arange(len(sources)), differences.argmax(1)]

    def _transform_annotations(
        self, tiles: Tiles, scales: np.ndarray, translations: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Map all annotations of each window's image to the canvas, and return the visible boxes and their labels."""
        starts = self.image_cache.box_offsets[tiles.image_indices]
        counts = self.image_cache.box_offsets[tiles.image_indices + 1] - starts
        window_indices = np.arange(len(counts)).repeat(counts)
        annotation_indices = np.arange(len(window_indices)) + (starts + counts - counts.cumsum())[window_indices]

        geometry = (scales[window_indices], tiles.is_transposed[window_indices, None])
        windows = tiles.destination_boxes[window_indices].reshape(-1, 2, 2)
        offsets = translations[window_indices] + windows[:, 0]
        centers = _transform_vectors(self._centers[annotation_indices], *geometry) + offsets
        half_extents = np.abs(_transform_vectors(self._extents[annotation_indices], *geometry)) / 2
        corners = np.concatenate([centers - half_extents, centers + half_extents], 1).reshape(-1, 2, 2)
        corners, keep = clip_boxes(corners, windows, MIN_VISIBLE_FRACTION)
        return corners[keep].reshape(-1, 4).astype(np.float32), self.image_cache.labels[annotation_indices[keep]]


def _sample_color_gains(count: int, config: AugmentConfig, rng: np.random.Generator) -> np.ndarray:
    """Draw `Tiles.color_gains` that scale saturation and value. The hue encodes the material and is kept."""
    saturation = rng.uniform(1 - config.saturation, 1 + config.saturation, (count, 1))
    value = rng.uniform(1 - config.value, 1 + config.value, (count, 1))
    return value * np.concatenate([saturation, (1 - saturation) / 3], 1)


def _sample_geometry(count: int, config: AugmentConfig, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw a scale, a stretch, flips and a rotation by 90 degrees, as the arguments of `_transform_vectors`.

    After a rotation by any other angle, an axis-aligned box would no longer be tight.
    """
    scales = rng.uniform(1 - config.scale, 1 + config.scale, (count, 1))
    stretch_exponents = rng.uniform(-0.5, 0.5, (count, 1)) * (1, -1)
    scales = scales * (1 + config.stretch) ** stretch_exponents
    is_flipped = rng.random((count, 2)) < (config.flip_horizontal, config.flip_vertical)
    is_rotated = rng.random((count, 1)) < config.turn
    is_flipped[:, 1:] ^= is_rotated  # a rotation is a vertical flip and a transposition
    return np.where(is_flipped, -scales, scales), is_rotated


def _compute_centers_and_extents(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]


def _transform_vectors(vectors: np.ndarray, scales: np.ndarray, is_transposed: np.ndarray) -> np.ndarray:
    """Multiply `vectors` [N, 2] by signed `scales` [N, 2], and then swap x and y where `is_transposed` [N, 1]."""
    scaled = vectors * scales
    return np.where(is_transposed, scaled[:, ::-1], scaled)
