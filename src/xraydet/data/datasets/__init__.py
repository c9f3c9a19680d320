"""The built-in dataset readers. Importing this package registers them."""

from xraydet.data.datasets import coco, dvxray, opixray, sixray, synthetic, voc, yolo

__all__ = ["coco", "dvxray", "opixray", "sixray", "synthetic", "voc", "yolo"]
