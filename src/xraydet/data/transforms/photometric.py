"""Built-in registered transforms. They change pixel values, move nothing, and do not modify their input."""

import math
from dataclasses import dataclass
from typing import Annotated

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from xraydet.config.base import DEFAULT_PAD_VALUE, Fraction, GrayLevel
from xraydet.data.transforms.pixel_transform import PixelTransform
from xraydet.registry import TRANSFORMS

BLUR_RADIUS_SIGMAS = 3


@TRANSFORMS.register("cutout")
@dataclass(frozen=True, kw_only=True)
class Cutout(PixelTransform):
    """Fill random rectangles with a constant gray, and drop the boxes that they mostly cover.

    Args:
        probability: Probability that an image is transformed.
        count: Number of rectangles.
        max_size: Maximum width and height of a rectangle, as a fraction of the image's.
        fill: Gray level of the rectangles.
        min_visibility: A box is dropped if less than this fraction of its pixels remains visible.
    """

    probability: Fraction = 0.5
    count: Annotated[int, Field(ge=1, le=1000)] = 4
    max_size: Annotated[float, Field(gt=0, le=1)] = 0.2
    fill: GrayLevel = DEFAULT_PAD_VALUE
    min_visibility: Fraction = 0.4

    def sample_params(self, image_size: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        """Return the rectangles as integer xyxy boxes [count, 4]."""
        sizes = np.ceil(rng.uniform(0, self.max_size, (self.count, 2)) * image_size).astype(int)
        origins = rng.integers(image_size - sizes, endpoint=True)[:, ::-1]
        return np.concatenate([origins, origins + sizes[:, ::-1]], 1)

    def select_boxes(self, boxes: np.ndarray, params: np.ndarray) -> np.ndarray:
        visibility = []
        for x1, y1, x2, y2 in np.c_[np.floor(boxes[:, :2]), np.ceil(boxes[:, 2:])].astype(int).tolist():
            is_visible = np.ones((y2 - y1, x2 - x1), bool)
            _fill_rectangles(is_visible, np.maximum(params - (x1, y1, x1, y1), 0), 0)
            visibility.append(np.count_nonzero(is_visible) / is_visible.size)
        return np.array(visibility) >= self.min_visibility

    def transform_image(self, image: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return _fill_rectangles(image.copy(), params, self.fill)

    def transform_batch(self, images: Tensor, params: Tensor, generator: torch.Generator) -> Tensor:
        height, width = images.shape[2:]
        pixels = torch.arange(max(height, width), device=images.device)
        is_covered = ((pixels >= params[..., :2, None]) & (pixels < params[..., 2:, None])).float()  # [B, count, 2, L]
        rectangle_counts = is_covered[:, :, 1, :height].mT @ is_covered[:, :, 0, :width]
        return images.masked_fill_(rectangle_counts[:, None] > 0, self.fill)


@TRANSFORMS.register("gaussian_noise")
@dataclass(frozen=True, kw_only=True)
class GaussianNoise(PixelTransform):
    """Add zero-mean Gaussian noise. All channels of a pixel get the same value, since the hue encodes the material.

    Args:
        probability: Probability that an image is transformed.
        max_sigma: The standard deviation is drawn uniformly from 0 to this many gray levels.
    """

    probability: Fraction = 0.5
    max_sigma: Annotated[float, Field(gt=0, le=255)] = 8.0

    def sample_params(self, image_size: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        """Return the standard deviation."""
        return np.array(rng.uniform(0, self.max_sigma))

    def transform_image(self, image: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        noise = float(params) * rng.standard_normal(image.shape[:2], np.float32)
        return cv2.add(image, cv2.merge([noise] * 3), dtype=cv2.CV_8U)

    def transform_batch(self, images: Tensor, params: Tensor, generator: torch.Generator) -> Tensor:
        noise = torch.randn(images[:, :1].shape, generator=generator, device=images.device)
        return images.addcmul_(noise, params[:, None, None, None])


@TRANSFORMS.register("gaussian_blur")
@dataclass(frozen=True, kw_only=True)
class GaussianBlur(PixelTransform):
    """Blur the image with a Gaussian kernel.

    Args:
        probability: Probability that an image is transformed.
        max_sigma: The standard deviation is drawn uniformly from 0.1 to this many pixels.
    """

    probability: Fraction = 0.5
    max_sigma: Annotated[float, Field(ge=0.1, le=20)] = 1.5

    def sample_params(self, image_size: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        """Return the standard deviation."""
        return np.array(rng.uniform(0.1, self.max_sigma))

    def transform_image(self, image: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return cv2.GaussianBlur(image, (0, 0), float(params))

    def transform_batch(self, images: Tensor, params: Tensor, generator: torch.Generator) -> Tensor:
        radius = math.ceil(BLUR_RADIUS_SIGMAS * self.max_sigma)
        distances = torch.arange(-radius, radius + 1, device=images.device)
        kernels = (-0.5 * (distances / params[:, None]) ** 2).softmax(1).repeat_interleave(3, 0)[:, None, None]
        planes = F.pad(images.flatten(0, 1)[None], [radius] * 4, mode="reflect")
        planes = F.conv2d(planes, kernels, groups=len(kernels))
        return F.conv2d(planes, kernels.mT, groups=len(kernels)).reshape(images.shape)


@TRANSFORMS.register("gamma")
@dataclass(frozen=True, kw_only=True)
class RandomGamma(PixelTransform):
    """Raise the normalized pixel values to a random power. Black and white are unchanged.

    If pixel values are transmissions, this scales the thickness of every object by that power (Beer-Lambert law).

    Args:
        probability: Probability that an image is transformed.
        max_gamma: The exponent is drawn log-uniformly from 1 / `max_gamma` to `max_gamma`.
    """

    probability: Fraction = 0.5
    max_gamma: Annotated[float, Field(ge=1, le=10)] = 1.5

    def sample_params(self, image_size: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        """Return the exponent."""
        return np.array(self.max_gamma ** rng.uniform(-1, 1))

    def transform_image(self, image: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return cv2.LUT(image, (255 * np.linspace(0, 1, 256) ** float(params)).round().astype(np.uint8))

    def transform_batch(self, images: Tensor, params: Tensor, generator: torch.Generator) -> Tensor:
        return images.div_(255).pow_(params[:, None, None, None]).mul_(255)


def _fill_rectangles(array: np.ndarray, rectangles: np.ndarray, value: int) -> np.ndarray:
    """Set the non-negative xyxy `rectangles` [N, 4] of `array` [H, W, ...] to `value`, and return `array`."""
    for x1, y1, x2, y2 in rectangles.tolist():
        array[y1:y2, x1:x2] = value
    return array
