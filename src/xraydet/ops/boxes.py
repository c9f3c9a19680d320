"""Box conversions and IoU variants. Boxes are [..., 4], and two arguments broadcast against each other.

torchvision's elementwise IoU losses index with boolean masks, which synchronizes a GPU and prevents graph capture.
"""

import math

import torch
from torch import Tensor

EPS = 1e-7


def box_cxcywh_to_xyxy(boxes: Tensor) -> Tensor:
    """Convert (center x, center y, width, height) to (x1, y1, x2, y2)."""
    center, size = boxes.chunk(2, -1)
    return torch.cat([center - size / 2, center + size / 2], -1)


def box_xyxy_to_cxcywh(boxes: Tensor) -> Tensor:
    """Convert (x1, y1, x2, y2) to (center x, center y, width, height)."""
    top_left, bottom_right = boxes.chunk(2, -1)
    return torch.cat([(top_left + bottom_right) / 2, bottom_right - top_left], -1)


def scale_boxes(boxes: Tensor, scale_x: float, scale_y: float) -> Tensor:
    """Scale xyxy or cxcywh boxes. The factors stay Python numbers, which avoids a host-to-device copy."""
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.stack([x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y], -1)


def compute_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the intersection over union [...] of each pair of xyxy boxes."""
    intersection, union = _compute_intersection_and_union(boxes1, boxes2)
    return intersection / union


def compute_giou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the generalized IoU [...] of xyxy boxes: IoU minus the uncovered fraction of the enclosing box."""
    intersection, union = _compute_intersection_and_union(boxes1, boxes2)
    width, height = compute_enclosing_size(boxes1, boxes2)
    enclosing_area = (width * height).clamp(min=EPS**2)
    return intersection / union - (enclosing_area - union) / enclosing_area


def compute_ciou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the complete IoU [...] of xyxy boxes: IoU minus penalties for center distance and aspect ratio."""
    iou = compute_iou(boxes1, boxes2)
    angle_difference = _compute_aspect_angle(boxes1) - _compute_aspect_angle(boxes2)
    aspect_penalty = 4 / math.pi**2 * angle_difference.square()
    aspect_weight = (aspect_penalty / (1 - iou + aspect_penalty + EPS)).detach()
    return iou - compute_distance_penalty(boxes1, boxes2) - aspect_weight * aspect_penalty


def compute_distance_penalty(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the squared distance [...] between the centers of xyxy boxes over the enclosing box's squared diagonal."""
    offset_x, offset_y = compute_center_offset(boxes1, boxes2)
    width, height = compute_enclosing_size(boxes1, boxes2)
    return (offset_x.square() + offset_y.square()) / (width.square() + height.square() + EPS)


def compute_center_offset(boxes1: Tensor, boxes2: Tensor) -> tuple[Tensor, Tensor]:
    """Return the x and y offsets [...] of the centers of the xyxy `boxes1` from those of `boxes2`."""
    center_x1, center_y1 = ((boxes1[..., :2] + boxes1[..., 2:]) / 2).unbind(-1)
    center_x2, center_y2 = ((boxes2[..., :2] + boxes2[..., 2:]) / 2).unbind(-1)
    return center_x1 - center_x2, center_y1 - center_y2


def compute_enclosing_size(boxes1: Tensor, boxes2: Tensor) -> tuple[Tensor, Tensor]:
    """Return the width and height [...] of the smallest box that contains both xyxy boxes."""
    left1, top1, right1, bottom1 = boxes1.unbind(-1)
    left2, top2, right2, bottom2 = boxes2.unbind(-1)
    return right1.maximum(right2) - left1.minimum(left2), bottom1.maximum(bottom2) - top1.minimum(top2)


def _compute_intersection_and_union(boxes1: Tensor, boxes2: Tensor) -> tuple[Tensor, Tensor]:
    left1, top1, right1, bottom1 = boxes1.unbind(-1)
    left2, top2, right2, bottom2 = boxes2.unbind(-1)
    width = (right1.minimum(right2) - left1.maximum(left2)).clamp(min=0)
    height = (bottom1.minimum(bottom2) - top1.maximum(top2)).clamp(min=0)
    intersection = width * height
    union = (right1 - left1) * (bottom1 - top1) + (right2 - left2) * (bottom2 - top2) - intersection
    return intersection, union.clamp(min=EPS**2)


def _compute_aspect_angle(boxes: Tensor) -> Tensor:
    left, top, right, bottom = boxes.unbind(-1)
    return torch.atan((right - left) / (bottom - top + EPS))
