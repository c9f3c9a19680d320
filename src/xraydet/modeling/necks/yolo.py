"""The necks of the YOLO models.

Each takes the encoder's output shapes, a `scale`, which selects the width and depth, and the `resampling` of `PAN`.
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from xraydet.errors import UserError
from xraydet.layers.csp import RELAN
from xraydet.layers.hypergraph import FullPADGate, HyperACE, build_projection
from xraydet.layers.yolo_blocks import build_aconv, build_c3k, build_gelan, build_scdown
from xraydet.modeling.necks.pan import PAN, Resampling, build_default_downsample
from xraydet.modeling.stages import Stage
from xraydet.modeling.yolo_scales import (
    YOLO11_SCALES,
    YOLOV5_SCALES,
    YOLOV8_SCALES,
    YOLOV9_BASE_CHANNELS,
    ScaleName,
    YOLOv9ScaleName,
    build_yolo11_block,
    build_yolov5_block,
    build_yolov8_block,
    build_yolov10_block,
    build_yolov13_block,
)
from xraydet.registry import NECKS
from xraydet.structures import FeatureShape

HYPEREDGE_COUNTS: dict[ScaleName, int] = {"t": 4, "n": 4, "s": 8, "m": 8, "l": 8, "x": 12}


@NECKS.register("yolov5", capture_safe=True)
def build_yolov5_neck(
    input_shapes: Sequence[FeatureShape], *, scale: ScaleName = "n", resampling: Resampling = "default"
) -> Stage:
    """Return a PAN with lateral convolutions, and CSP blocks without residual connections."""
    model_scale = YOLOV5_SCALES[scale]

    def build_block(node: str, in_channels: int, out_channels: int) -> nn.Module:
        return build_yolov5_block(in_channels, out_channels, repeats=model_scale.scale_repeats(3), residual=False)

    return PAN(input_shapes, model_scale.get_level_channels, build_block, resampling, has_laterals=True)


@NECKS.register("yolov8", capture_safe=True)
def build_yolov8_neck(
    input_shapes: Sequence[FeatureShape], *, scale: ScaleName = "n", resampling: Resampling = "default"
) -> Stage:
    """Return a PAN of C2f blocks without residual connections."""
    model_scale = YOLOV8_SCALES[scale]

    def build_block(node: str, in_channels: int, out_channels: int) -> nn.Module:
        return build_yolov8_block(in_channels, out_channels, repeats=model_scale.scale_repeats(3), residual=False)

    return PAN(input_shapes, model_scale.get_level_channels, build_block, resampling)


@NECKS.register("yolov9", capture_safe=True)
def build_yolov9_neck(
    input_shapes: Sequence[FeatureShape], *, scale: YOLOv9ScaleName = "t", resampling: Resampling = "default"
) -> Stage:
    """Return a PAN of GELAN blocks, in which AConv downsamples to half of the next level's channels."""

    def get_channels(level: int) -> int:
        return max(level - 1, 1) * YOLOV9_BASE_CHANNELS[scale]

    def build_block(node: str, in_channels: int, out_channels: int) -> nn.Module:
        return build_gelan(in_channels, out_channels)

    def build_downsample(level: int, channels: int) -> tuple[nn.Module, int]:
        out_channels = get_channels(level + 1) // 2
        return build_aconv(channels, out_channels), out_channels

    return PAN(input_shapes, get_channels, build_block, resampling, build_downsample=build_downsample)


@NECKS.register("yolov10", capture_safe=True)
def build_yolov10_neck(
    input_shapes: Sequence[FeatureShape], *, scale: ScaleName = "n", resampling: Resampling = "default"
) -> Stage:
    """Return YOLOv8's neck with SCDown before the last level, and compact inverted units in the last blocks."""
    model_scale = YOLOV8_SCALES[scale]
    repeats = model_scale.scale_repeats(3)

    def build_block(node: str, in_channels: int, out_channels: int) -> nn.Module:
        return build_yolov10_block(scale, node, in_channels, out_channels, repeats=repeats, residual=False)

    def build_downsample(level: int, channels: int) -> tuple[nn.Module, int]:
        return (build_scdown(channels, channels), channels) if level == 4 else build_default_downsample(level, channels)

    return PAN(input_shapes, model_scale.get_level_channels, build_block, resampling, build_downsample=build_downsample)


@NECKS.register("yolo11", capture_safe=True)
def build_yolo11_neck(
    input_shapes: Sequence[FeatureShape], *, scale: ScaleName = "n", resampling: Resampling = "default"
) -> Stage:
    """Return a PAN of C3k2 blocks."""

    def build_block(node: str, in_channels: int, out_channels: int) -> nn.Module:
        return build_yolo11_block(scale, in_channels, out_channels, deep=node == "P5")

    return PAN(input_shapes, YOLO11_SCALES[scale].get_level_channels, build_block, resampling)


@NECKS.register("yolov12", capture_safe=True)
def build_yolov12_neck(
    input_shapes: Sequence[FeatureShape], *, scale: ScaleName = "n", resampling: Resampling = "default"
) -> Stage:
    """Return a PAN of R-ELAN blocks without attention, whose last block is YOLO11's."""
    model_scale = YOLO11_SCALES[scale]

    def build_block(node: str, in_channels: int, out_channels: int) -> nn.Module:
        if node == "P5":
            return build_yolo11_block(scale, in_channels, out_channels, deep=True)
        return RELAN(in_channels, out_channels, build_c3k, repeats=model_scale.scale_repeats(2))

    return PAN(input_shapes, model_scale.get_level_channels, build_block, resampling)


@NECKS.register("yolov13", capture_safe=True)
class YOLOv13Neck(PAN):
    """A PAN of DS-C3k2 blocks. FullPAD adds HyperACE's context of P3 to P5 before, between and after its pathways."""

    is_fully_convolutional = False

    def __init__(
        self, input_shapes: Sequence[FeatureShape], *, scale: ScaleName = "n", resampling: Resampling = "default"
    ) -> None:
        if len(input_shapes) < 3:
            raise UserError(
                f"The neck 'yolov13' fuses three levels, but gets {len(input_shapes)}. "
                "Set model.backbone.min_level to 2 or 3."
            )
        model_scale = YOLO11_SCALES[scale]

        def build_block(node: str, in_channels: int, out_channels: int) -> nn.Module:
            return build_yolov13_block(scale, in_channels, out_channels, deep=True)

        super().__init__(input_shapes, model_scale.get_level_channels, build_block, resampling)
        in_channels = [shape.channels for shape in input_shapes[-3:]]
        c3, c4, c5 = map(model_scale.get_level_channels, (3, 4, 5))
        self.context = HyperACE(
            in_channels, c4, repeats=model_scale.scale_repeats(2), edge_count=HYPEREDGE_COUNTS[scale]
        )
        self.coarse_context = nn.Sequential(nn.AvgPool2d(2), build_projection(c4, c5))
        self.input_gates = nn.ModuleList(map(FullPADGate, (c4, c4, c5), in_channels))
        self.top_down_gates = nn.ModuleList([FullPADGate(c4, c3), FullPADGate(c4, c4)])
        self.bottom_up_gates = nn.ModuleList([FullPADGate(c4, c4), FullPADGate(c5, c5)])

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        levels = dict(enumerate(features, self.first_level))
        context = self.context(levels[3], levels[4], levels[5])
        contexts = {3: F.interpolate(context, scale_factor=2.0), 4: context, 5: self.coarse_context(context)}

        def add_contexts(gates: nn.ModuleList, first_level: int) -> None:
            for level, gate in enumerate(gates, first_level):
                levels[level] = gate(levels[level], contexts[level])

        add_contexts(self.input_gates, first_level=3)
        self.run_top_down(levels)
        add_contexts(self.top_down_gates, first_level=3)
        self.run_bottom_up(levels)
        add_contexts(self.bottom_up_gates, first_level=4)
        return list(levels.values())
