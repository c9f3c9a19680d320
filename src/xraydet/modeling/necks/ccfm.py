"""RT-DETR's neck, and the variants that replace its upsampling and downsampling.

Each builder takes the encoder's output shapes, `width`, the channels of every output level, and `expansion`, the
channels within a fusion block as a fraction of `width`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from xraydet.config.base import TransformerWidth
from xraydet.layers.conv import ConvNorm, RepConv
from xraydet.layers.resample import CARAFE, SNI, GSConvE, HaarDownsample, HaarUpsample
from xraydet.modeling.stages import Stage, require_doubling_strides
from xraydet.registry import NECKS
from xraydet.structures import FeatureShape

Expansion = Annotated[float, Field(ge=0.125, le=4)]


class CSPRepLayer(nn.Module):
    """The fusion block: three RepConvs of `hidden_channels`, added to a 1x1 shortcut."""

    def __init__(self, in_channels: int, out_channels: int, hidden_channels: int) -> None:
        super().__init__()
        self.deep = nn.Sequential(ConvNorm(in_channels, hidden_channels))
        self.deep.extend([RepConv(hidden_channels, hidden_channels) for _ in range(3)])
        self.short_cut = ConvNorm(in_channels, hidden_channels)
        self.merge = nn.Identity() if hidden_channels == out_channels else ConvNorm(hidden_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(self.deep(x) + self.short_cut(x))


class CrossScaleFusion(Stage):
    """A top-down and a bottom-up pathway, which fuse each level with its resampled neighbor.

    A single level has no neighbor, and is passed on unchanged.

    Args:
        input_shapes: The shapes of the input levels, highest resolution first.
        channels: The channels of every output level.
        expansion: The channels within a fusion block, as a fraction of `channels`.
        build_upsample: Returns a module that doubles the resolution of a feature map with `channels`.
        build_downsample: Returns a module that halves it.
        lossless: Whether those modules divide and multiply the channels by 4.
    """

    def __init__(
        self,
        input_shapes: Sequence[FeatureShape],
        channels: int,
        expansion: float,
        build_upsample: Callable[[], nn.Module],
        build_downsample: Callable[[], nn.Module],
        *,
        lossless: bool = False,
    ) -> None:
        super().__init__()
        require_doubling_strides(input_shapes)
        *lateral_shapes, last_shape = input_shapes
        self.shapes = (
            [FeatureShape(channels, shape.stride) for shape in input_shapes] if lateral_shapes else [last_shape]
        )
        upsampled_channels = channels // 4 if lossless else channels
        downsampled_channels = channels * 4 if lossless else channels
        build_fusion_block = partial(CSPRepLayer, out_channels=channels, hidden_channels=int(channels * expansion))
        steps = range(len(lateral_shapes))
        self.reduce = nn.ModuleList(ConvNorm(channels if step else last_shape.channels, channels) for step in steps)
        self.up = nn.ModuleList(build_upsample() for _ in steps)
        self.lateral = nn.ModuleList(
            ConvNorm(shape.channels, channels, activation=None) for shape in reversed(lateral_shapes)
        )
        self.mix_up = nn.ModuleList(build_fusion_block(upsampled_channels + channels) for _ in steps)
        self.down = nn.ModuleList(build_downsample() for _ in steps)
        self.mix_down = nn.ModuleList(build_fusion_block(downsampled_channels + channels) for _ in steps)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        x = features[-1]
        top_down_features = []
        for step, lateral_input in enumerate(reversed(features[:-1])):
            x = self.reduce[step](x)
            top_down_features.append(x)
            x = self.mix_up[step](torch.cat([self.up[step](x), self.lateral[step](lateral_input)], 1))
        outputs = [x]
        for step, top_down_feature in enumerate(reversed(top_down_features)):
            x = self.mix_down[step](torch.cat([self.down[step](x), top_down_feature], 1))
            outputs.append(x)
        return outputs


def _build_nearest_upsample() -> nn.Module:
    return nn.Upsample(scale_factor=2)


def _build_strided_conv(channels: int) -> nn.Module:
    return ConvNorm(channels, channels, 3, stride=2)


def _build_haar_downsample(channels: int) -> nn.Module:
    return nn.Sequential(HaarDownsample(), ConvNorm(4 * channels, channels))


@NECKS.register("ccfm", capture_safe=True)
def build_ccfm_neck(
    input_shapes: Sequence[FeatureShape], *, width: TransformerWidth = 256, expansion: Expansion = 0.5
) -> Stage:
    """Return RT-DETR's neck, with nearest-neighbor upsampling and strided convolutions."""
    return CrossScaleFusion(
        input_shapes, width, expansion, _build_nearest_upsample, partial(_build_strided_conv, width)
    )


@NECKS.register("rfpn", capture_safe=True)
def build_rfpn_neck(
    input_shapes: Sequence[FeatureShape], *, width: TransformerWidth = 256, expansion: Expansion = 0.5
) -> Stage:
    """Return RPR-DETR's neck (section 2.4), with SNI upsampling and GSConvE downsampling."""
    return CrossScaleFusion(input_shapes, width, expansion, SNI, partial(GSConvE, width, width))


@NECKS.register("hwd", capture_safe=True)
def build_hwd_neck(
    input_shapes: Sequence[FeatureShape], *, width: TransformerWidth = 256, expansion: Expansion = 0.5
) -> Stage:
    """Return the variant with Haar wavelet downsampling."""
    return CrossScaleFusion(
        input_shapes, width, expansion, _build_nearest_upsample, partial(_build_haar_downsample, width)
    )


@NECKS.register("carafe", capture_safe=True)
def build_carafe_neck(
    input_shapes: Sequence[FeatureShape], *, width: TransformerWidth = 256, expansion: Expansion = 0.5
) -> Stage:
    """Return the variant with CARAFE upsampling."""
    return CrossScaleFusion(input_shapes, width, expansion, partial(CARAFE, width), partial(_build_strided_conv, width))


@NECKS.register("wavelet_pool", capture_safe=True)
def build_wavelet_pool_neck(
    input_shapes: Sequence[FeatureShape], *, width: TransformerWidth = 256, expansion: Expansion = 0.5
) -> Stage:
    """Return the variant with lossless Haar resampling. RPR-DETR's Table 6 pairs it with a `pool="haar"` ResNet."""
    return CrossScaleFusion(input_shapes, width, expansion, HaarUpsample, HaarDownsample, lossless=True)
