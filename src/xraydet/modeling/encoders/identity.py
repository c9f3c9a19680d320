"""The encoder of models that have none."""

from collections.abc import Sequence

from torch import Tensor

from xraydet.modeling.stages import Stage
from xraydet.registry import ENCODERS
from xraydet.structures import FeatureShape


@ENCODERS.register("identity", capture_safe=True)
class IdentityEncoder(Stage):
    """Passes the backbone's feature maps on unchanged."""

    def __init__(self, input_shapes: Sequence[FeatureShape]) -> None:
        super().__init__()
        self.shapes = input_shapes

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        return features
