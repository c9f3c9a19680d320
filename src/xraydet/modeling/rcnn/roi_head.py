"""Fast R-CNN's head, which classifies each region of interest (RoI) and refines its box for every class."""

import math
from collections.abc import Sequence
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from xraydet.config.base import Fraction, ProperFraction
from xraydet.distributed import compute_loss_normalizer
from xraydet.modeling.rcnn.box_coding import clip_boxes, decode_boxes, encode_boxes, has_min_side, sum_box_losses
from xraydet.modeling.rcnn.rpn import PositiveIoU, Proposals
from xraydet.modeling.rcnn.sampling import BoxSampler
from xraydet.ops.precision import disable_autocast
from xraydet.registry import Registry
from xraydet.structures import Candidates, FeatureShape, Targets

ROI_HEADS = Registry("RoI head")

CANONICAL_STRIDE = 16
DELTA_SCALES = (10.0, 5.0)
MIN_BOX_SIDE = 1e-2


class ClasswiseLinear(nn.Module):
    """A float32 linear map from [..., in_features] to [..., 1 + num_classes, out_features], the background first.

    The background has its own parameters, so that the first axis of `weight` and `bias` is the class.
    """

    def __init__(self, in_features: int, num_classes: int, out_features: int) -> None:
        super().__init__()
        self.background_weight = nn.Parameter(torch.empty(1, out_features, in_features))
        self.background_bias = nn.Parameter(torch.empty(1, out_features))
        self.weight = nn.Parameter(torch.empty(num_classes, out_features, in_features))
        self.bias = nn.Parameter(torch.empty(num_classes, out_features))
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -(in_features**-0.5), in_features**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        with disable_autocast(x):
            weight = torch.cat([self.background_weight, self.weight])
            bias = torch.cat([self.background_bias, self.bias])
            return F.linear(x.float(), weight.flatten(0, 1), bias.flatten()).unflatten(-1, bias.shape)


@ROI_HEADS.register("roi")
class RoIHead(nn.Module):
    """RoIAlign on the level that suits each box's size, two hidden layers, and a softmax over classes and background.

    Args:
        input_shapes: The neck's output shapes, which have equal channels and doubling strides.
        num_classes: The number of foreground classes.
        width: The features of each hidden layer.
        pool_size: The side of the grid of bins into which a RoI is pooled.
        sampling_ratio: The side of the grid of points that are averaged in each bin.
        canonical_side: The square root of the area, in pixels, from which a RoI is pooled at stride 16 or more.
        samples: The number of RoIs of each image that enter the loss.
        positive_fraction: The largest fraction of them that is positive.
        positive_iou: A RoI is positive from this IoU with a target.
        negative_iou: A RoI is negative below this IoU with every target. By default it is `positive_iou`.
        class_weight: The weight of the cross-entropy, `class`.
        box_weight: The weight of the smooth L1 loss, `box`.
        smooth_l1_beta: The error at which that loss turns from quadratic to linear.
        nms_iou: The IoU threshold of the class-wise NMS of the detections.
        min_score: Scores up to this become 0, so that an alarm threshold below it has no effect.
    """

    is_fully_convolutional = True  # in the sense of `Head`: it needs only nearby features, and can run on a crop

    def __init__(
        self,
        input_shapes: Sequence[FeatureShape],
        num_classes: int,
        *,
        width: Annotated[int, Field(gt=0, le=8192)] = 1024,
        pool_size: Annotated[int, Field(gt=0, le=32)] = 7,
        sampling_ratio: Annotated[int, Field(gt=0, le=16)] = 2,
        canonical_side: PositiveFloat = 224.0,
        samples: PositiveInt = 512,
        positive_fraction: Annotated[PositiveFloat, Field(le=1)] = 0.25,
        positive_iou: PositiveIoU = 0.5,
        negative_iou: PositiveIoU | None = None,
        class_weight: NonNegativeFloat = 1.0,
        box_weight: NonNegativeFloat = 1.0,
        smooth_l1_beta: NonNegativeFloat = 1 / 9,
        nms_iou: Fraction = 0.5,
        min_score: ProperFraction = 0.0,
    ) -> None:
        super().__init__()
        self.hidden = nn.Sequential(
            nn.Linear(input_shapes[0].channels * pool_size**2, width),
            nn.ReLU(inplace=True),
            nn.Linear(width, width),
            nn.ReLU(inplace=True),
        )
        self.classifier = ClasswiseLinear(width, num_classes, 1)
        self.regressor = ClasswiseLinear(width, num_classes, 4)
        self.sampler = BoxSampler(samples, positive_fraction, positive_iou, negative_iou or positive_iou)
        self.strides = [shape.stride for shape in input_shapes]
        self.pool_size = pool_size
        self.sampling_ratio = sampling_ratio
        self.canonical_side = canonical_side
        self.class_weight = class_weight
        self.box_weight = box_weight
        self.smooth_l1_beta = smooth_l1_beta
        self.nms_iou = nms_iou
        self.min_score = min_score

    def forward(self, features: list[Tensor], proposals: Proposals) -> Candidates:
        """Return P * K candidates for each image. Row `p * K + k` is proposal p as class k, and scores 0 for others."""
        logits, deltas = self._predict_rois(features, proposals.boxes)
        boxes = decode_boxes(deltas[:, :, 1:], proposals.boxes[:, :, None], DELTA_SCALES)
        boxes = clip_boxes(boxes, proposals.image_size)
        scores = logits.softmax(-1)[..., 1:]
        # A product, unlike a selection, keeps NaN, by which the predictor recognizes a fault.
        scores = scores * (proposals.valid[..., None] & has_min_side(boxes, MIN_BOX_SIDE) & (scores > self.min_score))
        labels = torch.arange(scores.shape[-1], device=scores.device)
        return Candidates(boxes.flatten(1, 2), (scores[..., None] * (labels[:, None] == labels)).flatten(1, 2))

    def compute_losses(self, features: list[Tensor], proposals: Proposals, targets: Targets) -> dict[str, Tensor]:
        """Return the weighted losses, which are averaged over a sample of the proposals and the targets' own boxes."""
        boxes = torch.cat([proposals.boxes, targets.boxes], 1)
        samples = self.sampler.draw_samples(boxes, targets, torch.cat([proposals.valid, targets.valid], 1))
        boxes = boxes.take_along_dim(samples.indices[..., None], 1)
        logits, deltas = self._predict_rois(features, boxes)

        labels = (targets.labels.gather(1, samples.target_indices) + 1) * samples.is_positive
        class_loss = (F.cross_entropy(logits.transpose(1, 2), labels, reduction="none") * samples.valid).sum()
        target_boxes = targets.boxes.take_along_dim(samples.target_indices[..., None], 1)
        target_deltas = encode_boxes(target_boxes, boxes, DELTA_SCALES)
        deltas = deltas.take_along_dim(labels[..., None, None], 2).squeeze(2)
        box_loss = sum_box_losses(deltas, target_deltas, samples.is_positive, self.smooth_l1_beta)
        normalizer = compute_loss_normalizer(samples.valid.sum())
        return {"class": self.class_weight * class_loss / normalizer, "box": self.box_weight * box_loss / normalizer}

    def get_class_parameter_names(self) -> list[str]:
        """Return the state_dict keys whose first axis is the class."""
        return ["classifier.weight", "classifier.bias", "regressor.weight", "regressor.bias"]

    def _predict_rois(self, features: list[Tensor], boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return float32 logits [B, P, 1 + K] and deltas [B, P, 1 + K, 4] for `boxes` [B, P, 4]."""
        hidden = self.hidden(self._pool_rois(features, boxes).flatten(1)).unflatten(0, boxes.shape[:2])
        return self.classifier(hidden).squeeze(-1), self.regressor(hidden)

    def _pool_rois(self, features: list[Tensor], boxes: Tensor) -> Tensor:
        """Return float32 features [B * P, C, pool_size, pool_size] of `boxes` [B, P, 4]."""
        from torchvision.ops import roi_align

        image_indices = torch.arange(boxes.shape[0], device=boxes.device, dtype=boxes.dtype)
        rois = torch.cat([image_indices[:, None, None].expand_as(boxes[..., :1]), boxes], -1).flatten(0, 1)
        sides = ((rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])).sqrt()
        canonical_level = math.log2(CANONICAL_STRIDE / self.strides[0])
        levels = (canonical_level + (sides / self.canonical_side).log2() + 1e-6).floor().clamp(0, len(features) - 1)
        pooled = rois.new_zeros(rois.shape[0], features[0].shape[1], self.pool_size, self.pool_size)
        with disable_autocast(boxes):
            for level, (feature_map, stride) in enumerate(zip(features, self.strides, strict=True)):
                indices = (levels == level).nonzero()[:, 0]
                pooled[indices] = roi_align(
                    feature_map.float(), rois[indices], self.pool_size, 1 / stride, self.sampling_ratio
                )
        return pooled
