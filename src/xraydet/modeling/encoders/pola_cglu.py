"""RPR-DETR's encoder."""

from collections.abc import Sequence

from torch import Tensor, nn

from xraydet.config.base import TransformerWidth
from xraydet.layers.conv import ConvNorm
from xraydet.layers.pola import CGLU, PolaAttention
from xraydet.modeling.stages import LastLevelEncoder
from xraydet.ops.grids import feature_map_to_tokens, get_spatial_size, tokens_to_feature_map
from xraydet.ops.precision import disable_fp16_autocast
from xraydet.registry import ENCODERS
from xraydet.structures import FeatureShape


@ENCODERS.register("pola_cglu", capture_safe=True)
class PolaCGLU(LastLevelEncoder):
    """Polarity-aware linear attention and CGLU with `width` channels, on the last of the levels `input_shapes`."""

    def __init__(self, input_shapes: Sequence[FeatureShape], *, width: TransformerWidth = 256) -> None:
        super().__init__(input_shapes, width)
        self.project = ConvNorm(input_shapes[-1].channels, width, activation=None)
        self.attention = PolaAttention(width, num_heads=8)
        self.cglu = CGLU(width, 4 * width)
        self.norms = nn.ModuleList(nn.LayerNorm(width, eps=1e-6) for _ in range(2))

    def encode_last_level(self, x: Tensor) -> Tensor:
        spatial_size = get_spatial_size(x)
        tokens = feature_map_to_tokens(self.project(x)).float()
        with disable_fp16_autocast(x):  # both sublayers multiply activations by activations
            tokens = self.norms[0](tokens + self.attention(tokens, spatial_size))
            gated = feature_map_to_tokens(self.cglu(tokens_to_feature_map(tokens, spatial_size)))
            # The paper names one residual. The code behind its results adds one inside CGLU and one around it.
            return tokens_to_feature_map(self.norms[1](2 * tokens + gated), spatial_size)
