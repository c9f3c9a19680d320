"""Test-time augmentation (TTA) with a horizontal flip: each network input also runs mirrored."""

from dataclasses import replace

import cv2
import numpy as np

from xraydet.data.preprocess import PreprocessedImage
from xraydet.evaluation.merging import MERGE_IOU, concatenate_detections, find_duplicates
from xraydet.ops.postprocess import MAX_DETECTIONS, needs_nms
from xraydet.structures import Detections


def flip_input(image: PreprocessedImage) -> PreprocessedImage:
    """Mirror the canvas of `image`, with its crop. The result keeps the `transform` of the unmirrored canvas."""
    x, y = image.crop_origin
    crop_origin = (image.canvas_size[1] - x - image.pixels.shape[1], y)
    return image._replace(pixels=cv2.flip(image.pixels, 1), crop_origin=crop_origin)


def merge_flipped_detections(
    detections: Detections, flipped_detections: Detections, canvas_width: int, nms_iou: float | None
) -> Detections:
    """Return the best MAX_DETECTIONS of both passes, without those that the other pass has with a higher score.

    Boxes of one pass never suppress each other, so a model without NMS keeps its own overlaps. No box or score is
    changed, so a higher threshold still gives a prefix of the same list.

    Args:
        detections: Those of an input, on its canvas.
        flipped_detections: Those of its `flip_input`, on the mirrored canvas.
        canvas_width: In pixels.
        nms_iou: The IoU above which boxes are duplicates. For a model without NMS, MERGE_IOU is used.
    """
    boxes = flipped_detections.boxes.copy()
    boxes[:, [0, 2]] = canvas_width - boxes[:, [2, 0]]
    merged = concatenate_detections([detections, replace(flipped_detections, boxes=boxes)])
    order = np.argsort(-merged.scores, kind="stable")
    merged = merged.select(order)
    is_flipped = order >= len(detections)
    is_duplicate = find_duplicates(merged, is_flipped, nms_iou if needs_nms(nms_iou) else MERGE_IOU)
    return merged.select(np.flatnonzero(~is_duplicate)[:MAX_DETECTIONS])
