"""Building blocks in plain PyTorch. Feature maps are [B, C, H, W]. Attribute names are keys of stored checkpoints."""

from xraydet.layers.conv import ConvNorm, RepConv

__all__ = ["ConvNorm", "RepConv"]
