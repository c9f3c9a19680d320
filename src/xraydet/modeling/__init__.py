"""Detection models, and everything needed to write a component for one. Importing it registers the built-in ones."""

from xraydet.modeling import assigners, attention, backbones, box_losses, criteria, encoders, heads, necks
from xraydet.modeling.assigners import Assignment
from xraydet.modeling.fuse import fuse_model
from xraydet.modeling.meta_arch import DetectionModel, Detector, build_detector
from xraydet.modeling.stages import Head, Stage
from xraydet.registry import (
    ASSIGNERS,
    ATTENTION_BLOCKS,
    BACKBONES,
    BOX_LOSSES,
    CRITERIA,
    ENCODERS,
    HEADS,
    MATCHERS,
    META_ARCHITECTURES,
    NECKS,
    Spec,
)
from xraydet.structures import Candidates, FeatureShape, Targets

__all__ = [
    "ASSIGNERS",
    "ATTENTION_BLOCKS",
    "BACKBONES",
    "BOX_LOSSES",
    "CRITERIA",
    "ENCODERS",
    "HEADS",
    "MATCHERS",
    "META_ARCHITECTURES",
    "NECKS",
    "Assignment",
    "Candidates",
    "DetectionModel",
    "Detector",
    "FeatureShape",
    "Head",
    "Spec",
    "Stage",
    "Targets",
    "assigners",
    "attention",
    "backbones",
    "box_losses",
    "build_detector",
    "criteria",
    "encoders",
    "fuse_model",
    "heads",
    "necks",
]
