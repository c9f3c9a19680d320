"""Detection heads, which take any number of feature levels."""

from xraydet.modeling.heads import rtdetr, yolo

__all__ = ["rtdetr", "yolo"]
