"""The two sublayers of RPR-DETR's encoder (section 2.3): polarity-aware linear attention, and CGLU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xraydet.layers.conv import build_depthwise_conv
from xraydet.ops.grids import feature_map_to_tokens, tokens_to_feature_map
from xraydet.ops.precision import disable_autocast

POSITION_EMBEDDING_SIZE = (20, 20)
"""That of a 640 x 640 image at stride 32. For other sizes the embedding is interpolated."""


class PolaAttention(nn.Module):
    """Linear attention over tokens of `hidden_dim` channels, which keeps the negative parts of queries and keys."""

    def __init__(self, hidden_dim: int, num_heads: int) -> None:
        super().__init__()
        head_dim = hidden_dim // num_heads
        self.num_heads = num_heads
        self.project = nn.Linear(hidden_dim, 4 * hidden_dim, bias=False)  # query, key, value and gate
        self.positions = nn.Parameter(torch.zeros(1, hidden_dim, *POSITION_EMBEDDING_SIZE))
        self.scale = nn.Parameter(torch.zeros(hidden_dim))
        self.power = nn.Parameter(torch.zeros(num_heads, 1, head_dim))
        self.local = build_depthwise_conv(head_dim, 5)  # shared by all heads
        self.output = nn.Linear(hidden_dim, hidden_dim)

    def forward(self, tokens: Tensor, spatial_size: tuple[int, int]) -> Tensor:
        """Return [B, H * W, C] for `tokens` [B, H * W, C], where `spatial_size` is (H, W)."""
        query, key, value, gate = self.project(tokens).chunk(4, -1)
        positions: Tensor = self.positions
        if torch.compiler.is_exporting() or spatial_size != POSITION_EMBEDDING_SIZE:
            positions = F.interpolate(positions, spatial_size, mode="bilinear")
        value = self._split_heads(value)
        with disable_autocast(tokens):  # the powers overflow and underflow in half precision
            key = key.float() + feature_map_to_tokens(positions)
            attended = self._compute_attention(query.float(), key, value.float())
        local = self.local(tokens_to_feature_map(value.flatten(0, 1), spatial_size))
        local = feature_map_to_tokens(local).unflatten(0, (-1, self.num_heads))
        return self.output((attended + local).transpose(1, 2).flatten(2) * gate)

    def _compute_attention(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Weight one half of each head's values by same-sign products, and the other by opposite-sign products."""
        positive, negative = self._split_polarities(query)
        same_sign_queries = torch.cat([positive, negative], -1)
        opposite_sign_queries = torch.cat([negative, positive], -1)
        keys = torch.cat(self._split_polarities(key), -1).mT  # [B, heads, 2 * D, N]
        mean_key = keys.mean(-1, keepdim=True)
        outputs = []
        for queries, values in zip((same_sign_queries, opposite_sign_queries), value.chunk(2, -1), strict=True):
            context = keys @ values / keys.shape[-1]
            outputs.append(queries @ context / (queries @ mean_key + 1e-6))
        return torch.cat(outputs, -1)

    def _split_polarities(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the positive and the negative part [B, heads, N, D] of `x` [B, N, C], raised to a learned power."""
        x = self._split_heads(x / F.softplus(self.scale))
        power = 1 + 4 * self.power.sigmoid()
        return x.relu().pow(power), (-x).relu().pow(power)  # equation 2

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)


class CGLU(nn.Module):
    """A convolutional gated linear unit on feature maps, without a residual connection.

    Args:
        channels: Channels of the input and the output.
        feedforward_dim: The hidden size of a plain feed-forward network with as many parameters.
    """

    def __init__(self, channels: int, feedforward_dim: int) -> None:
        super().__init__()
        hidden_channels = 2 * feedforward_dim // 3
        self.expand = nn.Conv2d(channels, 2 * hidden_channels, 1)
        self.local = build_depthwise_conv(hidden_channels, 3)
        self.output = nn.Conv2d(hidden_channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.expand(x).chunk(2, 1)
        return self.output(F.gelu(self.local(gate)) * value)  # equation 3
