"""Box regression losses, for either head.

A loss is built as `Loss(**options)`. It is called with predicted and target xyxy boxes [..., 4], and returns the loss
[...] of each pair. The YOLO head passes pixels and the DETR head normalized coordinates, so a loss should not depend
on the scale. Pairs that only pad a batch consist of two equal boxes, and their loss is discarded.
"""

from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

from xraydet.distributed import all_reduce_sum
from xraydet.errors import UserError
from xraydet.ops.boxes import (
    EPS,
    box_cxcywh_to_xyxy,
    box_xyxy_to_cxcywh,
    compute_center_offset,
    compute_ciou,
    compute_distance_penalty,
    compute_enclosing_size,
    compute_giou,
    compute_iou,
)
from xraydet.registry import BOX_LOSSES, Spec


def compute_masked_box_loss(box_loss: nn.Module, predicted_boxes: Tensor, target_boxes: Tensor, mask: Tensor) -> Tensor:
    """Return `box_loss` [...] of the pairs of boxes [..., 4] where `mask` [...] is true, and 0 elsewhere.

    The other pairs are replaced by unit boxes first, since a loss may be NaN for the empty boxes that pad a batch.
    """
    unit_box = (torch.arange(4, device=mask.device) // 2).to(predicted_boxes.dtype)
    predicted_boxes = torch.where(mask[..., None], predicted_boxes, unit_box)
    target_boxes = torch.where(mask[..., None], target_boxes, unit_box)
    losses = box_loss(predicted_boxes, target_boxes)
    if losses.shape != mask.shape:
        raise UserError(
            f"The box loss {type(box_loss).__name__} must return one value for each pair of boxes, "
            f"with shape {list(mask.shape)}, but returns {list(losses.shape)}."
        )
    return torch.where(mask, losses, 0)


@BOX_LOSSES.register("iou", capture_safe=True)
class IoULoss(nn.Module):
    """1 - IoU."""

    def forward(self, predicted_boxes: Tensor, target_boxes: Tensor) -> Tensor:
        return 1 - compute_iou(predicted_boxes, target_boxes)


@BOX_LOSSES.register("giou", capture_safe=True)
class GIoULoss(nn.Module):
    """Generalized IoU loss (Rezatofighi et al., 2019), the default of the DETR head."""

    def forward(self, predicted_boxes: Tensor, target_boxes: Tensor) -> Tensor:
        return 1 - compute_giou(predicted_boxes, target_boxes)


@BOX_LOSSES.register("diou", capture_safe=True)
class DIoULoss(nn.Module):
    """Distance IoU loss (Zheng et al., 2020), which adds a penalty for the distance between the centers."""

    def forward(self, predicted_boxes: Tensor, target_boxes: Tensor) -> Tensor:
        return 1 - compute_iou(predicted_boxes, target_boxes) + compute_distance_penalty(predicted_boxes, target_boxes)


@BOX_LOSSES.register("ciou", capture_safe=True)
class CIoULoss(nn.Module):
    """Complete IoU loss (Zheng et al., 2020), the default of the YOLO head. It also penalizes the aspect ratio."""

    def forward(self, predicted_boxes: Tensor, target_boxes: Tensor) -> Tensor:
        return 1 - compute_ciou(predicted_boxes, target_boxes)


@BOX_LOSSES.register("eiou", capture_safe=True)
class EIoULoss(DIoULoss):
    """Efficient IoU loss (Zhang et al., 2022): DIoU with separate penalties for the width and the height."""

    def forward(self, predicted_boxes: Tensor, target_boxes: Tensor) -> Tensor:
        size_error = _compute_box_size(predicted_boxes) - _compute_box_size(target_boxes)
        enclosing_size = torch.stack(compute_enclosing_size(predicted_boxes, target_boxes), -1)
        size_penalty = (size_error / (enclosing_size + EPS)).square().sum(-1)
        return super().forward(predicted_boxes, target_boxes) + size_penalty


@BOX_LOSSES.register("siou", capture_safe=True)
class SIoULoss(nn.Module):
    """SCYLLA IoU loss (Gevorgyan, 2022), with an angle-aware distance cost and a shape cost of exponent `theta`."""

    def __init__(self, *, theta: Annotated[float, Field(ge=1)] = 4.0) -> None:
        super().__init__()
        self.theta = theta

    def forward(self, predicted_boxes: Tensor, target_boxes: Tensor) -> Tensor:
        offset = torch.stack(compute_center_offset(predicted_boxes, target_boxes), -1)
        enclosing_size = torch.stack(compute_enclosing_size(predicted_boxes, target_boxes), -1)
        # The paper's 1 - 2 sin(angle - pi / 4)^2 equals sin(2 angle), which needs no arcsine.
        offset_x, offset_y = offset.unbind(-1)
        angle_cost = 2 * (offset_x * offset_y).abs() / (offset.square().sum(-1) + EPS**2)
        relative_distance = (offset / (enclosing_size + EPS)).square()
        distance_cost = (1 - torch.exp((angle_cost[..., None] - 2) * relative_distance)).sum(-1)

        predicted_size = _compute_box_size(predicted_boxes)
        target_size = _compute_box_size(target_boxes)
        relative_size_error = (predicted_size - target_size).abs() / (predicted_size.maximum(target_size) + EPS)
        shape_cost = (1 - torch.exp(-relative_size_error)).pow(self.theta).sum(-1)
        return 1 - compute_iou(predicted_boxes, target_boxes) + (distance_cost + shape_cost) / 2


@BOX_LOSSES.register("wiou", capture_safe=True)
class WIoULoss(nn.Module):
    """Wise IoU loss (Tong et al., 2023).

    Version 1 scales the IoU loss by the distance between the centers. Versions 2 and 3 also weight each pair by its
    outlier degree, which is its IoU loss over the running mean of that loss.

    Args:
        version: 2 weights monotonically. 3 gives the largest weight to pairs of ordinary quality.
        alpha: The base of version 3's weight, `degree / (delta * alpha ** (degree - delta))`.
        delta: The outlier degree at which that weight is 1.
        gamma: The exponent of version 2's weight, `degree ** gamma`.
        momentum: The weight of each call in the running mean.
    """

    mean_iou_loss: Tensor

    def __init__(
        self,
        *,
        version: Literal[1, 2, 3] = 3,
        alpha: Annotated[float, Field(gt=1)] = 1.9,
        delta: PositiveFloat = 3.0,
        gamma: PositiveFloat = 0.5,
        momentum: Annotated[float, Field(ge=0, lt=1)] = 0.01,
    ) -> None:
        super().__init__()
        self.version = version
        self.alpha = alpha
        self.delta = delta
        self.gamma = gamma
        self.momentum = momentum
        self.register_buffer("mean_iou_loss", torch.ones(()))

    def forward(self, predicted_boxes: Tensor, target_boxes: Tensor) -> Tensor:
        iou_loss = 1 - compute_iou(predicted_boxes, target_boxes)
        offset_x, offset_y = compute_center_offset(predicted_boxes, target_boxes)
        width, height = compute_enclosing_size(predicted_boxes.detach(), target_boxes)
        distance = (offset_x.square() + offset_y.square()) / (width.square() + height.square() + EPS)
        loss = distance.exp() * iou_loss
        if self.version == 1:
            return loss
        if self.training:
            self._update_running_mean(iou_loss.detach())
        outlier_degree = iou_loss.detach().clamp(min=0) / self.mean_iou_loss
        if self.version == 2:
            return outlier_degree.pow(self.gamma) * loss
        return outlier_degree / (self.delta * self.alpha ** (outlier_degree - self.delta)) * loss

    def _update_running_mean(self, iou_loss: Tensor) -> None:
        """Average over the pairs of all ranks. Padding pairs have a loss of exactly 0, and do not count."""
        totals = all_reduce_sum(torch.stack([iou_loss.sum(), (iou_loss > 0).sum()]))
        loss_sum, pair_count = totals.unbind()
        batch_mean = torch.where(pair_count > 0, loss_sum / pair_count, self.mean_iou_loss)
        self.mean_iou_loss.lerp_(batch_mean, self.momentum)


@BOX_LOSSES.register("inner_iou", capture_safe=True)
class InnerIoULoss(nn.Module):
    """Inner-IoU loss (Zhang et al., 2023): another loss whose IoU term is computed on rescaled auxiliary boxes.

    Args:
        ratio: The factor by which both boxes are scaled around their centers. The paper tries 0.5 to 1.5.
        base_loss: The loss that provides the other terms. `ciou` gives Inner-CIoU.
    """

    def __init__(self, *, ratio: PositiveFloat = 0.7, base_loss: Annotated[Spec, BOX_LOSSES] = "ciou") -> None:
        super().__init__()
        self.ratio = ratio
        self.base_loss = BOX_LOSSES.build(base_loss)

    def forward(self, predicted_boxes: Tensor, target_boxes: Tensor) -> Tensor:
        inner_iou = compute_iou(self._rescale_boxes(predicted_boxes), self._rescale_boxes(target_boxes))
        return self.base_loss(predicted_boxes, target_boxes) + compute_iou(predicted_boxes, target_boxes) - inner_iou

    def _rescale_boxes(self, boxes: Tensor) -> Tensor:
        center, size = box_xyxy_to_cxcywh(boxes).chunk(2, -1)
        return box_cxcywh_to_xyxy(torch.cat([center, self.ratio * size], -1))


def _compute_box_size(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]
