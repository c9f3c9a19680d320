"""Task-aligned assignment (Feng et al., 2021), as YOLO11 uses it."""

from typing import NamedTuple

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from xraydet.ops.boxes import compute_ciou
from xraydet.registry import ASSIGNERS
from xraydet.structures import Targets

SPARSE_DEVICE_TYPES = ("cpu",)
"""These devices score only the few anchors inside each target. Selecting those would synchronize a GPU."""


class Assignment(NamedTuple):
    """S pairs of an anchor and a target for each image. S is fixed, so that the loss needs no boolean indexing.

    Attributes:
        anchor_indices: [B, S] int64. An anchor that is in no pair is background.
        target_indices: [B, S] int64.
        weights: [B, S] float32 in [0, 1], and 0 for a pair that is padding. The weight scales the pair's box loss, and
            is the soft label of the target's class. The weights of a repeated pair add up.
    """

    anchor_indices: Tensor
    target_indices: Tensor
    weights: Tensor


@ASSIGNERS.register("task_aligned", capture_safe=True)
class TaskAlignedAssigner(nn.Module):
    """Gives each target the anchors inside its box with the highest alignment, `score ** alpha * CIoU ** beta`.

    Args:
        top_k: The number of anchors per target.
        alpha: The exponent of the class score.
        beta: The exponent of the overlap.
        min_side: A target that is thinner than this many pixels also gets the anchors that it would contain at this
            width or height. The papers' YOLOs have 0, and learn nothing from a box that lies between the anchors.
    """

    def __init__(
        self,
        *,
        top_k: PositiveInt = 10,
        alpha: NonNegativeFloat = 0.5,
        beta: PositiveFloat = 6.0,
        min_side: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__()
        self.top_k = top_k
        self.alpha = alpha
        self.beta = beta
        self.min_side = min_side

    def forward(
        self, logits: Tensor, boxes: Tensor, anchor_points: Tensor, anchor_strides: Tensor, targets: Targets
    ) -> Assignment:
        """Assign A anchors to M targets per image. Coordinates are in pixels.

        Args:
            logits: [B, A, K] predicted class logits.
            boxes: [B, A, 4] predicted xyxy boxes.
            anchor_points: [A, 2] x and y.
            anchor_strides: [A, 1] the stride of each anchor's level.
            targets: Padded to M per image.
        """
        overlaps, alignments = self._compute_alignments(logits, boxes, anchor_points, targets)
        anchor_count = len(anchor_points)
        top_alignments, anchor_indices = alignments.topk(min(self.top_k, anchor_count))
        _, target_count, top_k = anchor_indices.shape
        anchor_indices = anchor_indices.flatten(1)
        target_indices = torch.arange(target_count, device=logits.device).repeat_interleave(top_k)
        is_positive = (top_alignments > 0).flatten(1).float()

        # An anchor that several targets select goes to the target that its box overlaps most.
        selection_counts = torch.zeros_like(logits[..., 0]).scatter_add(1, anchor_indices, is_positive)
        selection_counts = selection_counts.gather(1, anchor_indices)
        best_target_indices = overlaps.take_along_dim(anchor_indices[:, None], 2).argmax(1)
        target_indices = torch.where(selection_counts > 1, best_target_indices, target_indices)

        def compute_max_per_target(pair_values: Tensor) -> Tensor:
            maxima = torch.zeros_like(top_alignments[..., 0]).scatter_reduce(1, target_indices, pair_values, "amax")
            return maxima.gather(1, target_indices)

        pair_indices = target_indices * anchor_count + anchor_indices
        pair_alignments = alignments.flatten(1).gather(1, pair_indices) * is_positive
        pair_overlaps = overlaps.flatten(1).gather(1, pair_indices) * is_positive
        soft_labels = pair_alignments * compute_max_per_target(pair_overlaps)
        soft_labels = soft_labels / (compute_max_per_target(pair_alignments) + 1e-9)
        return Assignment(anchor_indices, target_indices, soft_labels / selection_counts.clamp(min=1))

    def _compute_alignments(
        self, logits: Tensor, boxes: Tensor, anchor_points: Tensor, targets: Targets
    ) -> tuple[Tensor, Tensor]:
        """Return the CIoU and the alignment [B, M, A]. Both are 0 for an anchor outside the target, and for padding."""
        x, y = anchor_points.T.contiguous()
        boxes = boxes.mT.contiguous().mT  # each coordinate is contiguous, so that the arithmetic vectorizes
        x1, y1, x2, y2 = self._widen_thin_boxes(targets)[:, :, None].unbind(-1)
        margin_x = (x - x1).minimum(x2 - x)
        margin_y = (y - y1).minimum(y2 - y)
        is_inside = margin_x.minimum(margin_y).sign().relu()
        score_factors = logits.mT.contiguous().sigmoid().pow(self.alpha)
        score_factors = score_factors[torch.arange(len(logits), device=logits.device)[:, None], targets.labels]
        if boxes.device.type not in SPARSE_DEVICE_TYPES or torch.compiler.is_compiling():
            return self._score_pairs(targets.boxes[:, :, None], boxes[:, None], score_factors, is_inside)

        image_indices, target_indices, anchor_indices = pair_indices = is_inside.nonzero(as_tuple=True)
        target_boxes = targets.boxes[image_indices, target_indices]
        pair_terms = self._score_pairs(target_boxes, boxes[image_indices, anchor_indices], score_factors[pair_indices])
        overlaps, alignments = (
            values.new_zeros(is_inside.shape).index_put_(pair_indices, values) for values in pair_terms
        )
        return overlaps, alignments

    def _score_pairs(
        self, target_boxes: Tensor, boxes: Tensor, score_factors: Tensor, is_inside: Tensor | float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Return the CIoU and the alignment [...] of pairs of xyxy boxes [..., 4]. All arguments broadcast."""
        overlaps = compute_ciou(target_boxes, boxes).clamp(min=0) * is_inside
        overlap_factors = overlaps.pow(self.beta / 2).square()  # `pow` has a fast path for 3, but not for 6
        return overlaps, score_factors * overlap_factors

    def _widen_thin_boxes(self, targets: Targets) -> Tensor:
        """Return the boxes [B, M, 4] with each side grown about its center to `min_side`. Padding stays empty."""
        if not self.min_side:
            return targets.boxes
        top_left, bottom_right = targets.boxes.chunk(2, -1)
        margins = (self.min_side - (bottom_right - top_left)).clamp(min=0) / 2 * targets.valid[..., None]
        return torch.cat([top_left - margins, bottom_right + margins], -1)
