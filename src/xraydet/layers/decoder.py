"""One layer of RT-DETR's decoder."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from xraydet.layers.mlp import MLP
from xraydet.ops.deformable import multi_scale_deformable_attention


class Memory(NamedTuple):
    """The image features that the decoder attends to."""

    tokens: Tensor  # [B, N, C] all levels, concatenated
    spatial_sizes: list[tuple[int, int]]  # each level's height and width


class DeformableAttention(nn.Module):
    """Cross-attention in which each query samples a few points around its reference box on every level.

    Args:
        hidden_dim: Channels of the queries and of the memory.
        num_heads: The number of attention heads.
        num_levels: The number of feature levels in the memory.
        num_points: Sampling points per head and level.
    """

    def __init__(self, hidden_dim: int, *, num_heads: int, num_levels: int, num_points: int) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.num_levels = num_levels
        self.num_points = num_points
        self.offsets = nn.Linear(hidden_dim, num_heads * num_levels * num_points * 2)
        self.weights = nn.Linear(hidden_dim, num_heads * num_levels * num_points)
        self.value = nn.Linear(hidden_dim, hidden_dim)
        self.output = nn.Linear(hidden_dim, hidden_dim)
        self._initialize_parameters()

    def _initialize_parameters(self) -> None:
        for parameter in (self.offsets.weight, *self.weights.parameters(), self.value.bias, self.output.bias):
            nn.init.zeros_(parameter)
        nn.init.xavier_uniform_(self.value.weight)
        nn.init.xavier_uniform_(self.output.weight)
        # Each head's points start along its own direction, from the center of the box to its edge.
        angles = torch.arange(self.num_heads) * (2 * math.pi / self.num_heads)
        directions = torch.stack([angles.cos(), angles.sin()], -1)
        directions = directions / directions.abs().amax(-1, keepdim=True)
        offsets = directions[:, None, None] * torch.arange(1, self.num_points + 1)[:, None]
        self.offsets.bias = nn.Parameter(offsets.expand(-1, self.num_levels, -1, -1).flatten().clone())

    def forward(self, queries: Tensor, reference_boxes: Tensor, memory: Memory) -> Tensor:
        """Return [B, Q, C] for `queries` [B, Q, C] and normalized cxcywh `reference_boxes` [B, Q, 4]."""
        values = self.value(memory.tokens).unflatten(-1, (self.num_heads, -1))
        offsets = self.offsets(queries).unflatten(-1, (self.num_heads, self.num_levels, self.num_points, 2))
        weights = self.weights(queries).unflatten(-1, (self.num_heads, -1)).softmax(-1)
        weights = weights.unflatten(-1, (self.num_levels, -1))
        center, size = reference_boxes[:, :, None, None, None].chunk(2, -1)
        sampling_points = center + offsets * size / (2 * self.num_points)
        return self.output(multi_scale_deformable_attention(values, memory.spatial_sizes, sampling_points, weights))


class DecoderLayer(nn.Module):
    """Self-attention, deformable attention and a feed-forward network, each followed by a residual and LayerNorm.

    `feedforward_dim` is the hidden size of the feed-forward network. See `DeformableAttention` for the other arguments.
    """

    def __init__(
        self, hidden_dim: int, *, num_heads: int, num_levels: int, num_points: int, feedforward_dim: int
    ) -> None:
        super().__init__()
        self.self_attention = nn.MultiheadAttention(hidden_dim, num_heads, batch_first=True)
        self.cross_attention = DeformableAttention(
            hidden_dim, num_heads=num_heads, num_levels=num_levels, num_points=num_points
        )
        self.feedforward = MLP(hidden_dim, feedforward_dim, hidden_dim)
        self.norms = nn.ModuleList(nn.LayerNorm(hidden_dim) for _ in range(3))

    def forward(
        self, x: Tensor, position: Tensor, reference_boxes: Tensor, memory: Memory, attention_mask: Tensor | None
    ) -> Tensor:
        """Return the updated queries [B, Q, C].

        Args:
            x: [B, Q, C] the queries.
            position: [B, Q, C] their position embeddings.
            reference_boxes: [B, Q, 4] normalized cxcywh.
            memory: The image features.
            attention_mask: [Q, Q] bool, true where the row's query must not attend to the column's.
        """
        query = x + position
        attended, _ = self.self_attention(query, query, x, attn_mask=attention_mask, need_weights=False)
        x = self.norms[0](x + attended)
        x = self.norms[1](x + self.cross_attention(x + position, reference_boxes, memory))
        return self.norms[2](x + self.feedforward(x))
