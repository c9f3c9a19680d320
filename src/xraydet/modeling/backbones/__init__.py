"""Backbones, which return the levels from `min_level` to P5. Level k has stride 2**k."""

from xraydet.modeling.backbones import hgnetv2, resnet, rgcspelan, timm, yolo

__all__ = ["hgnetv2", "resnet", "rgcspelan", "timm", "yolo"]
