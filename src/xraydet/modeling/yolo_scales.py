"""The scales of the YOLO models, and the block that each model's backbone and neck share at a scale.

`t` is ours, for tests: half as wide as `n`. YOLOv9's `t` is the published one.
"""

from functools import partial
from typing import Literal, NamedTuple

from torch import nn

from xraydet.layers.csp import CSP, C2f
from xraydet.layers.yolo_blocks import (
    build_bottleneck,
    build_c3k,
    build_cib,
    build_separable_bottleneck,
    build_separable_c3k,
)

ScaleName = Literal["t", "n", "s", "m", "l", "x"]
YOLOv9ScaleName = Literal["t", "s"]


class ModelScale(NamedTuple):
    """The depth and width of one model."""

    depth_multiplier: float
    width_multiplier: float
    max_channels: int = 1024  # before the multiplier

    def scale_repeats(self, nominal_repeats: int) -> int:
        return max(round(nominal_repeats * self.depth_multiplier), 1)

    def scale_channels(self, nominal_channels: int) -> int:
        return int(min(nominal_channels, self.max_channels) * self.width_multiplier)

    def get_level_channels(self, level: int) -> int:
        """Return the channels at stride `2**level`: nominally 1024 at P5, and half as many at each level before."""
        return self.scale_channels(32 * 2 ** max(level, 1))


YOLOV5_SCALES: dict[ScaleName, ModelScale] = {
    "t": ModelScale(0.33, 0.125),
    "n": ModelScale(0.33, 0.25),
    "s": ModelScale(0.33, 0.5),
    "m": ModelScale(0.67, 0.75),
    "l": ModelScale(1.0, 1.0),
    "x": ModelScale(1.33, 1.25),
}
YOLOV8_SCALES: dict[ScaleName, ModelScale] = YOLOV5_SCALES | {
    "m": ModelScale(0.67, 0.75, 768),
    "l": ModelScale(1.0, 1.0, 512),
    "x": ModelScale(1.0, 1.25, 512),
}
"""Also those of YOLOv10."""
YOLO11_SCALES: dict[ScaleName, ModelScale] = {
    "t": ModelScale(0.5, 0.125),
    "n": ModelScale(0.5, 0.25),
    "s": ModelScale(0.5, 0.5),
    "m": ModelScale(0.5, 1.0, 512),
    "l": ModelScale(1.0, 1.0, 512),
    "x": ModelScale(1.0, 1.5, 512),
}
"""Also those of YOLOv12 and YOLOv13."""
YOLOV9_BASE_CHANNELS: dict[YOLOv9ScaleName, int] = {"t": 32, "s": 64}
"""The channels of P2, and the number that each later level adds."""
YOLOV10_CIB_NODES: dict[ScaleName, set[str]] = {
    "t": {"P5"},
    "n": {"P5"},
    "s": {"S5", "P5"},
    "m": {"S5", "P4", "P5"},
    "l": {"S5", "T4", "P4", "P5"},
    "x": {"S4", "S5", "T4", "P4", "P5"},
}
"""The blocks with compact inverted units, by level: S is the backbone, T the top-down and P the bottom-up pathway."""


def build_yolov5_block(in_channels: int, out_channels: int, *, repeats: int, residual: bool) -> nn.Module:
    """Return YOLOv5's C3 block."""
    build_unit = partial(build_bottleneck, first_kernel_size=1, residual=residual)
    return CSP(in_channels, out_channels, build_unit, repeats=repeats)


def build_yolov8_block(in_channels: int, out_channels: int, *, repeats: int, residual: bool) -> nn.Module:
    """Return YOLOv8's C2f block."""
    return C2f(in_channels, out_channels, partial(build_bottleneck, residual=residual), repeats=repeats)


def build_yolov10_block(
    scale: ScaleName, node: str, in_channels: int, out_channels: int, *, repeats: int, residual: bool
) -> nn.Module:
    """Return YOLOv8's block, or one of compact inverted units if `node` is in `YOLOV10_CIB_NODES`."""
    if node not in YOLOV10_CIB_NODES[scale]:
        return build_yolov8_block(in_channels, out_channels, repeats=repeats, residual=residual)
    return C2f(in_channels, out_channels, partial(build_cib, large_kernel=scale in "tns"), repeats=repeats)


def build_yolo11_block(
    scale: ScaleName, in_channels: int, out_channels: int, *, deep: bool = False, expansion: float = 0.5
) -> nn.Module:
    """Return YOLO11's C3k2 block. Its units are CSP blocks if `deep`, and at the scales from m on."""
    build_unit = build_c3k if deep or scale in "mlx" else partial(build_bottleneck, expansion=0.5)
    repeats = YOLO11_SCALES[scale].scale_repeats(2)
    return C2f(in_channels, out_channels, build_unit, repeats=repeats, expansion=expansion)


def build_yolov13_block(
    scale: ScaleName, in_channels: int, out_channels: int, *, deep: bool = False, expansion: float = 0.5
) -> nn.Module:
    """Return YOLOv13's DS-C3k2 block, which is YOLO11's with depthwise-separable units."""
    build_unit = build_separable_c3k if deep or scale in "mlx" else build_separable_bottleneck
    repeats = YOLO11_SCALES[scale].scale_repeats(2)
    return C2f(in_channels, out_channels, build_unit, repeats=repeats, expansion=expansion)
