"""The base classes of the four stages of a `Detector`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from xraydet.errors import UserError
from xraydet.layers.csp import collect_layer_outputs
from xraydet.structures import Candidates, FeatureShape, Targets


class Stage(nn.Module):
    """Base class for backbones, encoders and necks, which return a list of feature maps, highest resolution first.

    A backbone is built as `Backbone(**options)`, and takes images [B, 3, H, W] with values in [0, 1]. An encoder or a
    neck is built as `Stage(input_shapes, **options)` from the previous stage's `shapes`, and takes its feature maps.

    Attributes:
        shapes: The channels and stride of each returned feature map.
        is_fully_convolutional: False for a backbone or a neck whose output depends on the extent of its input. Under
            `skip_air`, the foreground crop is then padded to the whole image for every stage but the head.
    """

    shapes: Sequence[FeatureShape]
    is_fully_convolutional = True

    def load_pretrained_weights(self) -> None:
        """Load a backbone's weights from elsewhere. A new run calls this; loading a checkpoint never does."""


class SequentialBackbone(Stage):
    """A backbone whose layers run in sequence.

    Args:
        levels: The layers that lead to each of the levels P2 to P5, which have strides 4 to 32.
        channels: The channels of P2 to P5.
        min_level: The first level that is returned.
    """

    def __init__(self, levels: Sequence[Sequence[nn.Module]], channels: Sequence[int], min_level: int) -> None:
        super().__init__()
        p2_layers, p3_layers, *deeper_levels = levels
        # P2 and P3 share a section, so that the state_dict keys do not depend on min_level.
        self.sections = nn.ModuleList(nn.Sequential(*layers) for layers in ([*p2_layers, *p3_layers], *deeper_levels))
        self.p2_layer_count = len(p2_layers)
        self.min_level = min_level
        shapes = [FeatureShape(count, 2**level) for level, count in enumerate(channels, 2)]
        self.shapes = shapes[min_level - 2 :]

    def forward(self, x: Tensor) -> list[Tensor]:
        features = []
        for index, section in enumerate(self.sections):
            if index == 0 and self.min_level == 2:
                outputs = collect_layer_outputs(section.children(), x)
                features.append(outputs[self.p2_layer_count - 1])
                x = outputs[-1]
            else:
                x = section(x)
            features.append(x)
        return features[-len(self.shapes) :]


class LastLevelEncoder(Stage, ABC):
    """An encoder that replaces the lowest-resolution level with one of `out_channels`, and passes the others on."""

    def __init__(self, input_shapes: Sequence[FeatureShape], out_channels: int) -> None:
        super().__init__()
        self.shapes = [*input_shapes[:-1], FeatureShape(out_channels, input_shapes[-1].stride)]

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        return [*features[:-1], self.encode_last_level(features[-1])]

    @abstractmethod
    def encode_last_level(self, x: Tensor) -> Tensor:
        """Map [B, C, H, W] to [B, out_channels, H, W]."""


class Head(nn.Module, ABC):
    """Base class for detection heads, which are built as `Head(input_shapes, num_classes, **options)`.

    The output of `forward` is specific to the head, and is passed unchanged to `loss` and `decode`.

    Attributes:
        nms_iou: The IoU threshold of the NMS that is applied to the decoded boxes. At 1 nothing is suppressed,
            and the best pairs of a box and a class are reported. With None each box is reported for its best class.
        is_fully_convolutional: Whether each output depends only on nearby features, so that it can run on a crop.
    """

    nms_iou: float | None = None
    is_fully_convolutional = False

    @abstractmethod
    def forward(self, features: list[Tensor], targets: Targets | None = None) -> Any:
        """Return the raw output for the neck's feature maps. `targets` are given in training only."""

    @abstractmethod
    def loss(self, output: Any, targets: Targets) -> dict[str, Tensor]:
        """Return the weighted loss terms by name, as float32 scalars. Training minimizes their sum."""

    @abstractmethod
    def decode(self, output: Any) -> Candidates:
        """Return float32 xyxy boxes [B, N, 4] in input pixels, and class scores [B, N, K] in [0, 1]."""

    def get_class_parameter_names(self) -> list[str]:
        """Return the state_dict keys whose first axis is the class. Fine-tuning matches these rows by class name."""
        return []


def require_doubling_strides(shapes: Sequence[FeatureShape]) -> None:
    """Raise UserError unless each level has twice the stride of the one before it, as a feature pyramid needs."""
    strides = [shape.stride for shape in shapes]
    if any(coarse != 2 * fine for fine, coarse in pairwise(strides)):
        raise UserError(f"The neck's inputs have strides {strides}, but each must be twice the one before it.")
