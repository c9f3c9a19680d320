"""Rendering `TransformParams` with OpenCV, which is many times faster than `torch_renderer` on a CPU."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from xraydet.data.transforms.params import Tiles, TransformParams

COLOR_JITTER_CHUNK_ROWS = 128
"""Whole rows vectorize best, and a chunk of this many stays in the CPU cache between the color conversions."""
IDENTITY_MATRIX = np.eye(3)
WARP_FLAGS = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP


def render_layers(
    layers: Sequence[TransformParams], images: Mapping[int, np.ndarray], canvas: np.ndarray, pad_value: int
) -> None:
    """Render the product of `layers` into `canvas`, with 255 as full transmission. See `render_image`."""
    render_image(layers[0], images, canvas, pad_value)
    for layer in layers[1:]:
        overlay = np.empty_like(canvas)
        render_image(layer, images, overlay, pad_value)
        cv2.multiply(canvas, overlay, dst=canvas, scale=1 / 255)


def render_image(params: TransformParams, images: Mapping[int, np.ndarray], canvas: np.ndarray, pad_value: int) -> None:
    """Render one layer of a training image into `canvas`.

    Args:
        params: The result of a sampler.
        images: uint8 RGB [H, W, 3] by image index, for each tile.
        canvas: The uint8 output [H, W, 3], which is overwritten.
        pad_value: Gray level of the area that no image covers, before the color jitter.
    """
    tiles = params.tiles
    matrices = None if tiles.is_cropped.all() else _compute_affine_matrices(tiles)
    canvas.fill(pad_value)
    start_row = len(canvas)  # the range of rows that tiles cover
    end_row = 0
    for index, ((x1, y1, x2, y2), image_index, (channel_gain, sum_gain)) in enumerate(
        zip(tiles.destination_boxes.tolist(), tiles.image_indices.tolist(), tiles.color_gains.tolist(), strict=True)
    ):
        if x2 <= x1:
            continue
        region = canvas[y1:y2, x1:x2]
        if matrices is None or tiles.is_cropped[index]:
            _resize_crop(images[image_index], tiles.source_boxes[index], region)
        else:
            border = (pad_value,) * 3
            size = (x2 - x1, y2 - y1)
            cv2.warpAffine(images[image_index], matrices[index], size, region, WARP_FLAGS, borderValue=border)
        if channel_gain != 1 or sum_gain != 0:
            cv2.transform(region, channel_gain * IDENTITY_MATRIX + sum_gain, dst=region)
        start_row = min(start_row, y1)
        end_row = max(end_row, y2)

    if (params.hsv_gains != 1).any():
        _apply_hsv_gains(canvas[start_row:end_row], params.hsv_gains)
        jittered_pad_value = min(round(pad_value * params.hsv_gains[2]), 255)
        canvas[:start_row] = jittered_pad_value
        canvas[max(start_row, end_row) :] = jittered_pad_value


def _compute_affine_matrices(tiles: Tiles) -> np.ndarray:
    """Return the matrices [T, 2, 3] that map a pixel of each tile's destination region to its source position."""
    starts, steps = tiles.compute_source_grid()
    transposed_steps = steps * tiles.is_transposed[:, None]
    matrices = np.empty((len(steps), 2, 3))
    matrices[:, (0, 1), (0, 1)] = steps - transposed_steps
    matrices[:, (0, 1), (1, 0)] = transposed_steps
    matrices[..., 2] = starts
    return matrices


def _resize_crop(image: np.ndarray, source_box: np.ndarray, region: np.ndarray) -> None:
    """Fill `region` with a pixel-aligned crop of `image`. `cv2.resize` is faster than `cv2.warpAffine`."""
    x1, y1, x2, y2 = map(int, source_box.tolist())
    cv2.resize(image[min(y1, y2) : max(y1, y2), min(x1, x2) : max(x1, x2)], region.shape[1::-1], dst=region)
    flip_x = x1 > x2
    flip_y = y1 > y2
    if flip_x or flip_y:
        cv2.flip(region, -1 if flip_x and flip_y else int(flip_x), dst=region)


def _apply_hsv_gains(image: np.ndarray, hsv_gains: np.ndarray) -> None:
    """Multiply the hue, saturation and value of a uint8 RGB `image` in place. The hue wraps around."""
    for top in range(0, len(image), COLOR_JITTER_CHUNK_ROWS):
        chunk = image[top : top + COLOR_JITTER_CHUNK_ROWS]
        hsv = cv2.transform(cv2.cvtColor(chunk, cv2.COLOR_RGB2HSV), np.diag(hsv_gains))
        cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB, dst=chunk)
