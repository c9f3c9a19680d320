"""The false positives that a model has produced on its training images."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np


class HardNegativePool:
    """N mined false positives, which `CropMosaic` samples windows from.

    Args:
        table: [N, 6] rows of image index, x1, y1, x2, y2 and score, as checkpoints store them. By default N is 0.

    Attributes:
        image_indices: [N] indices into the training split.
        boxes: xyxy [N, 4] in the pixels of the resized image.
        scores: [N] sampling weights.
    """

    def __init__(self, table: np.ndarray | None = None) -> None:
        self.table = np.zeros((0, 6)) if table is None else table
        self.image_indices = self.table[:, 0].astype(int)
        self.boxes = self.table[:, 1:5]
        self.scores = self.table[:, 5]
        self._cumulative_scores = self.scores.cumsum()

    @classmethod
    def from_arrays(cls, image_indices: np.ndarray, boxes: np.ndarray, scores: np.ndarray) -> HardNegativePool:
        return cls(np.c_[image_indices, boxes, scores])

    @classmethod
    def concatenate(cls, pools: Iterable[HardNegativePool]) -> HardNegativePool:
        """Merge `pools`, sorted by image index so that the result does not depend on which rank mined an image."""
        merged = cls(np.concatenate([cls().table, *(pool.table for pool in pools)]))
        return merged.select(np.argsort(merged.image_indices, kind="stable"))

    def __len__(self) -> int:
        return len(self.table)

    def select(self, indices: np.ndarray) -> HardNegativePool:
        """Return the entries at `indices`, which are integers or a bool mask."""
        return HardNegativePool(self.table[indices])

    def sample(self, count: int, rng: np.random.Generator) -> HardNegativePool:
        """Draw `count` entries with replacement, with probabilities proportional to their scores."""
        total_score = self._cumulative_scores[-1]
        return self.select(self._cumulative_scores.searchsorted(rng.random(count) * total_score))
