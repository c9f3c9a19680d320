"""The units and downsampling layers that distinguish the YOLO models. A unit keeps the shape of its input."""

from torch import nn

from xraydet.layers.conv import ConvNorm, RepConv, build_strided_conv
from xraydet.layers.csp import CSP, C2f, Residual
from xraydet.layers.psa import AreaAttention, AttentionBlock, build_conv_feedforward


def build_bottleneck(
    channels: int, *, first_kernel_size: int = 3, expansion: float = 1.0, residual: bool = True
) -> nn.Module:
    """Return a convolution to `expansion` times the `channels`, and a 3x3 convolution back."""
    hidden_channels = int(channels * expansion)
    layers = ConvNorm(channels, hidden_channels, first_kernel_size), ConvNorm(hidden_channels, channels, 3)
    return Residual(*layers) if residual else nn.Sequential(*layers)


def build_gelan(in_channels: int, out_channels: int) -> nn.Module:
    """Return YOLOv9's block: an ELAN whose two units are reparameterizable CSP blocks."""

    def build_rep_bottleneck(channels: int) -> nn.Module:
        return Residual(RepConv(channels, channels), ConvNorm(channels, channels, 3))

    def build_unit(channels: int) -> nn.Module:
        return nn.Sequential(CSP(channels, channels, build_rep_bottleneck, repeats=3), ConvNorm(channels, channels, 3))

    return C2f(in_channels, out_channels, build_unit, repeats=2)


def build_aconv(in_channels: int, out_channels: int) -> nn.Module:
    """Return YOLOv9's downsampling: a 2x2 box filter and a strided convolution."""
    return nn.Sequential(nn.AvgPool2d(2, stride=1), build_strided_conv(in_channels, out_channels))


def build_scdown(in_channels: int, out_channels: int) -> nn.Module:
    """Return YOLOv10's downsampling, which changes the channels and then the resolution."""
    return nn.Sequential(
        ConvNorm(in_channels, out_channels),
        ConvNorm(out_channels, out_channels, 3, stride=2, groups=out_channels, activation=None),
    )


def build_cib(channels: int, *, large_kernel: bool) -> nn.Module:
    """Return YOLOv10's compact inverted block. With `large_kernel`, its middle depthwise convolution is 7x7."""
    hidden_channels = 2 * channels
    return Residual(
        ConvNorm(channels, channels, 3, groups=channels),
        ConvNorm(channels, hidden_channels),
        RepConv(hidden_channels, hidden_channels, kernel_sizes=(7, 3), groups=hidden_channels)
        if large_kernel
        else ConvNorm(hidden_channels, hidden_channels, 3, groups=hidden_channels),
        ConvNorm(hidden_channels, channels),
        ConvNorm(channels, channels, 3, groups=channels),
    )


def build_c3k(channels: int) -> nn.Module:
    """Return YOLO11's deep unit."""
    return CSP(channels, channels, build_bottleneck, repeats=2)


def build_area_attention_unit(channels: int, *, area_count: int, mlp_ratio: float) -> nn.Module:
    """Return YOLOv12's unit: two blocks of area attention, with feed-forward networks `mlp_ratio` times as wide."""
    unit = nn.Sequential(
        *(
            AttentionBlock(AreaAttention(channels, area_count), build_conv_feedforward(channels, mlp_ratio))
            for _ in range(2)
        )
    )
    for module in unit.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.normal_(module.weight, std=0.02)
    return unit


def build_separable_conv(in_channels: int, out_channels: int, kernel_size: int = 3, *, stride: int = 1) -> nn.Module:
    """Return YOLOv13's DSConv: a depthwise and a 1x1 convolution, with no norm or activation between them."""
    depthwise_conv = nn.Conv2d(
        in_channels, in_channels, kernel_size, stride, kernel_size // 2, groups=in_channels, bias=False
    )
    return nn.Sequential(depthwise_conv, ConvNorm(in_channels, out_channels))


def build_separable_bottleneck(channels: int) -> nn.Module:
    """Return YOLOv13's plain unit."""
    return Residual(build_separable_conv(channels, channels, 3), build_separable_conv(channels, channels, 7))


def build_separable_c3k(channels: int, *, expansion: float = 1.0) -> nn.Module:
    """Return YOLOv13's deep unit, whose branches have `expansion` times the `channels`."""
    return CSP(channels, channels, build_separable_bottleneck, repeats=2, expansion=expansion)
