"""Meta-architectures: whole models, from images to losses and boxes."""

from xraydet.modeling.meta_arch.base import DetectionModel
from xraydet.modeling.meta_arch.build import build_detector
from xraydet.modeling.meta_arch.detector import Detector
from xraydet.modeling.meta_arch.faster_rcnn import FasterRCNN
from xraydet.modeling.meta_arch.staged import StagedModel

__all__ = ["DetectionModel", "Detector", "FasterRCNN", "StagedModel", "build_detector"]
