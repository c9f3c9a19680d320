"""The feature pyramid network (Lin et al., 2017)."""

from collections.abc import Sequence
from typing import Annotated, cast

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from xraydet.modeling.stages import Stage, require_doubling_strides
from xraydet.registry import NECKS
from xraydet.structures import FeatureShape

IS_AVX2_CPU = torch.backends.cpu.get_cpu_capability() == "AVX2"


@NECKS.register("fpn", capture_safe=True)
class FPN(Stage):
    """A top-down pathway of sums, without normalization or activation.

    Args:
        input_shapes: The shapes of the input levels, highest resolution first.
        width: The channels of every output level.
    """

    def __init__(
        self, input_shapes: Sequence[FeatureShape], *, width: Annotated[int, Field(gt=0, le=2048)] = 256
    ) -> None:
        super().__init__()
        require_doubling_strides(input_shapes)
        self.shapes = [FeatureShape(width, shape.stride) for shape in input_shapes]
        self.lateral = nn.ModuleList(nn.Conv2d(shape.channels, width, 1) for shape in input_shapes)
        self.output = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in input_shapes)
        for name, parameter in self.named_parameters():
            if name.endswith("weight"):
                nn.init.kaiming_uniform_(parameter, a=1)
            else:
                nn.init.zeros_(parameter)

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        merged = [self.lateral[-1](features[-1])]
        for level in reversed(range(len(features) - 1)):
            merged.insert(0, self.lateral[level](features[level]).add_(F.interpolate(merged[0], scale_factor=2.0)))
        levels = zip(cast(Sequence[nn.Conv2d], self.output), merged, strict=True)
        if self.training and merged[0].is_cpu and IS_AVX2_CPU:
            # There, the weight gradient for such large feature maps is several times slower in channels-last format.
            return [F.conv2d(x.contiguous(), conv.weight.contiguous(), conv.bias, padding=1) for conv, x in levels]
        return [conv(x) for conv, x in levels]
