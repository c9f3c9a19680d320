"""Necks, which fuse any number of feature levels whose strides double from one to the next."""

from xraydet.modeling.necks import ccfm, fpn, yolo

__all__ = ["ccfm", "fpn", "yolo"]
