"""The interface through which training, inference and export use a model."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn

from xraydet.config.base import DEFAULT_PAD_VALUE
from xraydet.config.model import ModelConfig
from xraydet.structures import Candidates, Targets


class DetectionModel(nn.Module, ABC):
    """Base class for meta-architectures, which are built as `Model(num_classes, **options)`.

    Images are RGB [B, 3, H, W] with values from 0 to 255, as uint8, or as float32 in an exported graph.

    Attributes:
        stride: Inference pads the height and width of an image to a multiple of this.
        nms_iou: The IoU threshold of the NMS that is applied to the predicted boxes, or None for no NMS.
        spec: The config with all defaults, which a checkpoint stores. Set by `build_detector`, like the next two.
        pad_value: The gray level of padding.
        is_capture_safe: Whether every component was registered with `capture_safe=True`.
    """

    stride: int = 32
    nms_iou: float | None = None
    spec: ModelConfig
    pad_value: int = DEFAULT_PAD_VALUE
    is_capture_safe: bool = False

    def forward(self, images: Tensor) -> Any:
        """Run the whole network once, as the FLOP counter does."""
        return self.predict_boxes(images)

    @abstractmethod
    def compute_losses(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Return the weighted loss terms by name, as float32 scalars. Training minimizes their sum."""

    @abstractmethod
    def predict_boxes(self, images: Tensor) -> Candidates:
        """Return float32 xyxy boxes [B, N, 4] in pixels and class scores [B, N, K], before thresholding and NMS."""

    def check_shapes(self, images: Tensor) -> None:
        """Run on `images`, and raise UserError if an intermediate output differs from its declared shape."""

    def get_class_parameter_names(self) -> list[str]:
        """Return the state_dict keys whose first axis is the class. Fine-tuning matches these rows by class name."""
        return []

    def load_pretrained_weights(self) -> None:
        """Load weights from elsewhere, if the options ask for it. A new run calls this; loading a checkpoint never."""
