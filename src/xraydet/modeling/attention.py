"""The registered attention blocks, and their insertion after a stage.

A block is built as `Block(channels, **options)`, and maps a feature map [B, C, H, W] to one of the same shape.
"""

from collections.abc import Sequence
from typing import Annotated

from torch import Tensor, nn

from xraydet.errors import UserError
from xraydet.layers.channel_attention import CBAM, ECA, SE, SEAM
from xraydet.layers.pyramid import GCE
from xraydet.registry import ATTENTION_BLOCKS, Spec
from xraydet.structures import FeatureShape

AttentionSpec = Annotated[Spec, ATTENTION_BLOCKS]
LevelAttentionSpec = AttentionSpec | list[AttentionSpec | None]

ATTENTION_BLOCKS.register("cbam", capture_safe=True)(CBAM)
ATTENTION_BLOCKS.register("eca", capture_safe=True)(ECA)
ATTENTION_BLOCKS.register("gce", capture_safe=True)(GCE)
ATTENTION_BLOCKS.register("se", capture_safe=True)(SE)
ATTENTION_BLOCKS.register("seam", capture_safe=True)(SEAM)


class LevelAttention(nn.Module):
    """A separate attention block for each feature level.

    Args:
        shapes: The shapes of the levels, highest resolution first.
        spec: One spec for all levels, or a list with a spec or None for each level.
    """

    def __init__(self, shapes: Sequence[FeatureShape], spec: LevelAttentionSpec) -> None:
        super().__init__()
        specs = spec if isinstance(spec, list) else [spec] * len(shapes)
        if len(specs) != len(shapes):
            raise UserError(
                f"model.attention lists {len(specs)} blocks for a stage with {len(shapes)} levels. "
                "Give one entry for each level, with null for a level without attention."
            )
        self.blocks = nn.ModuleList(
            nn.Identity() if level_spec is None else ATTENTION_BLOCKS.build(level_spec, shape.channels)
            for level_spec, shape in zip(specs, shapes, strict=True)
        )

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        return [block(feature_map) for block, feature_map in zip(self.blocks, features, strict=True)]
