"""RT-DETR's loss."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from xraydet.modeling.assigners import UNMATCHED
from xraydet.modeling.box_losses import compute_masked_box_loss
from xraydet.ops.boxes import box_cxcywh_to_xyxy, box_xyxy_to_cxcywh, compute_iou
from xraydet.registry import CRITERIA
from xraydet.structures import Targets


class QueryPredictions(NamedTuple):
    """The predictions of Q queries at each of L layers."""

    logits: Tensor  # [L, B, Q, K]
    boxes: Tensor  # [L, B, Q, 4] normalized cxcywh


@CRITERIA.register("rtdetr", capture_safe=True)
class RTDETRCriterion(nn.Module):
    """An IoU-aware class loss on every query, and an L1 loss and `box_loss` on the matched ones.

    Args:
        box_loss: The IoU-based loss.
        matchability: Use DEIM's matchability-aware loss, which also learns from poor matches, and not varifocal loss.
        varifocal_alpha: The weight of the negatives in the varifocal loss.
        varifocal_gamma: The exponent of their scores.
        matchability_gamma: The exponent of the IoU and of the negatives' scores in the matchability-aware loss.
    """

    def __init__(
        self,
        box_loss: nn.Module,
        matchability: bool,
        *,
        varifocal_alpha: NonNegativeFloat = 0.75,
        varifocal_gamma: NonNegativeFloat = 2.0,
        matchability_gamma: PositiveFloat = 1.5,
    ) -> None:
        super().__init__()
        self.box_loss = box_loss
        self.matchability = matchability
        self.varifocal_alpha = varifocal_alpha
        self.varifocal_gamma = varifocal_gamma
        self.matchability_gamma = matchability_gamma

    def forward(
        self, predictions: QueryPredictions, targets: Targets, matches: Tensor, query_mask: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return the sums `class`, `l1` and `box` of each layer, [L]. The head divides them by the number of targets.

        Args:
            predictions: Those of L layers.
            targets: Padded to M per image, with normalized xyxy boxes.
            matches: [L, B, M] each target's query index, or UNMATCHED. All other queries are background.
            query_mask: [Q] bool, false for queries that are padding. By default there are none.
        """
        logits, boxes = predictions
        is_matched = matches != UNMATCHED
        query_indices = matches.clamp(min=0)
        matched_cxcywh = boxes.take_along_dim(query_indices[..., None], 2)
        matched_xyxy = box_cxcywh_to_xyxy(matched_cxcywh)
        l1_losses = (matched_cxcywh - box_xyxy_to_cxcywh(targets.boxes)).abs().sum(-1) * is_matched
        box_losses = compute_masked_box_loss(self.box_loss, matched_xyxy, targets.boxes, is_matched)

        logit_indices = query_indices * logits.shape[-1] + targets.labels
        matched_ious = compute_iou(matched_xyxy.detach(), targets.boxes) * is_matched
        zeros = torch.zeros_like(logits).flatten(2)
        ious = zeros.scatter_add(2, logit_indices, matched_ious).view_as(logits)
        is_positive = zeros.scatter_add(2, logit_indices, is_matched.float()).view_as(logits) > 0
        class_losses = self.compute_class_losses(logits, ious, is_positive)
        if query_mask is not None:
            class_losses = class_losses * query_mask[:, None]
        return {"class": class_losses.sum((1, 2, 3)), "l1": l1_losses.sum((1, 2)), "box": box_losses.sum((1, 2))}

    def compute_class_losses(self, logits: Tensor, ious: Tensor, is_positive: Tensor) -> Tensor:
        """Return the loss of each logit. All are [L, B, Q, K], and `ious` is 0 where `is_positive` is false."""
        scores = logits.detach().sigmoid()
        if self.matchability:
            soft_labels = ious.pow(self.matchability_gamma)
            weights = torch.where(is_positive, 1.0, scores.pow(self.matchability_gamma))
        else:
            soft_labels = ious
            weights = torch.where(is_positive, ious, self.varifocal_alpha * scores.pow(self.varifocal_gamma))
        return F.binary_cross_entropy_with_logits(logits, soft_labels, weights, reduction="none")
