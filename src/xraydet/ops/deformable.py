"""The sampling step of multi-scale deformable attention."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def multi_scale_deformable_attention(
    values: Tensor, spatial_sizes: Sequence[tuple[int, int]], sampling_points: Tensor, attention_weights: Tensor
) -> Tensor:
    """Return the weighted sum of bilinear samples from several feature levels. Points outside a level sample zero.

    Args:
        values: [B, tokens, heads, D], with the tokens of all levels concatenated.
        spatial_sizes: Each level's height and width.
        sampling_points: [B, Q, heads, levels, P, 2] x and y, normalized to [0, 1].
        attention_weights: [B, Q, heads, levels, P].

    Returns:
        [B, Q, heads * D].
    """
    batch_size = values.shape[0]
    grids = (2 * sampling_points - 1).transpose(1, 2).flatten(0, 1)
    attention_weights = attention_weights.transpose(1, 2).flatten(0, 1).unsqueeze(1)
    values_by_level = values.permute(0, 2, 3, 1).split([height * width for height, width in spatial_sizes], -1)
    outputs = []
    for level, (level_values, size) in enumerate(zip(values_by_level, spatial_sizes, strict=True)):
        feature_map = level_values.flatten(0, 1).unflatten(-1, size).to(grids.dtype)
        samples = F.grid_sample(feature_map, grids[:, :, level], align_corners=False)  # [B * heads, D, Q, P]
        outputs.append((samples * attention_weights[:, :, :, level]).sum(-1))
    return torch.stack(outputs).sum(0).unflatten(0, (batch_size, -1)).flatten(1, 2).transpose(1, 2)
