"""The meta-architecture of both papers: backbone, encoder, neck and head."""

from typing import Annotated, Any

from torch import Tensor

from xraydet.modeling.meta_arch.staged import StageAttentionSpecs, StagedModel, StageEpsilons
from xraydet.modeling.stages import Head
from xraydet.ops.precision import disable_autocast
from xraydet.registry import BACKBONES, ENCODERS, HEADS, META_ARCHITECTURES, NECKS, Spec
from xraydet.structures import Candidates, Targets


@META_ARCHITECTURES.register("detector", capture_safe=True)
class Detector(StagedModel):
    """A single-stage detector. Each stage is built from the declared output shapes of the stage before it.

    Args:
        num_classes: The number of foreground classes.
        backbone: Extracts feature maps from images.
        encoder: Adds global context to them.
        neck: Fuses them across levels.
        head: Predicts boxes from them, and defines the loss.
        attention: The attention blocks to insert after each stage, by the stage's name.
        batch_norm_eps: The epsilon of all BatchNorms in a stage, by the stage's name. Imported weights set it.
    """

    def __init__(
        self,
        num_classes: int,
        *,
        backbone: Annotated[Spec, BACKBONES],
        encoder: Annotated[Spec, ENCODERS],
        neck: Annotated[Spec, NECKS],
        head: Annotated[Spec, HEADS],
        attention: StageAttentionSpecs | None = None,
        batch_norm_eps: StageEpsilons | None = None,
    ) -> None:
        super().__init__(backbone, encoder, neck)
        self.head: Head = HEADS.build(head, self.neck.shapes, num_classes)
        self.nms_iou = self.head.nms_iou
        self.insert_attention(attention)
        self.set_batch_norm_eps(batch_norm_eps)

    def forward(self, images: Tensor, targets: Targets | None = None) -> Any:
        """Return the head's raw output. `targets` are given in training only."""
        return self.head(self.extract_features(images), targets)

    def compute_losses(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        output = self(images, targets)
        with disable_autocast(images):
            return self.head.loss(output, targets)

    def predict_from_features(self, features: list[Tensor]) -> Candidates:
        """Run the head on the result of `extract_features`, and decode its output."""
        output = self.head(features)
        with disable_autocast(features[0]):
            return Candidates(*self.head.decode(output))

    def get_class_parameter_names(self) -> list[str]:
        return [f"head.{name}" for name in self.head.get_class_parameter_names()]
