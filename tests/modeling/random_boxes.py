"""Random inputs for the tests of losses and assigners."""

import numpy as np
import torch

from xraydet.ops.boxes import box_cxcywh_to_xyxy
from xraydet.structures import Targets


def make_random_boxes(*shape, scale=1.0):
    """Return xyxy boxes [*shape, 4] within a square of side `scale`."""
    centers = 0.25 + torch.rand(*shape, 2) / 2
    sizes = 0.1 + torch.rand(*shape, 2) * 0.4
    return box_cxcywh_to_xyxy(torch.cat([centers, sizes], -1)) * scale


def make_random_targets(box_counts, scale=1.0):
    boxes = [make_random_boxes(count, scale=scale).numpy() for count in box_counts]
    return Targets.collate(boxes, [np.arange(count) % 3 for count in box_counts])
