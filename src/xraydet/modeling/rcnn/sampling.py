"""Matching anchors or proposals to targets by IoU, and drawing a fixed number of them for the loss."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from xraydet.errors import UserError
from xraydet.ops.boxes import compute_iou
from xraydet.structures import Targets


class Samples(NamedTuple):
    """S of the N reference boxes of each image. All tensors are [B, S].

    Attributes:
        indices: Into the reference boxes.
        target_indices: Into the targets. They are meaningful for positive samples only.
        is_positive: Whether a sample is matched to a target.
        valid: False marks padding, in an image that has fewer than S eligible boxes.
    """

    indices: Tensor
    target_indices: Tensor
    is_positive: Tensor
    valid: Tensor


@dataclass(frozen=True)
class BoxSampler:
    """Draws positive and negative reference boxes uniformly, from the global RNG.

    Attributes:
        count: The number of samples for each image.
        positive_fraction: The largest fraction of them that is positive.
        positive_iou: A box is positive if its IoU with a target is at least this.
        negative_iou: A box is negative if its IoU with every target is less than this. The rest is ignored.
        include_best: Whether the boxes with a target's highest IoU are positive even below `positive_iou`.
    """

    count: int
    positive_fraction: float
    positive_iou: float
    negative_iou: float
    include_best: bool = False

    def __post_init__(self) -> None:
        if self.negative_iou > self.positive_iou:
            raise UserError(f"negative_iou={self.negative_iou} must not exceed positive_iou={self.positive_iou}.")

    @torch.no_grad()
    def draw_samples(self, boxes: Tensor, targets: Targets, valid: Tensor | None = None) -> Samples:
        """Sample the reference `boxes` [B or 1, N, 4] where `valid` [B, N] is true, or all of them if it is None."""
        iou = compute_iou(targets.boxes[:, :, None], boxes[:, None]).mul_(targets.valid[..., None])  # [B, M, N]
        best_iou, target_indices = iou.max(1)
        is_positive = best_iou >= self.positive_iou
        if self.include_best:
            best_target_iou = iou.amax(2, keepdim=True)
            is_positive |= (iou == best_target_iou.where(best_target_iou > 0, -1)).any(1)
        is_negative = (best_iou < self.negative_iou) & ~is_positive
        if valid is not None:
            is_positive &= valid
            is_negative &= valid

        # The highest random keys are a uniform sample. The chosen positives then outrank all negatives.
        keys = torch.rand_like(best_iou)
        max_positive_count = min(int(self.count * self.positive_fraction), keys.shape[1])
        positive_indices = keys.where(is_positive, -1).topk(max_positive_count).indices
        is_chosen = torch.zeros_like(is_positive).scatter_(1, positive_indices, True) & is_positive
        priorities = keys.where(is_negative, -1).masked_fill_(is_chosen, 2)
        priorities, indices = priorities.topk(min(self.count, keys.shape[1]))
        return Samples(indices, target_indices.gather(1, indices), priorities > 1, priorities >= 0)
