"""Label assignment: assigners give anchors to targets in the YOLO head, and matchers give queries in the DETR head."""

from xraydet.modeling.assigners.hungarian import UNMATCHED, HungarianMatcher
from xraydet.modeling.assigners.task_aligned import Assignment, TaskAlignedAssigner

__all__ = ["UNMATCHED", "Assignment", "HungarianMatcher", "TaskAlignedAssigner"]
