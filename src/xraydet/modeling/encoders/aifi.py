"""RT-DETR's encoder."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from xraydet.config.base import TransformerWidth
from xraydet.layers.conv import ConvNorm
from xraydet.layers.mlp import MLP
from xraydet.modeling.stages import LastLevelEncoder
from xraydet.ops.grids import build_grid_coordinates, feature_map_to_tokens, get_spatial_size, tokens_to_feature_map
from xraydet.registry import ENCODERS
from xraydet.structures import FeatureShape


@ENCODERS.register("aifi", capture_safe=True)
class AIFI(LastLevelEncoder):
    """One transformer encoder layer with `width` channels, on the last of the levels `input_shapes`."""

    def __init__(self, input_shapes: Sequence[FeatureShape], *, width: TransformerWidth = 256) -> None:
        super().__init__(input_shapes, width)
        self.project = ConvNorm(input_shapes[-1].channels, width, activation=None)
        self.attention = nn.MultiheadAttention(width, num_heads=8, batch_first=True)
        self.feedforward = MLP(width, 4 * width, width, activation=nn.GELU)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def encode_last_level(self, x: Tensor) -> Tensor:
        x = self.project(x)
        tokens = feature_map_to_tokens(x)
        query = tokens + _build_sincos_position_embedding(x)
        attended, _ = self.attention(query, query, tokens, need_weights=False)
        tokens = self.norms[0](tokens + attended)
        tokens = self.norms[1](tokens + self.feedforward(tokens))
        return tokens_to_feature_map(tokens, get_spatial_size(x))


def _build_sincos_position_embedding(feature_map: Tensor) -> Tensor:
    """Return [H * W, C] for `feature_map` [B, C, H, W]: sines and cosines of the row, and then of the column."""
    frequency_count = feature_map.shape[1] // 4
    frequencies = 10_000 ** (-torch.arange(frequency_count, device=feature_map.device) / frequency_count)
    column, row = (build_grid_coordinates(feature_map)[..., None] * frequencies).unbind(1)
    return torch.cat([row.sin(), row.cos(), column.sin(), column.cos()], -1)
