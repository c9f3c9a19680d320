"""The description of a training image that every sampler produces and both renderers consume."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Tiles(NamedTuple):
    """T regions of resized images, and the disjoint rectangles of a training image that they are resampled into.

    Attributes:
        image_indices: int [T], indices into the training split.
        destination_boxes: int xyxy [T, 4] in the training image. A box may be empty.
        source_boxes: float [T, 4], the x and y in the resized image of the destination's top left corner, and those of
            its bottom right corner. So the tile is flipped along an axis on which the first exceeds the second.
        is_transposed: bool [T], whether the destination's x axis runs along the source's y axis.
        is_cropped: bool [T], whether the source box has integer corners and no pixel outside it is interpolated. Such a
            tile is not transposed. Other source boxes may extend beyond their image, which has the pad value there.
        color_gains: float [T, 2]. A channel becomes the first times itself plus the second times the sum of channels.
    """

    image_indices: np.ndarray
    destination_boxes: np.ndarray
    source_boxes: np.ndarray
    is_transposed: np.ndarray
    is_cropped: np.ndarray
    color_gains: np.ndarray

    @classmethod
    def stack(cls, tiles_per_image: Sequence[Tiles]) -> Tiles:
        """Stack the tiles of B images into arrays [B, 1 + T, ...], where T is a power of two, so that shapes repeat.

        The first tile of each image is the background: it has an empty destination box, and shows the pad value. The
        unused tiles equal it.
        """
        counts = np.array([len(tiles.image_indices) for tiles in tiles_per_image])
        positions = np.arange(1 + 2 ** (int(counts.max()) - 1).bit_length())
        is_used = (positions > 0) & (positions <= counts[:, None])
        fields = []
        for background_value, *values in zip(BACKGROUND_TILE, *tiles_per_image, strict=True):
            field = np.full((*is_used.shape, *background_value.shape[1:]), background_value)
            field[is_used] = np.concatenate(values)
            fields.append(field)
        return cls(*fields)

    def compute_source_grid(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the source position of each destination's first pixel, and the step from one pixel to the next.

        Both are x and y [..., T, 2] along the source's axes, with pixel centers at integers.
        """
        extents = self.destination_boxes[..., 2:] - self.destination_boxes[..., :2]
        steps = (self.source_boxes[..., 2:] - self.source_boxes[..., :2]) / np.maximum(self.swap_axes(extents), 1)
        return self.source_boxes[..., :2] + steps / 2 - 0.5, steps

    def swap_axes(self, values: np.ndarray) -> np.ndarray:
        """Convert x and y `values` [..., T, 2] between the source's and the destination's axes."""
        return np.where(self.is_transposed[..., None], values[..., ::-1], values)


IDENTITY_COLOR_GAINS = np.array([(1.0, 0.0)])
BACKGROUND_TILE = Tiles(
    image_indices=np.zeros(1, np.int64),
    destination_boxes=np.zeros((1, 4), np.int64),
    source_boxes=np.array([(-1.0, -1.0, 0.0, 0.0)]),
    is_transposed=np.zeros(1, bool),
    is_cropped=np.ones(1, bool),
    color_gains=IDENTITY_COLOR_GAINS,
)


class TransformParams(NamedTuple):
    """The parameters of one training image, and its targets.

    Attributes:
        tiles: The geometry. The area that no tile covers has the pad value.
        hsv_gains: [3] factors of the whole image's hue, saturation and value. They apply last.
        boxes: float32 xyxy [N, 4] in the training image.
        labels: Class indices [N].
    """

    tiles: Tiles
    hsv_gains: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray


def concatenate_annotations(layers: Sequence[TransformParams]) -> tuple[np.ndarray, np.ndarray]:
    """Return the boxes and the labels of a training image that is the product of `layers`."""
    return np.concatenate([layer.boxes for layer in layers]), np.concatenate([layer.labels for layer in layers])
