"""The region proposal network (RPN), which scores and refines anchors at every location of every level."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple, cast

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from xraydet.config.base import Fraction
from xraydet.distributed import compute_loss_normalizer
from xraydet.modeling.rcnn.box_coding import clip_boxes, decode_boxes, encode_boxes, has_min_side, sum_box_losses
from xraydet.modeling.rcnn.sampling import BoxSampler
from xraydet.ops.grids import build_grid_coordinates, feature_map_to_tokens, get_spatial_size, tokens_to_feature_map
from xraydet.registry import Registry
from xraydet.structures import FeatureShape, Targets

PROPOSAL_GENERATORS = Registry("proposal generator")

AspectRatio = Annotated[float, Field(ge=0.1, le=10)]
PositiveIoU = Annotated[float, Field(gt=0, le=1)]
MIN_PROPOSAL_SIDE = 1e-3


class Proposals(NamedTuple):
    """P regions of interest for each image, by descending objectness.

    Attributes:
        boxes: [B, P, 4], detached and finite.
        valid: bool [B, P]. False marks padding.
        is_finite: bool [B]. Whether all outputs of the RPN were finite.
        image_size: The height and width in pixels to which the boxes are clipped.
    """

    boxes: Tensor
    valid: Tensor
    is_finite: Tensor
    image_size: tuple[int, int]


@PROPOSAL_GENERATORS.register("rpn")
class RegionProposalNetwork(nn.Module):
    """Proposes boxes from the neck's levels and from one more, which is every second location of the last.

    Args:
        input_shapes: The neck's output shapes, which have equal channels.
        anchor_scale: The side of a level's square anchor, in strides.
        aspect_ratios: The height over the width of each anchor of a location. All have the same area.
        train_proposals: The number of proposals in training, for each level before NMS and for each image after it.
        test_proposals: Likewise in inference.
        nms_iou: The IoU threshold of the NMS within each level.
        samples: The number of anchors of each image that enter the loss.
        positive_fraction: The largest fraction of them that is positive.
        positive_iou: An anchor is positive from this IoU with a target, or if it is a target's best.
        negative_iou: An anchor is negative below this IoU with every target.
        class_weight: The weight of the objectness loss, `rpn_class`.
        box_weight: The weight of the smooth L1 loss, `rpn_box`.
        smooth_l1_beta: The error at which that loss turns from quadratic to linear.
    """

    cell_anchors: Tensor

    def __init__(
        self,
        input_shapes: Sequence[FeatureShape],
        *,
        anchor_scale: Annotated[float, Field(ge=1)] = 8.0,
        aspect_ratios: Annotated[Sequence[AspectRatio], Field(min_length=1)] = (0.5, 1.0, 2.0),
        train_proposals: PositiveInt = 2000,
        test_proposals: PositiveInt = 1000,
        nms_iou: Fraction = 0.7,
        samples: PositiveInt = 256,
        positive_fraction: Annotated[PositiveFloat, Field(le=1)] = 0.5,
        positive_iou: PositiveIoU = 0.7,
        negative_iou: PositiveIoU = 0.3,
        class_weight: NonNegativeFloat = 1.0,
        box_weight: NonNegativeFloat = 1.0,
        smooth_l1_beta: NonNegativeFloat = 1 / 9,
    ) -> None:
        super().__init__()
        channels, self.first_stride = input_shapes[0]
        self.hidden = nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), nn.ReLU(inplace=True))
        self.objectness = nn.Conv2d(channels, len(aspect_ratios), 1)
        self.deltas = nn.Conv2d(channels, 4 * len(aspect_ratios), 1)
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0.01 if name.endswith("weight") else 0)
        sides = anchor_scale * self.first_stride * 2 ** torch.arange(len(input_shapes) + 1)
        height_factors = torch.tensor(aspect_ratios).sqrt()
        half_sizes = (sides[:, None, None] * torch.stack([1 / height_factors, height_factors], -1) / 2).round()
        self.register_buffer("cell_anchors", torch.cat([-half_sizes, half_sizes], -1), persistent=False)
        self.sampler = BoxSampler(samples, positive_fraction, positive_iou, negative_iou, include_best=True)
        self.train_proposals = train_proposals
        self.test_proposals = test_proposals
        self.nms_iou = nms_iou
        self.class_weight = class_weight
        self.box_weight = box_weight
        self.smooth_l1_beta = smooth_l1_beta

    def forward(self, features: list[Tensor]) -> Proposals:
        """Return the proposals for inference."""
        levels = _append_extra_level(features)
        return self._select_proposals(levels, self._build_anchors(levels), self.test_proposals)

    def compute_losses(self, features: list[Tensor], targets: Targets) -> tuple[Proposals, dict[str, Tensor]]:
        """Return the proposals for training, and the weighted losses, which are averaged over the sampled anchors."""
        levels = _append_extra_level(features)
        level_anchors = self._build_anchors(levels)
        anchors = torch.cat(level_anchors)
        samples = self.sampler.draw_samples(anchors[None], targets)
        logits, deltas = self._predict_samples(levels, samples.indices)
        target_boxes = targets.boxes.take_along_dim(samples.target_indices[..., None], 1)
        target_deltas = encode_boxes(target_boxes, anchors[samples.indices])
        class_loss = F.binary_cross_entropy_with_logits(
            logits, samples.is_positive.float(), samples.valid.float(), reduction="sum"
        )
        box_loss = sum_box_losses(deltas, target_deltas, samples.is_positive, self.smooth_l1_beta)
        normalizer = compute_loss_normalizer(samples.valid.sum())
        losses = {
            "rpn_class": self.class_weight * class_loss / normalizer,
            "rpn_box": self.box_weight * box_loss / normalizer,
        }
        # This comes last, since autocast would otherwise cache casts of the weights that have no gradient.
        return self._select_proposals(levels, level_anchors, self.train_proposals), losses

    def _get_image_size(self, levels: list[Tensor]) -> tuple[int, int]:
        height, width = get_spatial_size(levels[0])
        return height * self.first_stride, width * self.first_stride

    def _build_anchors(self, levels: list[Tensor]) -> list[Tensor]:
        """Return the boxes [H * W * A, 4] of each level, which has A anchors at each location."""
        image_height, image_width = self._get_image_size(levels)
        anchors = []
        for index, feature_map in enumerate(levels):
            # As in torchvision, the extra level's anchors are closer than its stride if that does not divide the image.
            height, width = get_spatial_size(feature_map)
            columns, rows = build_grid_coordinates(feature_map).unbind(1)
            centers = torch.stack([columns * (image_width // width), rows * (image_height // height)] * 2, 1)
            anchors.append((centers[:, None] + self.cell_anchors[index]).flatten(0, 1))
        return anchors

    def _predict_anchors(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return float32 logits [B, H * W * A] and deltas [B, H * W * A, 4] for the hidden layer's [B, C, H, W]."""
        logits = feature_map_to_tokens(self.objectness(hidden)).flatten(1)
        deltas = feature_map_to_tokens(self.deltas(hidden)).unflatten(2, (-1, 4)).flatten(1, 2)
        return logits.float(), deltas.float()

    def _predict_samples(self, levels: list[Tensor], anchor_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits [B, S] and deltas [B, S, 4] of the anchors `anchor_indices` [B, S] of all levels.

        The convolution runs on their 3x3 patches only. A dense backward pass would be a sixth of the training step.
        """
        anchor_count = self.objectness.out_channels
        patches = _gather_patches(levels, anchor_indices // anchor_count)
        conv = cast(nn.Conv2d, self.hidden[0])
        logits, deltas = self._predict_anchors(F.conv2d(patches, conv.weight, conv.bias, stride=3).relu())
        indices = anchor_count * torch.arange(anchor_indices.shape[1], device=patches.device)
        indices = indices + anchor_indices % anchor_count
        return logits.gather(1, indices), deltas.take_along_dim(indices[..., None], 1)

    @torch.no_grad()
    def _select_proposals(self, levels: list[Tensor], level_anchors: list[Tensor], count: int) -> Proposals:
        """Decode the `count` best anchors of each level, and return the `count` best that survive NMS."""
        candidates = []
        output_sums = []
        for index, (feature_map, anchors) in enumerate(zip(levels, level_anchors, strict=True)):
            logits, deltas = self._predict_anchors(self.hidden(feature_map))
            output_sums.append(logits.sum(1) + deltas.sum((1, 2)))
            logits, indices = logits.topk(torch.sym_min(count, logits.shape[1]))
            boxes = decode_boxes(deltas.gather(1, indices[..., None].expand(-1, -1, 4)), anchors[indices])
            candidates.append((boxes, logits, torch.full_like(indices, index)))
        boxes, logits, level_indices = (torch.cat(tensors, 1) for tensors in zip(*candidates, strict=True))
        image_size = self._get_image_size(levels)
        boxes = clip_boxes(boxes, image_size)
        valid = has_min_side(boxes, MIN_PROPOSAL_SIDE) & logits.isfinite()
        boxes = boxes.where(valid[..., None], 0)  # an empty box suppresses none, and RoIAlign must not get NaN
        valid = valid & _compute_nms_mask(boxes, logits.where(valid, 0), level_indices, self.nms_iou)
        logits, indices = logits.where(valid, -torch.inf).topk(torch.sym_min(count, logits.shape[1]))
        boxes = boxes.gather(1, indices[..., None].expand(-1, -1, 4))
        return Proposals(boxes, logits > -torch.inf, torch.stack(output_sums).sum(0).isfinite(), image_size)


def _append_extra_level(features: list[Tensor]) -> list[Tensor]:
    return [*features, F.max_pool2d(features[-1], 1, stride=2)]


def _gather_patches(levels: list[Tensor], locations: Tensor) -> Tensor:
    """Return the zero-padded 3x3 patches around `locations` [B, S] of all levels, side by side as [B, C, 3, 3 * S]."""
    batch_size, channels = levels[0].shape[:2]
    tokens = [levels[0].new_zeros(batch_size, 1, channels)]  # token 0 is the padding
    neighbors = []
    for feature_map in levels:
        height, width = get_spatial_size(feature_map)
        first_index = sum(previous.shape[1] for previous in tokens)
        token_indices = torch.arange(first_index, first_index + height * width, device=locations.device)
        neighbors.append(F.pad(token_indices.view(height, width), (1, 1, 1, 1)).unfold(0, 3, 1).unfold(1, 3, 1))
        tokens.append(feature_map_to_tokens(feature_map))
    indices = torch.cat([windows.flatten(0, 1) for windows in neighbors])[locations].transpose(1, 2).flatten(1)
    patch_tokens = torch.cat(tokens, 1).gather(1, indices[..., None].expand(-1, -1, channels))
    return tokens_to_feature_map(patch_tokens, (3, 3 * locations.shape[1]))


def _compute_nms_mask(boxes: Tensor, scores: Tensor, level_indices: Tensor, iou_threshold: float) -> Tensor:
    """Return which [B, N] of the non-negative `boxes` [B, N, 4] survive NMS within their image and level."""
    from torchvision.ops import batched_nms, nms

    is_kept = torch.zeros_like(scores)
    if not torch.compiler.is_exporting():
        for index, image_inputs in enumerate(zip(boxes, scores, level_indices, strict=True)):
            is_kept[index].index_fill_(0, batched_nms(*image_inputs, iou_threshold), 1)
        return is_kept > 0
    # A graph cannot loop over a dynamic batch. Offsets separate the images instead, at a cost quadratic in their count.
    image_indices = torch.arange(boxes.shape[0], device=boxes.device)[:, None].expand_as(level_indices)
    offsets = torch.stack([level_indices, image_indices] * 2, -1) * (boxes.amax((0, 1, 2)) + 1)
    kept_indices = nms((boxes + offsets).flatten(0, 1), scores.flatten(), iou_threshold)
    return is_kept.flatten().scatter(0, kept_indices, 1.0).view_as(scores) > 0
