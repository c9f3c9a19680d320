"""The pyramid pooling and attention that end a YOLO backbone, which are the two blocks that YOLO11-ORS changes."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor, nn

from xraydet.layers.channel_attention import SEAM
from xraydet.layers.csp import UnitBuilder
from xraydet.layers.psa import C2PSA, build_conv_feedforward
from xraydet.layers.pyramid import GCE, SPPF
from xraydet.modeling.attention import AttentionSpec
from xraydet.modeling.stages import LastLevelEncoder, Stage
from xraydet.modeling.yolo_scales import YOLO11_SCALES, ScaleName
from xraydet.registry import ATTENTION_BLOCKS, ENCODERS
from xraydet.structures import FeatureShape

PyramidName = Literal["sppf", "brsp"]
EncoderAttention = Annotated[Literal["c2psa", "osem"] | AttentionSpec, Field(union_mode="left_to_right")]


class YOLOEncoder(LastLevelEncoder):
    """Pyramid pooling and then attention on the last level. YOLO11 has SPPF and C2PSA; YOLO11-ORS has BRSP and OSEM.

    Args:
        input_shapes: The backbone's output shapes.
        channels: Channels of the output. Without a `pyramid` they must be those of the input.
        pyramid: `sppf`, `brsp`, which appends GCE to SPPF, or None.
        attention: `c2psa`, `osem`, a registered attention block, which replaces C2PSA's feed-forward networks, or None.
        repeats: The number of blocks in C2PSA.
    """

    def __init__(
        self,
        input_shapes: Sequence[FeatureShape],
        channels: int,
        pyramid: PyramidName | None,
        attention: EncoderAttention | None,
        repeats: int = 1,
    ) -> None:
        super().__init__(input_shapes, channels)
        self.pyramid = SPPF(input_shapes[-1].channels, channels) if pyramid else nn.Identity()
        self.gate = GCE(channels) if pyramid == "brsp" else nn.Identity()
        self.attention: nn.Module = nn.Identity()
        if attention is not None:
            self.attention = C2PSA(channels, repeats=repeats, build_feedforward=_get_feedforward_builder(attention))

    def encode_last_level(self, x: Tensor) -> Tensor:
        return self.attention(self.gate(self.pyramid(x)))


@ENCODERS.register("yolo", capture_safe=True)
def build_yolo_encoder(
    input_shapes: Sequence[FeatureShape],
    *,
    pyramid: PyramidName | None = "sppf",
    attention: EncoderAttention | None = None,
) -> Stage:
    """Return a `YOLOEncoder` that keeps the backbone's channels."""
    return YOLOEncoder(input_shapes, input_shapes[-1].channels, pyramid, attention)


@ENCODERS.register("yolo11", capture_safe=True)
def build_yolo11_encoder(
    input_shapes: Sequence[FeatureShape],
    *,
    scale: ScaleName = "n",
    pyramid: PyramidName = "sppf",
    attention: EncoderAttention = "c2psa",
) -> Stage:
    """Return a `YOLOEncoder` with the width and depth of YOLO11's `scale`."""
    model_scale = YOLO11_SCALES[scale]
    return YOLOEncoder(input_shapes, model_scale.scale_channels(1024), pyramid, attention, model_scale.scale_repeats(2))


def _get_feedforward_builder(attention: EncoderAttention) -> UnitBuilder:
    if attention == "c2psa":
        return build_conv_feedforward
    if attention == "osem":
        return SEAM
    return partial(ATTENTION_BLOCKS.build, attention)
