"""The weights that a run starts from: xraydet's checkpoints, and the detectors of three other libraries."""

from xraydet.pretrained.loading import load_weights
from xraydet.pretrained.transfer import inherit_options, is_same_backbone, transfer_weights
from xraydet.pretrained.weights import PretrainedWeights

__all__ = ["PretrainedWeights", "inherit_options", "is_same_backbone", "load_weights", "transfer_weights"]
