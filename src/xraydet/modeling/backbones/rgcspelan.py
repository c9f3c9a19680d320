"""RPR-DETR's backbone."""

from xraydet.config.model import MinLevel
from xraydet.layers.conv import ConvNorm
from xraydet.layers.csp import RGCSPELAN
from xraydet.modeling.stages import SequentialBackbone
from xraydet.registry import BACKBONES


@BACKBONES.register("rgcspelan", capture_safe=True)
class RGCSPELANBackbone(SequentialBackbone):
    """A strided convolution and an RGCSPELAN block per level. It returns the levels from `min_level` to P5."""

    def __init__(self, *, min_level: MinLevel = 3) -> None:
        stem = ConvNorm(3, 64, 3, stride=2)
        p2 = [stem, ConvNorm(64, 128, 3, stride=2), RGCSPELAN(128, 128, depth=1, hidden_channels=32)]
        p3 = [ConvNorm(128, 256, 3, stride=2), RGCSPELAN(256, 256, depth=1, hidden_channels=64)]
        p4 = [ConvNorm(256, 384, 3, stride=2), RGCSPELAN(384, 384, depth=1, hidden_channels=192)]
        p5 = [ConvNorm(384, 384, 3, stride=2), RGCSPELAN(384, 384, depth=3, hidden_channels=192)]
        super().__init__([p2, p3, p4, p5], (128, 256, 384, 384), min_level)
