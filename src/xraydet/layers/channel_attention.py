"""Attention blocks that reweight the channels of a feature map [B, C, H, W] and keep its shape.

In each, `channels` is C, and `reduction` is the factor by which the gate's hidden layer is narrower.
"""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from xraydet.layers.conv import build_batch_norm, build_depthwise_conv
from xraydet.layers.mlp import MLP


class SEAM(nn.Module):
    """Multiplies each channel by a factor from 1 to e that depends on local structure (YOLO11-ORS, section 2.3)."""

    def __init__(self, channels: int, *, reduction: PositiveInt = 16) -> None:
        super().__init__()
        depthwise_conv = build_depthwise_conv(channels, 3)
        pointwise_conv = nn.Conv2d(channels, channels, 1)
        nn.init.xavier_uniform_(depthwise_conv.weight)
        nn.init.xavier_uniform_(pointwise_conv.weight)
        # These BatchNorms follow the activation, so they cannot be fused into the convolutions.
        self.local = nn.Sequential(depthwise_conv, nn.GELU(), build_batch_norm(channels))
        self.mix = nn.Sequential(pointwise_conv, nn.GELU(), build_batch_norm(channels))
        self.gate = _build_gate(channels, reduction)

    def forward(self, x: Tensor) -> Tensor:
        structure = self.mix(x + self.local(x))
        return x * self.gate(structure.mean((2, 3))).sigmoid().exp()[..., None, None]  # equation 2


class SE(nn.Module):
    """Squeeze-and-excitation (Hu et al., 2018)."""

    def __init__(self, channels: int, *, reduction: PositiveInt = 16) -> None:
        super().__init__()
        self.gate = _build_gate(channels, reduction)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean((2, 3))).sigmoid()[..., None, None]


class CBAM(nn.Module):
    """Channel attention and then spatial attention, each from average and max pooling (Woo et al., 2018)."""

    def __init__(self, channels: int, *, reduction: PositiveInt = 16) -> None:
        super().__init__()
        self.channel_gate = _build_gate(channels, reduction)
        self.spatial_gate = nn.Conv2d(2, 1, 7, padding=3, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        channel_logits = self.channel_gate(x.mean((2, 3))) + self.channel_gate(x.amax((2, 3)))
        x = x * channel_logits.sigmoid()[..., None, None]
        return x * self.spatial_gate(torch.stack([x.mean(1), x.amax(1)], 1)).sigmoid()


class ECA(nn.Module):
    """Efficient channel attention (Wang et al., 2020): a gate from the means of `kernel_size` adjacent channels."""

    def __init__(self, channels: int, *, kernel_size: Literal[3, 5, 7, 9] = 5) -> None:
        super().__init__()
        self.gate = nn.Conv1d(1, 1, kernel_size, padding=kernel_size // 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean((2, 3))[:, None]).sigmoid()[:, 0, :, None, None]


def _build_gate(channels: int, reduction: int) -> MLP:
    return MLP(channels, max(channels // reduction, 1), channels, bias=False)
