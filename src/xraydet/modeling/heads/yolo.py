"""The dense, anchor-free heads of the YOLO models."""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Annotated, Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from xraydet.config.base import Fraction
from xraydet.layers.conv import ConvNorm
from xraydet.modeling.criteria.yolo import DenseOutput
from xraydet.modeling.fuse import fuse_model
from xraydet.modeling.stages import Head
from xraydet.ops.grids import build_grid_coordinates, feature_map_to_tokens
from xraydet.registry import ASSIGNERS, BOX_LOSSES, CRITERIA, HEADS, Spec
from xraydet.structures import Candidates, FeatureShape, Targets

NUM_BINS = 16
ONE_TO_ONE_ASSIGNER: Spec = {"name": "task_aligned", "top_k": 1}


@HEADS.register("yolo11", capture_safe=True)
class YOLO11Head(Head):
    """A box branch and a depthwise-separable class branch for each level. YOLOv12 and YOLOv13 also have this head.

    Args:
        input_shapes: The neck's output shapes, highest resolution first.
        num_classes: The number of foreground classes.
        nms_iou: The IoU threshold of NMS.
        class_weight: The weight of the criterion's `class` term.
        box_weight: The weight of its `box` term.
        dfl_weight: The weight of its `dfl` term. Any further term has the weight 1.
        box_loss: The loss of the `box` term.
        assigner: Selects the anchors that learn each target.
        criterion: Computes the loss terms. It is built as `Criterion(box_loss, **options)`.
        class_channels: The hidden channels of the class branches. With None they depend on `num_classes`.
    """

    is_fully_convolutional = True

    def __init__(
        self,
        input_shapes: Sequence[FeatureShape],
        num_classes: int,
        *,
        nms_iou: Fraction = 0.5,
        class_weight: PositiveFloat = 0.5,
        box_weight: NonNegativeFloat = 7.5,
        dfl_weight: NonNegativeFloat = 1.5,
        box_loss: Annotated[Spec, BOX_LOSSES] = "ciou",
        assigner: Annotated[Spec, ASSIGNERS] = "task_aligned",
        criterion: Annotated[Spec, CRITERIA] = "yolo",
        class_channels: PositiveInt | None = None,
    ) -> None:
        super().__init__()
        self.nms_iou = nms_iou
        self.strides = [shape.stride for shape in input_shapes]
        box_channels = max(4 * NUM_BINS, input_shapes[0].channels // 4)
        class_channels = class_channels or max(input_shapes[0].channels, min(num_classes, 100))
        self.box = nn.ModuleList(_build_box_branch(shape, box_channels) for shape in input_shapes)
        self.classify = nn.ModuleList(
            self._build_class_branch(shape, class_channels, num_classes) for shape in input_shapes
        )
        # A constant, but the published parameter counts include it.
        self.bins = nn.Parameter(torch.arange(NUM_BINS, dtype=torch.float32), requires_grad=False)
        self.assigner = ASSIGNERS.build(assigner)
        self.criterion = CRITERIA.build(criterion, BOX_LOSSES.build(box_loss))
        self.loss_weights = {"class": class_weight, "box": box_weight, "dfl": dfl_weight}

    def forward(self, features: list[Tensor], targets: Targets | None = None) -> DenseOutput:
        logits = [feature_map_to_tokens(branch(x)) for branch, x in zip(self.classify, features, strict=True)]
        distances = [feature_map_to_tokens(branch(x)) for branch, x in zip(self.box, features, strict=True)]
        distance_logits = torch.cat(distances, 1).unflatten(-1, (4, NUM_BINS))
        anchor_points, anchor_strides = self._build_anchors(features)
        return DenseOutput(torch.cat(logits, 1), distance_logits, anchor_points, anchor_strides, self.bins)

    def loss(self, output: DenseOutput, targets: Targets) -> dict[str, Tensor]:
        output = output._replace(logits=output.logits.float())
        with torch.no_grad():
            boxes = output.decode_boxes()
            assignment = self.assigner(output.logits, boxes, output.anchor_points, output.anchor_strides, targets)
        terms = self.criterion(output, targets, assignment)
        return {name: self.loss_weights.get(name, 1.0) * value for name, value in terms.items()}

    def decode(self, output: DenseOutput) -> Candidates:
        return Candidates(output.decode_boxes(), output.logits.float().sigmoid())

    def get_class_parameter_names(self) -> list[str]:
        return [
            f"classify.{level}.{len(list(branch.children())) - 1}.{name}"
            for level, branch in enumerate(self.classify)
            for name in ("weight", "bias")
        ]

    def _build_class_branch(self, shape: FeatureShape, hidden_channels: int, num_classes: int) -> nn.Module:
        prior_probability = 5 / num_classes / (640 / shape.stride) ** 2  # five objects in a 640 x 640 image
        return nn.Sequential(
            *self._build_class_layers(shape.channels, hidden_channels),
            _build_output_conv(hidden_channels, num_classes, initial_bias=math.log(prior_probability)),
        )

    def _build_class_layers(self, in_channels: int, hidden_channels: int) -> list[nn.Module]:
        return [
            ConvNorm(in_channels, in_channels, 3, groups=in_channels),
            ConvNorm(in_channels, hidden_channels),
            ConvNorm(hidden_channels, hidden_channels, 3, groups=hidden_channels),
            ConvNorm(hidden_channels, hidden_channels),
        ]

    def _build_anchors(self, features: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the center [A, 2] of every location of every level in pixels, and its stride [A, 1]."""
        grids = [build_grid_coordinates(x) for x in features]
        level_strides = [torch.full_like(grid[:, :1], stride) for grid, stride in zip(grids, self.strides, strict=True)]
        strides = torch.cat(level_strides)
        return (torch.cat(grids) + 0.5) * strides, strides


@HEADS.register("yolov8", capture_safe=True)
class YOLOv8Head(YOLO11Head):
    """The head of YOLOv5u, YOLOv8 and YOLOv9, whose class branches have dense 3x3 convolutions."""

    def _build_class_layers(self, in_channels: int, hidden_channels: int) -> list[nn.Module]:
        return [ConvNorm(in_channels, hidden_channels, 3), ConvNorm(hidden_channels, hidden_channels, 3)]


@HEADS.register("yolov10", capture_safe=True)
class YOLOv10Head(Head):
    """Two `YOLO11Head`s with equal initial weights, whose losses are added (Wang et al., 2024, section 3.1).

    The one-to-many head trains the features. The one-to-one head learns one anchor per target from detached features,
    so it needs no NMS, and it alone predicts.

    `assigner` is the one-to-many head's, and `one_to_one_assigner` the other's. The remaining arguments are those of
    `YOLO11Head`, and apply to both.
    """

    is_fully_convolutional = True

    def __init__(
        self,
        input_shapes: Sequence[FeatureShape],
        num_classes: int,
        *,
        nms_iou: Fraction = 1.0,
        class_weight: PositiveFloat = 0.5,
        box_weight: NonNegativeFloat = 7.5,
        dfl_weight: NonNegativeFloat = 1.5,
        box_loss: Annotated[Spec, BOX_LOSSES] = "ciou",
        assigner: Annotated[Spec, ASSIGNERS] = "task_aligned",
        one_to_one_assigner: Annotated[Spec, ASSIGNERS] = ONE_TO_ONE_ASSIGNER,
        criterion: Annotated[Spec, CRITERIA] = "yolo",
        class_channels: PositiveInt | None = None,
    ) -> None:
        super().__init__()
        self.nms_iou = nms_iou
        self.one_to_many = YOLO11Head(
            input_shapes,
            num_classes,
            nms_iou=nms_iou,
            class_weight=class_weight,
            box_weight=box_weight,
            dfl_weight=dfl_weight,
            box_loss=box_loss,
            assigner=assigner,
            criterion=criterion,
            class_channels=class_channels,
        )
        self.one_to_one = deepcopy(self.one_to_many)
        self.one_to_one.assigner = ASSIGNERS.build(one_to_one_assigner)
        self.one_to_one.bins = self.one_to_many.bins  # the published parameter counts include this constant once

    def forward(self, features: list[Tensor], targets: Targets | None = None) -> Any:
        """Return the one-to-one head's `DenseOutput`, or with `targets` the outputs of both heads."""
        if targets is None:
            return self.one_to_one(features)
        return self.one_to_many(features), self.one_to_one([x.detach() for x in features])

    def loss(self, output: tuple[DenseOutput, DenseOutput], targets: Targets) -> dict[str, Tensor]:
        one_to_many_terms = self.one_to_many.loss(output[0], targets)
        one_to_one_terms = self.one_to_one.loss(output[1], targets)
        return {name: value + one_to_one_terms[name] for name, value in one_to_many_terms.items()}

    def decode(self, output: DenseOutput) -> Candidates:
        return self.one_to_one.decode(output)

    def get_class_parameter_names(self) -> list[str]:
        names = self.one_to_one.get_class_parameter_names()
        return [f"{head_name}.{name}" for head_name in ("one_to_many", "one_to_one") for name in names]

    def fused(self) -> nn.Module:
        return fuse_model(self.one_to_one)


def _build_box_branch(shape: FeatureShape, hidden_channels: int) -> nn.Module:
    return nn.Sequential(
        ConvNorm(shape.channels, hidden_channels, 3),
        ConvNorm(hidden_channels, hidden_channels, 3),
        _build_output_conv(hidden_channels, 4 * NUM_BINS, initial_bias=1.0),
    )


def _build_output_conv(in_channels: int, out_channels: int, *, initial_bias: float) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, 1)
    conv.bias = nn.Parameter(torch.full((out_channels,), initial_bias))
    return conv
