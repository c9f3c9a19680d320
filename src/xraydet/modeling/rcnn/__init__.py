"""The two stages of Faster R-CNN that follow the neck. They import torchvision only when they run."""

from xraydet.modeling.rcnn.roi_head import ROI_HEADS, RoIHead
from xraydet.modeling.rcnn.rpn import PROPOSAL_GENERATORS, Proposals, RegionProposalNetwork

__all__ = ["PROPOSAL_GENERATORS", "ROI_HEADS", "Proposals", "RegionProposalNetwork", "RoIHead"]
