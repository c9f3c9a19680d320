"""Checking a predictor on generated bags, before it decides real ones."""

import numpy as np

from xraydet.data.synthetic_generator import generate_bag
from xraydet.errors import UserError
from xraydet.inference.predictor import Predictor


def run_self_test(predictor: Predictor) -> None:
    """Raise UserError unless the output is finite and depends on the input. This also prepares the kernels."""
    rng = np.random.default_rng(0)
    size = max(predictor.preprocess.size)
    top_scores = set()
    for _ in range(2):
        image = generate_bag(rng, size, max_items=3, item_size=0.2).image
        tile_detections = predictor.detect_tiles(predictor.load_image(image).tiles, min_score=0.0)
        finite_detections = [detections for detections in tile_detections if detections is not None]
        if len(finite_detections) < len(tile_detections):
            raise UserError("The model failed its self-test: its output is not finite. Try precision=fp32.")
        top_scores.add(b"".join(detections.scores.tobytes() for detections in finite_detections))
    if len(top_scores) == 1:
        raise UserError("The model failed its self-test: it gives the same scores for different bags.")
