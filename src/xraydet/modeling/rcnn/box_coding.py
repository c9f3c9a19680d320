"""R-CNN's parameterization of a box relative to a reference box, which is an anchor or a proposal.

Boxes are xyxy [..., 4]. Deltas [..., 4] are the center's offset in units of the reference's width and height, and the
logarithms of the width and height ratios. The two pairs are multiplied by the two `scales`.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from xraydet.ops.boxes import box_cxcywh_to_xyxy, box_xyxy_to_cxcywh

MAX_LOG_SIZE_RATIO = math.log(1000 / 16)
UNIT_SCALES = (1.0, 1.0)


def encode_boxes(boxes: Tensor, references: Tensor, scales: tuple[float, float] = UNIT_SCALES) -> Tensor:
    """Return the deltas that turn `references` into `boxes`."""
    center, size = box_xyxy_to_cxcywh(boxes).chunk(2, -1)
    reference_center, reference_size = box_xyxy_to_cxcywh(references).chunk(2, -1)
    offset = (center - reference_center) / reference_size
    return torch.cat([scales[0] * offset, scales[1] * (size / reference_size).log()], -1)


def decode_boxes(deltas: Tensor, references: Tensor, scales: tuple[float, float] = UNIT_SCALES) -> Tensor:
    """Apply `deltas` to `references`."""
    reference_center, reference_size = box_xyxy_to_cxcywh(references).chunk(2, -1)
    center = reference_center + deltas[..., :2] / scales[0] * reference_size
    size = (deltas[..., 2:] / scales[1]).clamp(max=MAX_LOG_SIZE_RATIO).exp() * reference_size
    return box_cxcywh_to_xyxy(torch.cat([center, size], -1))


def clip_boxes(boxes: Tensor, image_size: tuple[int, int]) -> Tensor:
    """Clip `boxes` to an image whose height and width are `image_size`."""
    height, width = image_size
    left, top, right, bottom = boxes.unbind(-1)
    return torch.stack([left.clamp(0, width), top.clamp(0, height), right.clamp(0, width), bottom.clamp(0, height)], -1)


def has_min_side(boxes: Tensor, min_side: float) -> Tensor:
    """Return whether [...] both sides of each box are at least `min_side`. A NaN coordinate gives False."""
    left, top, right, bottom = boxes.unbind(-1)
    return (right - left >= min_side) & (bottom - top >= min_side)


def sum_box_losses(deltas: Tensor, target_deltas: Tensor, is_positive: Tensor, beta: float) -> Tensor:
    """Return the smooth L1 loss, summed over the samples where `is_positive` [...]. Other targets may be NaN."""
    errors = torch.where(is_positive[..., None], deltas - target_deltas, 0)
    return F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="sum", beta=beta)
