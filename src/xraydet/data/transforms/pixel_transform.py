"""The base class of registered transforms that can run on the training device."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from xraydet.structures import Sample, stack_images


class PixelTransform(ABC):
    """A transform that changes pixel values and moves nothing, so that its parameters can be drawn without the pixels.

    Loader workers call `sample_params` and `select_boxes`. With `augment_on_device`, the training process then calls
    `transform_batch` on the device. Otherwise the workers call `transform_image`.

    Attributes:
        probability: Probability that an image is transformed.
    """

    probability: float = 1.0

    @abstractmethod
    def sample_params(self, image_size: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        """Draw the numbers that describe the change to one image of that height and width. Their shape is constant."""

    @abstractmethod
    def transform_batch(self, images: Tensor, params: Tensor, generator: torch.Generator) -> Tensor:
        """Return the transformed images, which are then rounded and clipped to 0..255.

        Args:
            images: float32 RGB [B, 3, H, W] in 0..255. They may be modified in place.
            params: float32 [B, ...], the stacked results of `sample_params`.
            generator: The source of random numbers per pixel. All three are on one device.
        """

    def select_boxes(self, boxes: np.ndarray, params: np.ndarray) -> np.ndarray:
        """Return a bool mask [N] of the xyxy `boxes` [N, 4] that remain targets. By default, all do."""
        return np.ones(len(boxes), bool)

    def transform_image(self, image: np.ndarray, params: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return one transformed uint8 RGB `image` [H, W, 3]. Override it if there is a faster way on a CPU."""
        generator = torch.Generator().manual_seed(int(rng.spawn(1)[0].integers(2**63)))  # does not advance `rng`
        batch_params = torch.tensor(params, dtype=torch.float32)[None]
        return self.transform_uint8_batch(stack_images([image]), batch_params, generator)[0].permute(1, 2, 0).numpy()

    def transform_uint8_batch(self, images: Tensor, params: Tensor, generator: torch.Generator) -> Tensor:
        """Call `transform_batch` for uint8 `images` [B, 3, H, W], and return uint8."""
        return self.transform_batch(images.float(), params, generator).round().clamp_(0, 255).to(torch.uint8)

    def sample_optional_params(self, image_size: tuple[int, int], rng: np.random.Generator) -> np.ndarray | None:
        """Return `sample_params` with the chance `probability`, and otherwise None."""
        return np.asarray(self.sample_params(image_size, rng)) if rng.random() < self.probability else None

    def __call__(self, sample: Sample, rng: np.random.Generator) -> Sample:
        params = self.sample_optional_params((sample.image.shape[0], sample.image.shape[1]), rng)
        if params is None:
            return sample
        keep = self.select_boxes(sample.boxes, params)
        return Sample(self.transform_image(sample.image, params, rng), sample.boxes[keep], sample.labels[keep])
