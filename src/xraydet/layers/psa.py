"""Self-attention on feature maps: YOLO11's C2PSA and YOLOv12's area attention.

With SEAM instead of each feed-forward network, C2PSA is YOLO11-ORS's OSEM.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xraydet.layers.conv import ConvNorm
from xraydet.ops.grids import feature_map_to_tokens, get_spatial_size, tokens_to_feature_map

PSA_HEAD_DIM = 64
AREA_HEAD_DIM = 32


class SpatialAttention(nn.Module):
    """Self-attention between the locations of a feature map. A depthwise convolution of the values encodes position."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.num_heads = max(channels // PSA_HEAD_DIM, 1)
        self.key_dim = channels // self.num_heads // 2
        self.project = ConvNorm(channels, 2 * channels, activation=None)
        self.output = ConvNorm(channels, channels, activation=None)
        self.local = ConvNorm(channels, channels, 3, groups=channels, activation=None)

    def forward(self, x: Tensor) -> Tensor:
        spatial_size = get_spatial_size(x)
        heads = feature_map_to_tokens(self.project(x)).unflatten(-1, (self.num_heads, -1)).transpose(1, 2)
        query, key, value = heads.split([self.key_dim, self.key_dim, 2 * self.key_dim], -1)
        # On a CPU, scaled_dot_product_attention is slower than this when keys are narrower than values.
        attended = ((query * self.key_dim**-0.5) @ key.mT).softmax(-1) @ value
        position = self.local(_merge_heads(value, spatial_size))
        return self.output(_merge_heads(attended, spatial_size) + position)


def _merge_heads(x: Tensor, spatial_size: tuple[int, int]) -> Tensor:
    """Reshape [B, heads, H * W, D] to [B, heads * D, H, W]."""
    return tokens_to_feature_map(x.transpose(1, 2).flatten(2), spatial_size)


class AreaAttention(nn.Module):
    """Self-attention within each of `area_count` horizontal bands, as in YOLOv12's turbo version.

    The bands are equal runs of the locations in row-major order, so H * W must be a multiple of `area_count`.
    """

    def __init__(self, channels: int, area_count: int) -> None:
        super().__init__()
        self.area_count = area_count
        self.query_key = ConvNorm(channels, 2 * channels, activation=None)
        self.value = ConvNorm(channels, channels, activation=None)
        self.output = ConvNorm(channels, channels, activation=None)
        self.local = ConvNorm(channels, channels, 5, groups=channels, activation=None)

    def forward(self, x: Tensor) -> Tensor:
        batch_size, channels, height, width = x.shape
        value = self.value(x)
        query, key = self._split_areas_and_heads(self.query_key(x)).chunk(2, 1)
        attended = F.scaled_dot_product_attention(query, key, self._split_areas_and_heads(value))
        attended = attended.transpose(1, 2).reshape(batch_size, height, width, channels).permute(0, 3, 1, 2)
        return self.output(attended + self.local(value))

    def _split_areas_and_heads(self, x: Tensor) -> Tensor:
        """Reshape [B, C, H, W] to [B * areas, heads, H * W / areas, D]. For a channels-last input it is a view."""
        batch_size, channels, _, _ = x.shape
        # Fused attention kernels need a contiguous last axis.
        tokens = feature_map_to_tokens(x).contiguous()
        return tokens.view(batch_size * self.area_count, -1, channels // AREA_HEAD_DIM, AREA_HEAD_DIM).transpose(1, 2)


def build_conv_feedforward(channels: int, ratio: float = 2) -> nn.Module:
    """Return two 1x1 convolutions through `ratio` times the `channels`."""
    hidden_channels = int(ratio * channels)
    return nn.Sequential(ConvNorm(channels, hidden_channels), ConvNorm(hidden_channels, channels, activation=None))


class AttentionBlock(nn.Module):
    """`attention` and then `feedforward`, each with a residual connection."""

    def __init__(self, attention: nn.Module, feedforward: nn.Module) -> None:
        super().__init__()
        self.attention = attention
        self.refine = feedforward

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.refine(x)


class C2PSA(nn.Module):
    """A cross-stage partial block that runs `repeats` `AttentionBlock`s on half of the `channels`."""

    def __init__(self, channels: int, *, repeats: int, build_feedforward: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.split = ConvNorm(channels, channels)
        self.merge = ConvNorm(channels, channels)
        self.blocks = nn.Sequential(
            *(AttentionBlock(SpatialAttention(channels // 2), build_feedforward(channels // 2)) for _ in range(repeats))
        )

    def forward(self, x: Tensor) -> Tensor:
        shortcut, deep = self.split(x).chunk(2, 1)
        return self.merge(torch.cat([shortcut, self.blocks(deep)], 1))
