"""Boxes whose sides are predicted as distributions over discrete distances, as distribution focal loss trains them."""

import torch
from torch import Tensor

MAX_LOGIT = 80
"""Keeps `exp` and its sum over the bins within the range of float32."""


def decode_dfl_boxes(distance_logits: Tensor, anchor_points: Tensor, strides: Tensor | int, bins: Tensor) -> Tensor:
    """Return float32 xyxy boxes [..., 4] in pixels, each side at its expected distance from the anchor point.

    Args:
        distance_logits: [..., 4, num_bins] for the left, top, right and bottom side.
        anchor_points: [..., 2] x and y in pixels.
        strides: The pixels per unit of distance, as a number or [..., 1].
        bins: [num_bins] the distance that each bin stands for.
    """
    # A softmax over so short an axis is slow. One matrix product gives both the normalizer and the weighted sum.
    weights = distance_logits.float().clamp(-MAX_LOGIT, MAX_LOGIT)
    weights = weights.exp() if weights.requires_grad else weights.exp_()
    normalizer, weighted_sum = (weights @ torch.stack([torch.ones_like(bins), bins], 1)).unbind(-1)
    distances = weighted_sum / normalizer * strides
    return torch.cat([anchor_points - distances[..., :2], anchor_points + distances[..., 2:]], -1)
