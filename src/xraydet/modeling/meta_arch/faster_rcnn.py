"""Faster R-CNN (Ren et al., 2015) on a feature pyramid (Lin et al., 2017), with the conventions of torchvision's."""

import importlib
from typing import Annotated

import torch
from torch import Tensor

from xraydet.errors import UserError
from xraydet.modeling.meta_arch.staged import StageAttentionSpecs, StagedModel, StageEpsilons
from xraydet.modeling.rcnn import PROPOSAL_GENERATORS, ROI_HEADS, RegionProposalNetwork, RoIHead
from xraydet.modeling.stages import require_doubling_strides
from xraydet.registry import BACKBONES, ENCODERS, META_ARCHITECTURES, NECKS, Spec
from xraydet.structures import Candidates, Targets


@META_ARCHITECTURES.register("faster_rcnn", capture_safe=False)
class FasterRCNN(StagedModel):
    """A two-stage detector. It is not capture-safe, since NMS and RoI pooling have data-dependent shapes.

    Args:
        num_classes: The number of foreground classes.
        backbone: Extracts feature maps from images.
        encoder: Adds global context to them.
        neck: Fuses them across levels, which must all get the same number of channels.
        rpn: Proposes regions of interest (RoIs).
        head: Classifies each RoI and refines its box.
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
        rpn: Annotated[Spec, PROPOSAL_GENERATORS] = "rpn",
        head: Annotated[Spec, ROI_HEADS] = "roi",
        attention: StageAttentionSpecs | None = None,
        batch_norm_eps: StageEpsilons | None = None,
    ) -> None:
        super().__init__(backbone, encoder, neck)
        # It takes 2 s, which other models are spared. The first forward pass is too late, since it may be traced.
        importlib.import_module("torchvision.ops")
        require_doubling_strides(self.neck.shapes)
        level_channels = [shape.channels for shape in self.neck.shapes]
        if len(set(level_channels)) > 1:
            raise UserError(
                f"Faster R-CNN shares its heads among the neck's levels, whose channels {level_channels} must "
                "therefore be equal. Choose a neck such as model/neck=fpn or model/neck=rfpn."
            )
        self.rpn: RegionProposalNetwork = PROPOSAL_GENERATORS.build(rpn, self.neck.shapes)
        self.head: RoIHead = ROI_HEADS.build(head, self.neck.shapes, num_classes)
        self.nms_iou = self.head.nms_iou
        self.insert_attention(attention)
        self.set_batch_norm_eps(batch_norm_eps)

    def compute_losses(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        features = self.extract_features(images)
        proposals, rpn_losses = self.rpn.compute_losses(features, targets)
        return self.head.compute_losses(features, proposals, targets) | rpn_losses

    def predict_from_features(self, features: list[Tensor]) -> Candidates:
        proposals = self.rpn(features)
        boxes, scores = self.head(features, proposals)
        # An image whose RPN output is not finite has lost proposals, and must not pass as one without detections.
        return Candidates(boxes, torch.where(proposals.is_finite[:, None, None], scores, torch.nan))

    def get_class_parameter_names(self) -> list[str]:
        return [f"head.{name}" for name in self.head.get_class_parameter_names()]
