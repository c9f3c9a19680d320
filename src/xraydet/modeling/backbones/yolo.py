"""The backbones of the YOLO models: a stem, and then a downsampling layer and a block for each level.

In each, `scale` selects the width and depth, and `min_level` is the first level that is returned. The pyramid pooling
and attention that follow the last level are the encoder.
"""

from functools import partial

from pydantic import PositiveFloat
from torch import nn

from xraydet.config.model import MinLevel
from xraydet.layers.conv import ConvNorm, build_strided_conv
from xraydet.layers.csp import RELAN, C2f
from xraydet.layers.yolo_blocks import (
    build_aconv,
    build_area_attention_unit,
    build_gelan,
    build_scdown,
    build_separable_conv,
)
from xraydet.modeling.stages import SequentialBackbone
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
from xraydet.registry import BACKBONES


@BACKBONES.register("yolov5", capture_safe=True)
class YOLOv5Backbone(SequentialBackbone):
    """A 6x6 stem and CSP blocks."""

    def __init__(self, *, scale: ScaleName = "n", min_level: MinLevel = 3) -> None:
        c1, c2, c3, c4, c5 = map(YOLOV5_SCALES[scale].get_level_channels, range(1, 6))
        n2, n3, n4, n5 = map(YOLOV5_SCALES[scale].scale_repeats, (3, 6, 9, 3))
        build_block = partial(build_yolov5_block, residual=True)
        p2 = [ConvNorm(3, c1, 6, stride=2, padding=2), build_strided_conv(c1, c2), build_block(c2, c2, repeats=n2)]
        p3 = [build_strided_conv(c2, c3), build_block(c3, c3, repeats=n3)]
        p4 = [build_strided_conv(c3, c4), build_block(c4, c4, repeats=n4)]
        p5 = [build_strided_conv(c4, c5), build_block(c5, c5, repeats=n5)]
        super().__init__([p2, p3, p4, p5], (c2, c3, c4, c5), min_level)


@BACKBONES.register("yolov8", capture_safe=True)
class YOLOv8Backbone(SequentialBackbone):
    """C2f blocks."""

    def __init__(self, *, scale: ScaleName = "n", min_level: MinLevel = 3) -> None:
        c1, c2, c3, c4, c5 = map(YOLOV8_SCALES[scale].get_level_channels, range(1, 6))
        n2, n3, n4, n5 = map(YOLOV8_SCALES[scale].scale_repeats, (3, 6, 6, 3))
        build_block = partial(build_yolov8_block, residual=True)
        p2 = [build_strided_conv(3, c1), build_strided_conv(c1, c2), build_block(c2, c2, repeats=n2)]
        p3 = [build_strided_conv(c2, c3), build_block(c3, c3, repeats=n3)]
        p4 = [build_strided_conv(c3, c4), build_block(c4, c4, repeats=n4)]
        p5 = [build_strided_conv(c4, c5), build_block(c5, c5, repeats=n5)]
        super().__init__([p2, p3, p4, p5], (c2, c3, c4, c5), min_level)


@BACKBONES.register("yolov9", capture_safe=True)
class YOLOv9Backbone(SequentialBackbone):
    """A plain ELAN block, and then GELAN blocks (Wang et al., 2024)."""

    def __init__(self, *, scale: YOLOv9ScaleName = "t", min_level: MinLevel = 3) -> None:
        c2, c3, c4, c5 = (multiple * YOLOV9_BASE_CHANNELS[scale] for multiple in range(1, 5))
        elan = C2f(c2, c2, lambda channels: ConvNorm(channels, channels, 3), repeats=2)
        p2 = [build_strided_conv(3, c2 // 2), build_strided_conv(c2 // 2, c2), elan]
        p3 = [build_aconv(c2, c3), build_gelan(c3, c3)]
        p4 = [build_aconv(c3, c4), build_gelan(c4, c4)]
        p5 = [build_aconv(c4, c5), build_gelan(c5, c5)]
        super().__init__([p2, p3, p4, p5], (c2, c3, c4, c5), min_level)


@BACKBONES.register("yolov10", capture_safe=True)
class YOLOv10Backbone(SequentialBackbone):
    """YOLOv8's backbone with cheaper downsampling to the last two levels (Wang et al., 2024)."""

    def __init__(self, *, scale: ScaleName = "n", min_level: MinLevel = 3) -> None:
        c1, c2, c3, c4, c5 = map(YOLOV8_SCALES[scale].get_level_channels, range(1, 6))
        n2, n3, n4, n5 = map(YOLOV8_SCALES[scale].scale_repeats, (3, 6, 6, 3))
        build_block = partial(build_yolov10_block, scale, residual=True)
        p2 = [build_strided_conv(3, c1), build_strided_conv(c1, c2), build_block("S2", c2, c2, repeats=n2)]
        p3 = [build_strided_conv(c2, c3), build_block("S3", c3, c3, repeats=n3)]
        p4 = [build_scdown(c3, c4), build_block("S4", c4, c4, repeats=n4)]
        p5 = [build_scdown(c4, c5), build_block("S5", c5, c5, repeats=n5)]
        super().__init__([p2, p3, p4, p5], (c2, c3, c4, c5), min_level)


@BACKBONES.register("yolo11", capture_safe=True)
class YOLO11Backbone(SequentialBackbone):
    """C3k2 blocks."""

    def __init__(self, *, scale: ScaleName = "n", min_level: MinLevel = 3) -> None:
        c1, c2, c3, c4, c5 = map(YOLO11_SCALES[scale].get_level_channels, range(1, 6))
        build_block = partial(build_yolo11_block, scale)
        p2 = [build_strided_conv(3, c1), build_strided_conv(c1, c2), build_block(c2, c3, expansion=0.25)]
        p3 = [build_strided_conv(c3, c3), build_block(c3, c4, expansion=0.25)]
        p4 = [build_strided_conv(c4, c4), build_block(c4, c4, deep=True)]
        p5 = [build_strided_conv(c4, c5), build_block(c5, c5, deep=True)]
        super().__init__([p2, p3, p4, p5], (c3, c4, c4, c5), min_level)


@BACKBONES.register("yolov12", capture_safe=True)
class YOLOv12Backbone(SequentialBackbone):
    """YOLO11's backbone with area attention on the last two levels (Tian et al., 2025), in its turbo version."""

    is_fully_convolutional = False

    def __init__(self, *, scale: ScaleName = "n", min_level: MinLevel = 3) -> None:
        c1, c2, c3, c4, c5 = map(YOLO11_SCALES[scale].get_level_channels, range(1, 6))
        build_block = partial(build_yolo11_block, scale, expansion=0.25)
        build_attention = partial(_build_area_attention_block, scale, mlp_ratio=1.5 if scale in "lx" else 2.0)
        p2 = [build_strided_conv(3, c1), build_strided_conv(c1, c2, groups=2), build_block(c2, c3)]
        p3 = [build_strided_conv(c3, c3, groups=4), build_block(c3, c4)]
        p4 = [build_strided_conv(c4, c4), build_attention(c4, area_count=4)]
        p5 = [build_strided_conv(c4, c5), build_attention(c5, area_count=1)]
        super().__init__([p2, p3, p4, p5], (c3, c4, c4, c5), min_level)


@BACKBONES.register("yolov13", capture_safe=True)
class YOLOv13Backbone(SequentialBackbone):
    """YOLOv12's backbone with depthwise-separable convolutions (Lei et al., 2025).

    `mlp_ratio` is the width of the feed-forward networks. With None it is 2, and at the scales l and x it is 1.2, which
    gives the size that RPR-DETR's paper reports. The released code has 1.5 there.
    """

    is_fully_convolutional = False

    def __init__(
        self, *, scale: ScaleName = "n", min_level: MinLevel = 3, mlp_ratio: PositiveFloat | None = None
    ) -> None:
        c1, c2, c3, c4, c5 = map(YOLO11_SCALES[scale].get_level_channels, range(1, 6))
        mlp_ratio = mlp_ratio or (1.2 if scale in "lx" else 2.0)
        build_block = partial(build_yolov13_block, scale, expansion=0.25)
        build_attention = partial(_build_area_attention_block, scale, mlp_ratio=mlp_ratio)
        p2 = [build_strided_conv(3, c1), build_strided_conv(c1, c2, groups=2), build_block(c2, c3)]
        p3 = [build_strided_conv(c3, c3, groups=4), build_block(c3, c4)]
        p4 = [build_separable_conv(c4, c4, stride=2), build_attention(c4, area_count=4)]
        p5 = [build_separable_conv(c4, c5, stride=2), build_attention(c5, area_count=1)]
        super().__init__([p2, p3, p4, p5], (c3, c4, c4, c5), min_level)


def _build_area_attention_block(scale: ScaleName, channels: int, *, area_count: int, mlp_ratio: float) -> nn.Module:
    """Return an R-ELAN block of area attention. Images are padded to a multiple of 32, so P4 divides into 4 areas."""
    build_unit = partial(build_area_attention_unit, area_count=area_count, mlp_ratio=mlp_ratio)
    return RELAN(channels, channels, build_unit, repeats=YOLO11_SCALES[scale].scale_repeats(4), residual=scale in "lx")
