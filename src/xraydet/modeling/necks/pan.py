"""The path aggregation network, of which every YOLO neck is an instance."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from xraydet.layers.conv import ConvNorm, build_strided_conv
from xraydet.layers.resample import SNI, GSConvE
from xraydet.modeling.stages import Stage, require_doubling_strides
from xraydet.structures import FeatureShape

LAST_LEVEL = 5

Resampling = Literal["default", "rfpn"]
"""`rfpn` replaces a neck's own upsampling and downsampling with RPR-DETR's, SNI and GSConvE."""


def build_default_downsample(level: int, channels: int) -> tuple[nn.Module, int]:
    """Return a strided convolution from `level` to the next, and its output channels, which equal `channels`."""
    return build_strided_conv(channels, channels), channels


class PAN(Stage):
    """A top-down and a bottom-up pathway. Each block takes a level, concatenated with its resampled neighbor.

    The last level counts as P5. A single level is passed on unchanged.

    Args:
        input_shapes: The shapes of the input levels, highest resolution first.
        get_channels: Returns the output channels of a level.
        build_block: Returns the block for a node, its input channels and its output channels. A node is `T` in the
            top-down pathway or `P` in the bottom-up one, and then its level, as in `T4`.
        resampling: See `Resampling`.
        build_downsample: Like `build_default_downsample`.
        has_laterals: Whether a 1x1 convolution narrows each level before it is upsampled. Both pathways use its output.
    """

    def __init__(
        self,
        input_shapes: Sequence[FeatureShape],
        get_channels: Callable[[int], int],
        build_block: Callable[[str, int, int], nn.Module],
        resampling: Resampling,
        *,
        build_downsample: Callable[[int, int], tuple[nn.Module, int]] = build_default_downsample,
        has_laterals: bool = False,
    ) -> None:
        super().__init__()
        require_doubling_strides(input_shapes)
        self.first_level = LAST_LEVEL + 1 - len(input_shapes)
        self.has_laterals = has_laterals
        self.upsample = SNI() if resampling == "rfpn" else nn.Upsample(scale_factor=2)
        channels = {level: shape.channels for level, shape in enumerate(input_shapes, self.first_level)}
        for level in reversed(range(self.first_level, LAST_LEVEL)):
            if has_laterals:
                self.add_module(f"lateral{level + 1}", ConvNorm(channels[level + 1], get_channels(level)))
                channels[level + 1] = get_channels(level)
            block = build_block(f"T{level}", channels[level + 1] + channels[level], get_channels(level))
            self.add_module(self._get_top_down_name(level), block)
            channels[level] = get_channels(level)
        for level in range(self.first_level + 1, LAST_LEVEL + 1):
            down_channels = channels[level - 1]
            if resampling == "rfpn":
                downsample: nn.Module = GSConvE(down_channels, down_channels)
            else:
                downsample, down_channels = build_downsample(level - 1, down_channels)
            self.add_module(f"down{level - 1}", downsample)
            block = build_block(f"P{level}", down_channels + channels[level], get_channels(level))
            self.add_module(f"mix{level}", block)
            channels[level] = get_channels(level)
        self.shapes = [
            FeatureShape(channels[level], shape.stride) for level, shape in enumerate(input_shapes, self.first_level)
        ]

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        levels = dict(enumerate(features, self.first_level))
        self.run_top_down(levels)
        self.run_bottom_up(levels)
        return list(levels.values())

    def run_top_down(self, levels: dict[int, Tensor]) -> None:
        """Replace the feature maps in `levels` with the outputs of the top-down pathway."""
        for level in reversed(range(self.first_level, LAST_LEVEL)):
            if self.has_laterals:
                levels[level + 1] = getattr(self, f"lateral{level + 1}")(levels[level + 1])
            upsampled = self.upsample(levels[level + 1])
            levels[level] = getattr(self, self._get_top_down_name(level))(torch.cat([upsampled, levels[level]], 1))

    def run_bottom_up(self, levels: dict[int, Tensor]) -> None:
        """Replace the feature maps in `levels` with the outputs of the bottom-up pathway."""
        for level in range(self.first_level + 1, LAST_LEVEL + 1):
            downsampled = getattr(self, f"down{level - 1}")(levels[level - 1])
            levels[level] = getattr(self, f"mix{level}")(torch.cat([downsampled, levels[level]], 1))

    def _get_top_down_name(self, level: int) -> str:
        """Return the attribute name of a level's top-down block. Those for three levels are stored in checkpoints."""
        if level == self.first_level:
            return f"mix{level}"
        return "mix_middle" if level == 4 else f"mix_middle{level}"
