"""Rendering a batch of `TransformParams` with tensor operations, without a loop over images or a synchronization.

Without torch.compile, each operation on pixels is a pass through device memory, so the design minimizes their bytes.
A tile is axis-aligned, so its source position is a term of the column plus a term of the row, and both come from small
tables. A source pixel is one int32. The color arithmetic is in float16, on contiguous planes and mostly in place.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xraydet.data.transforms.params import Tiles

FRACTION_BITS = 8
"""Source positions are rounded to this many binary places, so that a fraction is one byte."""
MIN_DIVISOR = 0.01
HUE_CENTERS = (3, 2, 4)
"""In units of 60 degrees, the hue at which red is lowest, and those at which green and blue are highest."""


class AxisMaps(NamedTuple):
    """For B images of T tiles, the map from each destination axis to the source. All fields are [B, T, 2, 1].

    Attributes:
        first_pixels: The first destination pixel that the tile covers.
        last_pixels: The last one.
        origins: The source position of the destination pixel 0, in units of 2 ** -FRACTION_BITS pixels.
        steps: Its change per destination pixel, in the same unit.
        lower_bounds: The least source position, in the same unit.
        upper_bounds: The greatest one.
        address_offsets: What the image's position in the atlas adds to a packed address.
        pixel_strides: What one whole source pixel adds to a packed address.
        fraction_strides: What one unit of the fraction adds to it.
    """

    first_pixels: Tensor
    last_pixels: Tensor
    origins: Tensor
    steps: Tensor
    lower_bounds: Tensor
    upper_bounds: Tensor
    address_offsets: Tensor
    pixel_strides: Tensor
    fraction_strides: Tensor


def compute_axis_maps(
    tiles: Tiles, image_sizes: np.ndarray, pixel_offsets: np.ndarray, atlas_width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fields of `AxisMaps` in two arrays for one copy each: float32 [6, B, T, 2, 1] and int64 [3, ...].

    A packed address is an int64. Its lowest byte is the fraction of x, the next one that of y, and the rest is the
    index in the flattened atlas of the top left one of the four pixels that are interpolated.

    Args:
        tiles: The result of `Tiles.stack`.
        image_sizes: Height and width [N, 2] of each image in the atlas, which has the pad value around each.
        pixel_offsets: The index [N] of each image's first pixel in the flattened atlas.
        atlas_width: The number of pixels in a row of the atlas.
    """
    starts, steps = tiles.compute_source_grid()
    first_corners = tiles.source_boxes[..., :2]
    second_corners = tiles.source_boxes[..., 2:]
    is_cropped = tiles.is_cropped[..., None]
    lower_bounds = np.where(is_cropped, np.minimum(first_corners, second_corners), -1)
    image_extents = image_sizes[tiles.image_indices, ::-1]
    upper_bounds = np.where(is_cropped, np.maximum(first_corners, second_corners) - 1, image_extents)
    source_values = np.stack([starts, steps, lower_bounds, upper_bounds]) * 2**FRACTION_BITS
    starts, steps, lower_bounds, upper_bounds = tiles.swap_axes(source_values)
    first_pixels = tiles.destination_boxes[..., :2]
    last_pixels = tiles.destination_boxes[..., 2:] - 1
    float_fields = [first_pixels, last_pixels, starts - steps * first_pixels, steps, lower_bounds, upper_bounds]

    address_offsets = pixel_offsets[tiles.image_indices, None] * (1, 0) << 2 * FRACTION_BITS
    pixel_strides = tiles.swap_axes(np.array([1, atlas_width], np.int64) << 2 * FRACTION_BITS)
    fraction_strides = tiles.swap_axes(np.array([1, 2**FRACTION_BITS]))
    integer_fields = [address_offsets, pixel_strides, fraction_strides]
    return np.array(float_fields, np.float32)[..., None], np.array(integer_fields, np.int64)[..., None]


def render_images(
    atlas: Tensor, maps: AxisMaps, color_gains: Tensor | None, hsv_gains: Tensor | None, size: tuple[int, int]
) -> Tensor:
    """Return uint8 RGB images [B, 3, H, W], in the channels-last format.

    Args:
        atlas: The source images, as int32 [rows, columns] whose first three bytes are red, green and blue.
        maps: The geometry of the tiles.
        color_gains: float16 [2, B, T], as in `Tiles`. None skips them.
        hsv_gains: float16 [3, B, 1, 1]. None skips them.
        size: H and W.
    """
    tile_indices, addresses = _compute_addresses(maps, size)
    planes = _interpolate_pixels(atlas, addresses)
    if color_gains is not None:
        channel_gains, sum_gains = (
            gains.gather(1, tile_indices.flatten(1)).view_as(tile_indices) for gains in color_gains
        )
        planes = torch.addcmul(planes.sum(0).mul_(sum_gains), planes, channel_gains).clamp_(0, 255)
    if hsv_gains is not None:
        planes = _apply_hsv_gains(planes, hsv_gains)
    return planes.round_().permute(1, 0, 2, 3).to(torch.uint8, memory_format=torch.channels_last)


def _compute_addresses(maps: AxisMaps, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Return each destination pixel's tile index and packed source address, both int64 [B, H, W]."""
    height, width = size
    device = maps.origins.device
    pixels = torch.arange(max(size), dtype=torch.float32, device=device)
    is_covered = (pixels.clamp(maps.first_pixels, maps.last_pixels) == pixels) & (maps.first_pixels <= maps.last_pixels)
    # Tiles are disjoint, so at most one term of this sum is not 0. Small integers are exact in TF32 too.
    tile_numbers = torch.arange(maps.origins.shape[1], dtype=torch.float32, device=device)[:, None]
    tile_indices = torch.bmm(is_covered[:, :, 1, :height].mT.float(), is_covered[:, :, 0, :width] * tile_numbers).long()

    positions = torch.addcmul(maps.origins, maps.steps, pixels).clamp_(maps.lower_bounds, maps.upper_bounds)
    positions = positions.round_().int()
    terms = torch.addcmul(maps.address_offsets, positions >> FRACTION_BITS, maps.pixel_strides)
    terms.addcmul_(positions & (2**FRACTION_BITS - 1), maps.fraction_strides)
    addresses = terms[:, :, 0, :width].gather(1, tile_indices)
    return tile_indices, addresses.add_(terms[:, :, 1, :height].mT.gather(2, tile_indices))


def _interpolate_pixels(atlas: Tensor, addresses: Tensor) -> Tensor:
    """Sample `atlas` bilinearly at packed `addresses` [B, H, W], and return float16 planes [3, B, H, W]."""
    fractions = _get_byte_planes(addresses, 2).to(torch.float16, memory_format=torch.contiguous_format)
    x_fractions, y_fractions = fractions.mul_(2**-FRACTION_BITS)
    bottom_right = x_fractions * y_fractions
    top_right = x_fractions - bottom_right
    bottom_left = y_fractions - bottom_right
    top_left = (1 - x_fractions).sub_(bottom_left)

    pixel_indices = addresses >> 2 * FRACTION_BITS
    atlas_width = atlas.shape[1]
    planes = top_left.new_zeros(3, *addresses.shape)
    for shift, weights in {0: top_left, 1: top_right, atlas_width: bottom_left, atlas_width + 1: bottom_right}.items():
        planes.addcmul_(_get_byte_planes(atlas.view(-1)[shift:][pixel_indices], 3), weights)
    return planes


def _get_byte_planes(values: Tensor, count: int) -> Tensor:
    """Return a uint8 view [count, ...] of the lowest `count` bytes of integer `values`, which are little-endian."""
    return values.view(torch.uint8).unflatten(-1, (-1, values.element_size()))[..., :count].movedim(-1, 0)


def _apply_hsv_gains(planes: Tensor, hsv_gains: Tensor) -> Tensor:
    """Multiply the hue, saturation and value of RGB `planes` [3, B, H, W] in 0..255, which are overwritten."""
    hue_gain, saturation_gain, value_gain = hsv_gains
    red, green, blue = planes
    value = planes.amax(0)
    chroma = value - planes.amin(0)
    hue = torch.where(value == green, (blue - red).add_(chroma, alpha=2), (red - green).add_(chroma, alpha=4))
    hue = torch.where(value == red, green - blue, hue).div_(chroma.clamp(min=MIN_DIVISOR))  # in units of 60 degrees
    hue.remainder_(6).mul_(hue_gain).remainder_(6)
    saturation = chroma.div_(value.clamp(min=MIN_DIVISOR)).mul_(saturation_gain).clamp_(max=1)
    highest = value.mul_(value_gain).clamp_(max=255)
    lowest = torch.addcmul(highest, highest, saturation, value=-1)

    # A channel is constant within 60 degrees of its center, and changes linearly over the next 60.
    ramps = [(hue - center).abs_().sub_(1).clamp_(0, 1) for center in HUE_CENTERS]
    return torch.stack([lowest.lerp(highest, ramps[0]), *(highest.lerp(lowest, ramp) for ramp in ramps[1:])])
