"""YOLO11's loss."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xraydet.distributed import compute_loss_normalizer, get_world_size
from xraydet.modeling.assigners import Assignment
from xraydet.modeling.box_losses import compute_masked_box_loss
from xraydet.ops.dfl import decode_dfl_boxes
from xraydet.registry import CRITERIA
from xraydet.structures import Targets


class DenseOutput(NamedTuple):
    """The predictions of a dense head at the A anchors of all its levels."""

    logits: Tensor  # [B, A, K]
    distance_logits: Tensor  # [B, A, 4, num_bins] for the left, top, right and bottom side
    anchor_points: Tensor  # [A, 2] x and y in pixels
    anchor_strides: Tensor  # [A, 1]
    bins: Tensor  # [num_bins] the distance that each bin stands for, in strides

    def decode_boxes(self) -> Tensor:
        """Return float32 xyxy boxes [B, A, 4] in pixels."""
        return decode_dfl_boxes(self.distance_logits, self.anchor_points, self.anchor_strides, self.bins)


@CRITERIA.register("yolo", capture_safe=True)
class YOLOCriterion(nn.Module):
    """Binary cross-entropy at every anchor, and `box_loss` and distribution focal loss (DFL) at the assigned ones."""

    def __init__(self, box_loss: nn.Module) -> None:
        super().__init__()
        self.box_loss = box_loss

    def forward(self, output: DenseOutput, targets: Targets, assignment: Assignment) -> dict[str, Tensor]:
        """Return the scalars `box`, `class` and `dfl`, times the batch size, so that accumulated batches add up."""
        anchor_indices, target_indices, weights = assignment
        target_boxes = targets.boxes.take_along_dim(target_indices[..., None], 1)
        target_labels = targets.labels.gather(1, target_indices)
        distance_logits = output.distance_logits.take_along_dim(anchor_indices[..., None, None], 1).float()
        points = output.anchor_points[anchor_indices]
        strides = output.anchor_strides[anchor_indices]

        predicted_boxes = decode_dfl_boxes(distance_logits, points, strides, output.bins)
        box_losses = compute_masked_box_loss(self.box_loss, predicted_boxes, target_boxes, weights > 0)
        class_loss = self.compute_class_loss(output.logits.float(), anchor_indices, target_labels, weights)
        target_distances = torch.cat([points - target_boxes[..., :2], target_boxes[..., 2:] - points], -1) / strides
        dfl_losses = _compute_dfl(distance_logits, target_distances, output.bins)

        scale = len(output.logits) * get_world_size() / compute_loss_normalizer(weights.sum())
        return {
            "box": scale * (weights * box_losses).sum(),
            "class": scale * class_loss,
            "dfl": scale * (weights * dfl_losses).sum(),
        }

    def compute_class_loss(self, logits: Tensor, anchor_indices: Tensor, labels: Tensor, soft_labels: Tensor) -> Tensor:
        """Return the binary cross-entropy, summed over all `logits` [B, A, K].

        The label is `soft_labels` at the given `anchor_indices` and class `labels`, all [B, S], and 0 elsewhere.
        """
        # The loss of a logit x is softplus(x) - label * x, so no dense tensor of labels is needed.
        positive_logits = logits.flatten(1).gather(1, anchor_indices * logits.shape[-1] + labels)
        return F.softplus(logits).sum() - (soft_labels * positive_logits).sum()


def _compute_dfl(distance_logits: Tensor, target_distances: Tensor, bins: Tensor) -> Tensor:
    """Return the cross-entropy [B, S] with each distance's two nearest bins, averaged over the four sides."""
    target_distances = target_distances.clamp(0, len(bins) - 1.01)
    bin_weights = (1 - (target_distances[..., None] - bins).abs()).clamp(min=0)
    return -(bin_weights * distance_logits.log_softmax(-1)).sum(-1).mean(-1)
