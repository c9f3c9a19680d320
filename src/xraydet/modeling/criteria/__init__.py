"""Criteria: from predictions and their assigned targets to float32 loss terms, which the head then weights."""

from xraydet.modeling.criteria.rtdetr import RTDETRCriterion
from xraydet.modeling.criteria.yolo import YOLOCriterion

__all__ = ["RTDETRCriterion", "YOLOCriterion"]
