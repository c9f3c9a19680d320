"""Contrastive denoising: additional training queries, which are noisy copies of the targets.

If an image of the batch has at most m targets, there are max(1, budget // m) groups of m positive and m negative
queries. To keep the shapes fixed and m on the device, the groups fill a constant number of slots. The unused slots
are masked out of the attention and the loss.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from xraydet.modeling.assigners import UNMATCHED
from xraydet.ops.boxes import box_xyxy_to_cxcywh
from xraydet.structures import Targets


class DenoisingQueries(NamedTuple):
    """S slots of denoising queries."""

    labels: Tensor  # [B, S] with noise
    boxes: Tensor  # [B, S, 4] with noise, as normalized cxcywh
    targets: Targets  # [B, S] the target that each slot copies; not valid where an image has fewer than m
    is_positive: Tensor  # [S] bool
    group_indices: Tensor  # [S]
    is_used: Tensor  # [S] bool
    group_count: Tensor  # scalar

    def build_matches(self) -> Tensor:
        """Return [B, S]: a positive slot is matched with its own target, and the others are UNMATCHED."""
        slot_indices = torch.arange(len(self.group_indices), device=self.group_indices.device)
        return torch.where(self.targets.valid & self.is_positive, slot_indices, UNMATCHED)

    def build_attention_mask(self, num_queries: int) -> Tensor:
        """Return the mask for the slots and then `num_queries` matching queries. Only its group attends to a slot."""
        group_indices = torch.cat([self.group_indices, self.group_indices.new_full((num_queries,), -1)])
        return (group_indices[:, None] != group_indices) & (group_indices >= 0)


def build_denoising_queries(
    targets: Targets, *, num_classes: int, budget: int, label_noise: float, box_noise: float
) -> DenoisingQueries:
    """Return noisy copies of `targets`, whose boxes are normalized xyxy.

    Args:
        targets: Padded to M per image.
        num_classes: The number of classes from which a noisy label is drawn.
        budget: The number of positive queries per image, unless an image has more targets than that.
        label_noise: The probability that a label is drawn again.
        box_noise: In half box sizes, a positive's corners move by up to this, and a negative's by 1 to 2 times this.
    """
    max_target_count = targets.valid.sum(1).max()
    positives_per_group = max_target_count.clamp(min=1)
    group_count = (budget // positives_per_group).clamp(min=1)
    slot_indices = torch.arange(2 * max(budget, targets.valid.shape[1]), device=max_target_count.device)
    group_indices = slot_indices // (2 * positives_per_group)
    is_positive = slot_indices % (2 * positives_per_group) < positives_per_group
    is_used = (group_indices < group_count) & (max_target_count > 0)
    target_indices = slot_indices % positives_per_group
    slot_targets = Targets(
        targets.boxes[:, target_indices], targets.labels[:, target_indices], targets.valid[:, target_indices] & is_used
    )

    is_relabeled = torch.rand_like(slot_targets.labels, dtype=torch.float32) < label_noise
    labels = torch.where(is_relabeled, torch.randint_like(slot_targets.labels, num_classes), slot_targets.labels)

    half_sizes = box_xyxy_to_cxcywh(slot_targets.boxes)[..., 2:].tile(2) / 2
    magnitudes = box_noise * (torch.rand_like(slot_targets.boxes) + ~is_positive[:, None])
    signs = torch.randint_like(slot_targets.boxes, 2) * 2 - 1
    boxes = box_xyxy_to_cxcywh((slot_targets.boxes + signs * magnitudes * half_sizes).clamp(0, 1))
    return DenoisingQueries(labels, boxes, slot_targets, is_positive, group_indices, is_used, group_count)
