"""One-to-one matching of queries to targets."""

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from xraydet.config.base import Fraction
from xraydet.host_calls import run_on_host
from xraydet.ops.boxes import box_cxcywh_to_xyxy, box_xyxy_to_cxcywh, compute_giou
from xraydet.registry import MATCHERS
from xraydet.structures import Targets
from xraydet.torch_internals import disable_compiler

UNMATCHED = -1


@MATCHERS.register("hungarian", capture_safe=True)
class HungarianMatcher(nn.Module):
    """Finds the one-to-one matching with the lowest total cost.

    The costs are a separate method, so that a compiled step has only one graph on each side of the CPU solver.

    Args:
        class_weight: The weight of the focal classification cost.
        l1_weight: The weight of the L1 distance between the boxes.
        giou_weight: The weight of 1 - GIoU.
        alpha: The focal cost's weight of the positive class.
        gamma: The focal cost's exponent.
    """

    def __init__(
        self,
        *,
        class_weight: NonNegativeFloat = 2.0,
        l1_weight: NonNegativeFloat = 5.0,
        giou_weight: NonNegativeFloat = 2.0,
        alpha: Fraction = 0.25,
        gamma: NonNegativeFloat = 2.0,
    ) -> None:
        super().__init__()
        self.class_weight = class_weight
        self.l1_weight = l1_weight
        self.giou_weight = giou_weight
        self.alpha = alpha
        self.gamma = gamma

    def compute_costs(self, logits: Tensor, boxes: Tensor, targets: Targets) -> Tensor:
        """Return the cost [L, B, M, Q] of each target and query, for each of L layers.

        Args:
            logits: [L, B, Q, K] predicted class logits.
            boxes: [L, B, Q, 4] predicted boxes, as normalized cxcywh.
            targets: Padded to M per image, with normalized xyxy boxes. The costs of the padding are ignored.
        """
        scores = logits.mT.take_along_dim(targets.labels[None, :, :, None], 2).sigmoid()
        positive_cost = self.alpha * (1 - scores).pow(self.gamma) * -(scores + 1e-8).log()
        negative_cost = (1 - self.alpha) * scores.pow(self.gamma) * -(1 - scores + 1e-8).log()
        predicted_boxes = boxes[:, :, None]
        target_boxes = targets.boxes[:, :, None]
        class_cost = positive_cost - negative_cost
        l1_cost = (predicted_boxes - box_xyxy_to_cxcywh(target_boxes)).abs().sum(-1)
        giou_cost = 1 - compute_giou(box_cxcywh_to_xyxy(predicted_boxes), target_boxes)
        return self.class_weight * class_cost + self.l1_weight * l1_cost + self.giou_weight * giou_cost

    @disable_compiler
    def forward(self, costs: Tensor, valid: Tensor) -> Tensor:
        """Return each target's query index [L, B, M], or UNMATCHED. Only this synchronizes a training step's device.

        Args:
            costs: The result of `compute_costs`.
            valid: [B, M] bool, false for the targets that are padding.
        """
        # A diverged model must reach the loss, which reports it, and not fail in the solver. NaN marks the padding.
        costs = costs.nan_to_num(0, 0, 0).masked_fill(~valid[..., None], torch.nan)
        return run_on_host(_solve_assignment_problems, costs)


def _solve_assignment_problems(costs: Tensor) -> Tensor:
    from scipy.optimize import linear_sum_assignment  # slow to import, and inference does not need it

    cost_matrices = costs.flatten(0, 1).cpu().numpy()
    target_counts = np.isfinite(cost_matrices[:, :, 0]).sum(1)
    matches = np.full(cost_matrices.shape[:2], UNMATCHED)
    for row, cost_matrix, target_count in zip(matches, cost_matrices, target_counts, strict=True):
        target_indices, query_indices = linear_sum_assignment(cost_matrix[:target_count])
        row[target_indices] = query_indices
    return torch.from_numpy(matches).to(costs.device, non_blocking=True).unflatten(0, costs.shape[:2])
