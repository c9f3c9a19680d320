"""Hard-negative mining: finding the model's false positives on its training images, for `CropMosaic` to sample."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from xraydet.acceleration.runtime import Runtime
from xraydet.data import Split
from xraydet.data.hard_negatives import HardNegativePool
from xraydet.data.transforms.device import DeviceAugmenter
from xraydet.distributed import all_gather_object, get_rank, get_world_size
from xraydet.evaluation.matching import compute_box_iou
from xraydet.inference.predictor import Predictor
from xraydet.modeling import DetectionModel
from xraydet.ops.batched_postprocess import select_batch_detections
from xraydet.progress import track_progress
from xraydet.structures import Detections, ResizePadTransform

MINED_FRACTION = 0.25
MIN_SCORE = 0.03
MAX_NEGATIVES_PER_IMAGE = 10
MAX_IOA = 0.3
"""A detection with this fraction of its area on an annotation of any class is not a hard negative."""
SCORE_DECAY = 0.5
"""The factor on the stored scores in each round of mining. The model has changed since it gave them."""

_ImageResult = tuple[Detections, tuple[float, float]]
"""An image's detections in its original pixels, and the x and y factors by which training resizes it."""


@dataclass(frozen=True)
class DeviceDetector:
    """Runs a model on training images that are on its device, so that mining neither reads files nor copies the model.

    Attributes:
        model: In eval mode.
        runtime: Its device and precision.
        augmenter: Holds the images.
        batch_size: The maximum number of images in one call of `model`.
    """

    model: DetectionModel
    runtime: Runtime
    augmenter: DeviceAugmenter
    batch_size: int

    def detect_images(self, image_indices: np.ndarray) -> Iterator[_ImageResult | None]:
        """Yield the result for each image, or None if it is unreadable or the model's output is not finite."""
        image_cache = self.augmenter.image_cache
        batch_size = max(min(self.batch_size, len(image_indices)), 1)
        for start in range(0, len(image_indices), batch_size):
            indices = image_indices[start : start + batch_size]
            # The last batch is filled with repeats, since a GPU prepares its kernels for each new shape.
            images, corners = self.augmenter.get_padded_images(np.resize(indices, batch_size))
            with torch.no_grad(), self.runtime.autocast():
                candidates = self.model.predict_boxes(images)
            results = select_batch_detections(candidates, min_score=MIN_SCORE, nms_iou=self.model.nms_iou)
            for index, (left, top), detections in zip(indices.tolist(), corners.tolist(), results, strict=False):
                if detections is None or index in self.augmenter.thumbnails.errors:
                    yield None
                    continue
                height, width = image_cache.split.image_sizes[index].tolist()
                resized_height, resized_width = image_cache.sizes[index].tolist()
                scale = (resized_width / width, resized_height / height)
                boxes = ResizePadTransform((height, width), scale, (left, top)).invert_boxes(detections.boxes)
                yield replace(detections, boxes=boxes), scale


def mine_hard_negatives(
    detector: Predictor | DeviceDetector, split: Split, image_order: np.ndarray, previous_pool: HardNegativePool
) -> HardNegativePool:
    """Update a pool of hard negatives from a part of `split`. Every rank must call it, and gets the whole pool.

    Args:
        detector: The current model. It must not tile, since boxes are stored at the scale of the training images.
        split: The training split.
        image_order: int [N], indices into `split`. The first `MINED_FRACTION` of them are mined.
        previous_pool: Its entries for the mined images are replaced, and the scores of the others decay.
    """
    mined_indices = image_order[: math.ceil(MINED_FRACTION * len(image_order))]
    rank_indices = mined_indices[get_rank() :: get_world_size()]
    if isinstance(detector, DeviceDetector):
        results = detector.detect_images(rank_indices)
    else:
        results = _detect_files(detector, split, rank_indices)
    results = track_progress(results, "Mining hard negatives", len(rank_indices))
    rank_pool = HardNegativePool.concatenate(
        _select_false_positives(result, split, image_index)
        for image_index, result in zip(rank_indices, results, strict=True)
        if result and len(result[0])
    )
    decayed_scores = SCORE_DECAY * previous_pool.scores
    decayed_pool = HardNegativePool.from_arrays(previous_pool.image_indices, previous_pool.boxes, decayed_scores)
    is_kept = ~np.isin(previous_pool.image_indices, mined_indices) & (decayed_scores >= MIN_SCORE)
    return HardNegativePool.concatenate([decayed_pool.select(is_kept), *all_gather_object(rank_pool)])


def _detect_files(predictor: Predictor, split: Split, image_indices: np.ndarray) -> Iterator[_ImageResult | None]:
    for prediction in predictor.predict_stream(map(split.get_image_path, image_indices), MIN_SCORE):
        yield (prediction.detections, prediction.tiles[0].preprocessed.transform.scale) if prediction.tiles else None


def _select_false_positives(result: _ImageResult, split: Split, image_index: int) -> HardNegativePool:
    detections, (scale_x, scale_y) = result
    ground_truth_boxes = split.get_ground_truth(image_index).boxes
    ioa = compute_box_iou(detections.boxes[:, None], ground_truth_boxes, use_ioa=True)
    negatives = detections.select(ioa.max(axis=1, initial=0) < MAX_IOA).select(slice(MAX_NEGATIVES_PER_IMAGE))
    boxes = negatives.boxes * (scale_x, scale_y, scale_x, scale_y)
    return HardNegativePool.from_arrays(np.full(len(negatives), image_index), boxes, negatives.scores)
