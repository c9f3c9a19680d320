"""HGNetV2, the backbone of RT-DETR-L."""

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xraydet.config.model import MinLevel
from xraydet.layers.conv import ConvNorm
from xraydet.layers.csp import collect_layer_outputs
from xraydet.modeling.stages import SequentialBackbone
from xraydet.registry import BACKBONES


class Level(NamedTuple):
    """The blocks that lead to one of the levels P2 to P5, at the scale `l`."""

    hidden_channels: int
    out_channels: int
    block_count: int
    is_depthwise: bool


LEVELS = (Level(48, 128, 1, False), Level(96, 512, 1, False), Level(192, 1024, 3, True), Level(384, 2048, 1, True))
STEM_HIDDEN_CHANNELS = 32
STEM_OUT_CHANNELS = 48
CHANNEL_DIVISORS = {"t": 8, "l": 1}
UNIT_COUNTS = {"t": 2, "l": 6}


class HGStem(nn.Module):
    """Downsamples images by 4. Between two strided convolutions, max pooling runs parallel to two 2x2 convolutions."""

    def __init__(self, hidden_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = ConvNorm(3, hidden_channels, 3, stride=2, activation=nn.ReLU)
        self.deep = nn.ModuleList(
            [
                ConvNorm(hidden_channels, hidden_channels // 2, 2, padding=0, activation=nn.ReLU),
                ConvNorm(hidden_channels // 2, hidden_channels, 2, padding=0, activation=nn.ReLU),
            ]
        )
        self.merge = nn.Sequential(
            ConvNorm(2 * hidden_channels, hidden_channels, 3, stride=2, activation=nn.ReLU),
            ConvNorm(hidden_channels, out_channels, activation=nn.ReLU),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        pooled = F.max_pool2d(_pad_right_and_bottom(x), 2, stride=1)
        for layer in self.deep:
            x = layer(_pad_right_and_bottom(x))
        return self.merge(torch.cat([pooled, x], 1))


class HGBlock(nn.Module):
    """Concatenates its input with the output of every unit. It is residual if it keeps the number of channels.

    Args:
        in_channels: Channels of the input.
        hidden_channels: Channels of each unit's output.
        out_channels: Channels of the output.
        unit_count: The number of units, which run in sequence.
        is_depthwise: Whether a unit is a 1x1 and a depthwise 5x5 convolution, or one 3x3 convolution.
    """

    def __init__(
        self, in_channels: int, hidden_channels: int, out_channels: int, *, unit_count: int, is_depthwise: bool
    ) -> None:
        super().__init__()
        self.chain = nn.ModuleList(
            _build_unit(hidden_channels if index else in_channels, hidden_channels, is_depthwise)
            for index in range(unit_count)
        )
        self.merge = nn.Sequential(
            ConvNorm(in_channels + unit_count * hidden_channels, out_channels // 2, activation=nn.ReLU),
            ConvNorm(out_channels // 2, out_channels, activation=nn.ReLU),
        )
        self.is_residual = in_channels == out_channels

    def forward(self, x: Tensor) -> Tensor:
        output = self.merge(torch.cat([x, *collect_layer_outputs(self.chain, x)], 1))
        return output + x if self.is_residual else output


@BACKBONES.register("hgnetv2", capture_safe=True)
class HGNetV2(SequentialBackbone):
    """PP-HGNetV2.

    Args:
        scale: `l` is RT-DETR-L's, also known as B4. `t` is ours: an eighth as wide, with two units in each block.
        min_level: The first level that is returned.
    """

    def __init__(self, *, scale: Literal["t", "l"] = "l", min_level: MinLevel = 3) -> None:
        divisor = CHANNEL_DIVISORS[scale]
        channels = STEM_OUT_CHANNELS // divisor
        levels: list[list[nn.Module]] = []
        for level in LEVELS:
            layers: list[nn.Module] = [
                ConvNorm(channels, channels, 3, stride=2, groups=channels, activation=None)
                if levels
                else HGStem(STEM_HIDDEN_CHANNELS // divisor, channels)
            ]
            for _ in range(level.block_count):
                block = HGBlock(
                    channels,
                    level.hidden_channels // divisor,
                    level.out_channels // divisor,
                    unit_count=UNIT_COUNTS[scale],
                    is_depthwise=level.is_depthwise,
                )
                layers.append(block)
                channels = level.out_channels // divisor
            levels.append(layers)
        super().__init__(levels, [level.out_channels // divisor for level in LEVELS], min_level)


def _build_unit(in_channels: int, out_channels: int, is_depthwise: bool) -> nn.Module:
    if not is_depthwise:
        return ConvNorm(in_channels, out_channels, 3, activation=nn.ReLU)
    return nn.Sequential(
        ConvNorm(in_channels, out_channels, activation=None),
        ConvNorm(out_channels, out_channels, 5, groups=out_channels, activation=nn.ReLU),
    )


def _pad_right_and_bottom(x: Tensor) -> Tensor:
    """Add one row and one column of zeros, so that a 2x2 kernel keeps the spatial size."""
    return F.pad(x, (0, 1, 0, 1))
