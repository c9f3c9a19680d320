"""Conversions between feature maps and token sequences in row-major order."""

import torch
from torch import Tensor


def feature_map_to_tokens(feature_map: Tensor) -> Tensor:
    """Reshape [B, C, H, W] to [B, H * W, C]. For a channels-last input the result is a view."""
    return feature_map.permute(0, 2, 3, 1).flatten(1, 2)


def tokens_to_feature_map(tokens: Tensor, spatial_size: tuple[int, int]) -> Tensor:
    """Reshape [B, H * W, C] to a channels-last [B, C, H, W], where `spatial_size` is (H, W)."""
    return tokens.unflatten(1, spatial_size).permute(0, 3, 1, 2)


def get_spatial_size(feature_map: Tensor) -> tuple[int, int]:
    """Return (H, W) of a tensor [..., H, W]."""
    return feature_map.shape[-2], feature_map.shape[-1]


def build_grid_coordinates(feature_map: Tensor) -> Tensor:
    """Return the column and row index of each location of `feature_map` [..., H, W], as float32 [H * W, 2]."""
    height, width = get_spatial_size(feature_map)
    rows = torch.arange(height, device=feature_map.device, dtype=torch.float32)
    columns = torch.arange(width, device=feature_map.device, dtype=torch.float32)
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).flatten(0, 1)
