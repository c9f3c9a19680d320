"""Running YOLO's box branches, a quarter of the network's work, only at anchors whose score passes the threshold."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xraydet.modeling.heads.yolo import NUM_BINS, YOLO11Head
from xraydet.ops.dfl import decode_dfl_boxes
from xraydet.ops.grids import build_grid_coordinates, feature_map_to_tokens
from xraydet.ops.precision import disable_autocast
from xraydet.structures import Candidates

EXPORTED_TOP_K = 16
"""Anchors per level in an exported graph, which is faster with static sizes. An object activates about ten."""
MAX_SPARSE_FRACTION = 0.1
"""Of a level's anchors, in eager mode. One isolated anchor needs the first convolution at nine locations."""
THRESHOLD_MARGIN = 0.98
"""A runtime may compare the scores in half precision."""


class SparseBoxBranch(nn.Module):
    """Wraps a fused box branch: two 3x3 convolutions with SiLU, and a 1x1 convolution."""

    def __init__(self, fused_branch: Any) -> None:
        super().__init__()
        self.dense = fused_branch
        (first_conv, _), (second_conv, _), output_conv = fused_branch
        self.convs = (first_conv, second_conv, output_conv)  # a tuple, so that they are not registered twice

    def forward(self, x: Tensor) -> Tensor:
        return self.dense(x)

    def compute_at_locations(self, x: Tensor, locations: Tensor) -> Tensor:
        """Return the output [B, N, C] for `x` [B, H, W, C] at `locations` [B, N, 2], which are columns and rows."""
        batch_size, height, width, channels = x.shape
        image_indices = torch.arange(batch_size, device=x.device)[:, None, None]
        steps = torch.arange(-1, 2, device=x.device)
        column_offsets = steps.repeat(3)
        row_offsets = steps.repeat_interleave(3)
        columns = locations[..., :1] + column_offsets  # [B, N, 9] the receptive field of the second convolution
        rows = locations[..., 1:] + row_offsets
        is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)

        # With two rows and columns of zeros on each side, every neighbor is at a constant offset in the flat tensor.
        padded_tokens = F.pad(x, (0, 0, 2, 2, 2, 2)).view(-1, channels)
        padded_width = width + 4
        token_indices = (image_indices * (height + 4) + rows + 2) * padded_width + columns + 2
        patches = F.embedding(token_indices[..., None] + (row_offsets * padded_width + column_offsets), padded_tokens)

        first_conv, second_conv, output_conv = self.convs
        hidden = F.silu(_apply_conv_to_patches(first_conv, patches)) * is_inside[..., None]
        hidden = F.silu(_apply_conv_to_patches(second_conv, hidden))
        return _apply_conv_to_patches(output_conv, hidden[..., None, :])


def make_box_branches_sparse(fused_head: YOLO11Head) -> None:
    """Wrap the box branches of `fused_head` in place, for `predict_sparse_boxes`."""
    fused_head.box = nn.ModuleList(SparseBoxBranch(branch) for branch in fused_head.box)


def predict_sparse_boxes(head: YOLO11Head, features: list[Tensor], min_score: float | Tensor) -> Candidates:
    """Return all scores, and the boxes of at least the anchors that reach `min_score`. Other boxes may be zero.

    Args:
        head: A head that `make_box_branches_sparse` has prepared.
        features: Its input feature maps.
        min_score: A tensor while a graph is exported, and otherwise a number.
    """
    boxes = []
    scores = []
    for level, x in enumerate(features):
        level_scores = feature_map_to_tokens(head.classify[level](x)).float().sigmoid()
        scores.append(level_scores)
        boxes.append(_predict_level_boxes(head, level, x, level_scores.amax(-1), min_score))
    return Candidates(torch.cat(boxes, 1), torch.cat(scores, 1))


def _predict_level_boxes(
    head: YOLO11Head, level: int, feature_map: Tensor, max_scores: Tensor, min_score: float | Tensor
) -> Tensor:
    """Return xyxy boxes [B, H * W, 4] for one level, given each anchor's highest class score, `max_scores` [B, H * W].

    Box regression is skipped if no anchor reaches `min_score`, runs on the top k if few do, and is otherwise dense.
    """
    branch: Any = head.box[level]
    stride = head.strides[level]

    def decode_boxes(distance_logits: Tensor, locations: Tensor) -> Tensor:
        with disable_autocast(distance_logits):
            anchor_points = (locations + 0.5) * stride
            return decode_dfl_boxes(distance_logits.unflatten(-1, (4, NUM_BINS)), anchor_points, stride, head.bins)

    def predict_no_boxes(x: Tensor, max_scores: Tensor) -> Tensor:
        return max_scores.new_zeros(*max_scores.shape, 4)

    def predict_top_boxes(top_k: int, x: Tensor, max_scores: Tensor) -> Tensor:
        padded_scores = F.pad(max_scores, (0, top_k), value=-1)  # a level may have fewer than top_k anchors
        anchor_indices = padded_scores.topk(top_k).indices.clamp(max=max_scores.shape[1] - 1)
        locations = build_grid_coordinates(x.permute(0, 3, 1, 2))[anchor_indices]
        boxes = decode_boxes(branch.compute_at_locations(x, locations.long()), locations)
        return predict_no_boxes(x, max_scores).scatter(1, anchor_indices[..., None].expand_as(boxes), boxes)

    def predict_all_boxes(x: Tensor, max_scores: Tensor) -> Tensor:
        x = x.permute(0, 3, 1, 2)
        return decode_boxes(feature_map_to_tokens(branch(x)), build_grid_coordinates(x))

    def predict_top_or_all_boxes(x: Tensor, max_scores: Tensor) -> Tensor:
        predict_exported_top_boxes = partial(predict_top_boxes, EXPORTED_TOP_K)
        return torch.cond(
            passing_count <= EXPORTED_TOP_K, predict_exported_top_boxes, predict_all_boxes, (x, max_scores)
        )

    passing_count = (max_scores >= THRESHOLD_MARGIN * min_score).sum(1).max()
    x = feature_map.permute(0, 2, 3, 1)  # or a runtime would reorder the feature map at the entry of each branch
    if isinstance(min_score, Tensor):
        return torch.cond(passing_count == 0, predict_no_boxes, predict_top_or_all_boxes, (x, max_scores))
    top_k = int(passing_count)
    if top_k == 0:
        return predict_no_boxes(x, max_scores)
    if top_k < MAX_SPARSE_FRACTION * max_scores.shape[1]:
        return predict_top_boxes(top_k, x, max_scores)
    return predict_all_boxes(x, max_scores)


def _apply_conv_to_patches(conv: nn.Conv2d, patches: Tensor) -> Tensor:
    """Convolve `patches` [..., kernel area, C]. The weights keep their order, so that an export stores them once."""
    return F.linear(patches.mT.flatten(-2), conv.weight.flatten(1), conv.bias)
