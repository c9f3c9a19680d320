"""Modules that upsample or downsample a feature map [B, C, H, W] by a factor of 2."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xraydet.layers.conv import ConvNorm, build_depthwise_conv


class SNI(nn.Module):
    """Soft nearest-neighbor interpolation: upsampling that preserves the sum of each channel."""

    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(x / 4, scale_factor=2.0)  # RPR-DETR's equation 4, with r = 2


class GSConvE(nn.Module):
    """RFPN's downsampling: a strided convolution, whose channels are interleaved with a refined copy of them."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        half = out_channels // 2
        self.reduce = ConvNorm(in_channels, half, 3, stride=2)
        self.refine = nn.Sequential(
            nn.Conv2d(half, half, 3, padding=1, bias=False), build_depthwise_conv(half, 3, bias=False), nn.GELU()
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.reduce(x)
        return _interleave_channels([x, self.refine(x)])


class HaarDownsample(nn.Module):
    """Lossless downsampling to [B, 4C, H/2, W/2]. Each 2x2 block becomes its four Haar wavelet coefficients."""

    def forward(self, x: Tensor) -> Tensor:
        pixels = [x[..., row::2, column::2] for row in (0, 1) for column in (0, 1)]
        return _interleave_channels(_apply_haar_transform(pixels))


class HaarUpsample(nn.Module):
    """The inverse of `HaarDownsample`, to [B, C/4, 2H, 2W]."""

    def forward(self, x: Tensor) -> Tensor:
        bands = [x[:, band::4] for band in range(4)]
        return F.pixel_shuffle(_interleave_channels(_apply_haar_transform(bands)), 2)


class CARAFE(nn.Module):
    """Content-aware upsampling: each output is a predicted weighted average of a 5x5 input neighborhood."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.kernels = nn.Sequential(ConvNorm(channels, 64), ConvNorm(64, 25 * 4, 3, activation=None))

    def forward(self, x: Tensor) -> Tensor:
        weights = self.kernels(x).unflatten(1, (25, 4)).softmax(1)  # one kernel for each of the 2x2 outputs
        neighbors = F.unfold(x, 5, padding=2).unflatten(1, (-1, 25)).unflatten(-1, x.shape[-2:])
        return F.pixel_shuffle(torch.einsum("bckhw,bkshw->bcshw", neighbors, weights).flatten(1, 2), 2)


def _apply_haar_transform(block: list[Tensor]) -> list[Tensor]:
    """Transform the four values of 2x2 blocks, in row-major order. The transform is its own inverse."""
    top_left, top_right, bottom_left, bottom_right = block
    top_mean = (top_left + top_right) / 2
    bottom_mean = (bottom_left + bottom_right) / 2
    top_detail = (top_left - top_right) / 2
    bottom_detail = (bottom_left - bottom_right) / 2
    return [top_mean + bottom_mean, top_mean - bottom_mean, top_detail + bottom_detail, top_detail - bottom_detail]


def _interleave_channels(features: list[Tensor]) -> Tensor:
    """Return channel 0 of every feature map, then channel 1 of every one, and so on, in channels-last format."""
    return torch.stack([x.permute(0, 2, 3, 1) for x in features], -1).flatten(3).permute(0, 3, 1, 2)
