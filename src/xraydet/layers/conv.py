"""Convolutions with BatchNorm, and their single-convolution forms for inference."""

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def build_batch_norm(channels: int) -> nn.BatchNorm2d:
    """Return a BatchNorm with the epsilon and momentum that both papers trained with."""
    return nn.BatchNorm2d(channels, eps=1e-3, momentum=0.03)


def build_depthwise_conv(channels: int, kernel_size: int, *, bias: bool = True) -> nn.Conv2d:
    """Return a convolution with one filter per channel, padded to keep the spatial size."""
    return nn.Conv2d(channels, channels, kernel_size, padding=kernel_size // 2, groups=channels, bias=bias)


class ConvNorm(nn.Module):
    """A convolution without bias, BatchNorm and an activation.

    Args:
        in_channels: Channels of the input.
        out_channels: Channels of the output.
        kernel_size: The side of the kernel.
        stride: The convolution's stride.
        padding: Zeros on each side. With None, an odd kernel keeps the spatial size at stride 1.
        groups: The convolution's number of channel groups.
        activation: A module class that takes `inplace`, or None for no activation.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        *,
        stride: int = 1,
        padding: int | None = None,
        groups: int = 1,
        activation: type[nn.Module] | None = nn.SiLU,
    ) -> None:
        super().__init__()
        padding = kernel_size // 2 if padding is None else padding
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, groups=groups, bias=False)
        self.norm = build_batch_norm(out_channels)
        self.act = activation(inplace=True) if activation else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.norm(self.conv(x)))

    def fuse_conv_bn(self) -> nn.Conv2d:
        """Return a copy of the convolution with BatchNorm's running statistics folded into its weight and bias."""
        return fuse_conv_bn_eval(self.conv, self.norm)

    def fused(self) -> nn.Module:
        return nn.Sequential(self.fuse_conv_bn(), self.act)


def build_strided_conv(in_channels: int, out_channels: int, *, groups: int = 1) -> ConvNorm:
    """Return a 3x3 `ConvNorm` that halves the resolution."""
    return ConvNorm(in_channels, out_channels, 3, stride=2, groups=groups)


class RepConv(nn.Module):
    """Two parallel branches and SiLU, which are reparameterized into one convolution for inference.

    Args:
        in_channels: Channels of the input.
        out_channels: Channels of the output.
        kernel_sizes: The odd kernel sizes of the branches, the larger first.
        groups: The number of channel groups of both.
    """

    def __init__(
        self, in_channels: int, out_channels: int, *, kernel_sizes: tuple[int, int] = (3, 1), groups: int = 1
    ) -> None:
        super().__init__()
        self.wide = ConvNorm(in_channels, out_channels, kernel_sizes[0], groups=groups, activation=None)
        self.point = ConvNorm(in_channels, out_channels, kernel_sizes[1], groups=groups, activation=None)

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(self.wide(x).add_(self.point(x)))

    def fused(self) -> nn.Module:
        large_conv = self.wide.fuse_conv_bn()
        small_conv = self.point.fuse_conv_bn()
        assert large_conv.bias is not None
        assert small_conv.bias is not None
        margin = (large_conv.kernel_size[0] - small_conv.kernel_size[0]) // 2
        large_conv.weight = nn.Parameter(large_conv.weight + F.pad(small_conv.weight, [margin] * 4))
        large_conv.bias = nn.Parameter(large_conv.bias + small_conv.bias)
        return nn.Sequential(large_conv, nn.SiLU(inplace=True))
