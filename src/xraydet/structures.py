"""Data structures that components exchange.

Boxes are float32 xyxy in pixels. Labels are int64 class indices from 0 to K - 1, where K is the number of classes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MIN_PADDED_TARGET_COUNT = 4


class FeatureShape(NamedTuple):
    """The shape of one feature level that a stage outputs. The next stage is built from these.

    Attributes:
        channels: Number of channels.
        stride: Number of input pixels per feature location, along each axis.
    """

    channels: int
    stride: int


@dataclass(frozen=True)
class ResizePadTransform:
    """The mapping from an original image to the network input: `input = original * scale + offset`.

    Attributes:
        original_size: Height and width of the original image.
        scale: Resize factors along x and y.
        offset: Position (x, y) of the image's top left corner in the network input, in pixels.
    """

    original_size: tuple[int, int]
    scale: tuple[float, float] = (1.0, 1.0)
    offset: tuple[float, float] = (0.0, 0.0)

    def invert_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Map boxes [N, 4] from the network input to the original image, and clip them to it."""
        height, width = self.original_size
        original_boxes = (boxes - (*self.offset, *self.offset)) / (*self.scale, *self.scale)
        return original_boxes.clip(0, (width, height, width, height)).astype(np.float32)


@dataclass(frozen=True)
class GroundTruth:
    """The annotations of one image. N may be 0.

    Attributes:
        boxes: [N, 4].
        labels: [N].
        crowd: bool [N]. True marks a region that training and evaluation ignore.
    """

    boxes: np.ndarray
    labels: np.ndarray
    crowd: np.ndarray


@dataclass(frozen=True)
class Sample:
    """One training image with its annotations.

    Attributes:
        image: uint8 RGB [H, W, 3].
        boxes: [N, 4].
        labels: [N].
    """

    image: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray


class Targets(NamedTuple):
    """The annotations of a batch, padded with zeros to M per image. The valid entries of each row come first.

    Attributes:
        boxes: [B, M, 4].
        labels: [B, M].
        valid: bool [B, M]. False marks padding.
    """

    boxes: Tensor
    labels: Tensor
    valid: Tensor

    @classmethod
    def collate(cls, boxes: Sequence[np.ndarray], labels: Sequence[np.ndarray]) -> Targets:
        """Pad and stack the annotations of B images.

        M is a power of two, and at least 4, so that a compiled training step sees few distinct shapes.

        Args:
            boxes: One [N, 4] array for each image.
            labels: One [N] array for each image.
        """
        annotation_counts = np.array([len(image_labels) for image_labels in labels])
        min_length = max(int(annotation_counts.max()), MIN_PADDED_TARGET_COUNT)
        padded_length = 2 ** (min_length - 1).bit_length()
        valid = np.arange(padded_length) < annotation_counts[:, None]
        padded_boxes = np.zeros((*valid.shape, 4), np.float32)
        padded_boxes[valid] = np.concatenate(boxes)
        padded_labels = np.zeros(valid.shape, np.int64)
        padded_labels[valid] = np.concatenate(labels)
        return cls(torch.from_numpy(padded_boxes), torch.from_numpy(padded_labels), torch.from_numpy(valid))

    def pad_to_length(self, length: int) -> Targets:
        """Return a copy with M = `length`, which must be at least the current M."""
        batch_size, current_length = self.valid.shape

        def append_padding(tensor: Tensor) -> Tensor:
            padding = tensor.new_zeros(batch_size, length - current_length, *tensor.shape[2:])
            return torch.cat([tensor, padding], dim=1)

        return Targets(append_padding(self.boxes), append_padding(self.labels), append_padding(self.valid))


class Batch(NamedTuple):
    """The input of one training step.

    Attributes:
        images: uint8 RGB [B, 3, H, W]. The model normalizes them on its device.
        targets: Their annotations.
        files: Names of the image files, for error messages.
    """

    images: Tensor
    targets: Targets
    files: Sequence[str] = ()

    def to(self, device: torch.device) -> Batch:
        """Return the batch on `device`. The copy is non-blocking."""
        targets = Targets(*(tensor.to(device, non_blocking=True) for tensor in self.targets))
        return Batch(self.images.to(device, non_blocking=True), targets, self.files)


class Candidates(NamedTuple):
    """All N boxes that a head predicts for each image, before score thresholds and NMS.

    Attributes:
        boxes: [B, N, 4], in pixels of the network input.
        scores: Class probabilities [B, N, K].
    """

    boxes: Tensor
    scores: Tensor


@dataclass(frozen=True)
class Detections:
    """The detections of one image, sorted by descending score.

    Attributes:
        boxes: [N, 4], in pixels of the original image.
        scores: [N], from 0 to 1.
        labels: [N].
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    @classmethod
    def create_empty(cls) -> Detections:
        return cls(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int64))

    def __len__(self) -> int:
        return len(self.scores)

    def select(self, index: np.ndarray | slice) -> Detections:
        """Return the detections at `index`, which is a boolean mask, an array of indices or a slice."""
        return Detections(self.boxes[index], self.scores[index], self.labels[index])

    def get_max_score_per_class(self, num_classes: int) -> np.ndarray:
        """Return the highest score of each class as float64 [K]. A class without detections has 0."""
        max_scores = np.zeros(num_classes)
        np.maximum.at(max_scores, self.labels, self.scores)
        return max_scores

    def filter_by_score(self, thresholds: Sequence[float]) -> Detections:
        """Return the detections whose score is at least `thresholds[label]`."""
        return self.select(self.scores >= np.asarray(thresholds)[self.labels])


def stack_images(images: Sequence[np.ndarray]) -> Tensor:
    """Stack [H, W, 3] arrays into one [B, 3, H, W] tensor. It is channels-last, which avoids a second copy."""
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
