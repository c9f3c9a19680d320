"""The options `flip_tta` and `nms_iou`."""

import numpy as np
import pytest

import xraydet
from tests.evaluation.detections import build_detections
from tests.helpers import FORMAT_1_CHECKPOINT, load_threat_scan
from xraydet.checkpoint import Calibration, Checkpoint
from xraydet.config.schema import PredictorConfig
from xraydet.inference.flip_tta import merge_flipped_detections
from xraydet.workflows.loading import build_predictor


def load_predictor(model, **options):
    return build_predictor(model, PredictorConfig(device="cpu", **options))


@pytest.mark.parametrize(
    ("nms_iou", "expected_scores"),
    [(None, [0.9, 0.8, 0.6, 0.5]), (1, [0.9, 0.8, 0.6, 0.5]), (0.9, [0.9, 0.8, 0.7, 0.6, 0.5])],
)
def test_merge_suppresses_only_between_passes_and_within_class(nms_iou, expected_scores):
    detections = build_detections((10, 0, 30, 20, 0, 0.9), (10, 0, 30, 21, 0, 0.8), (60, 0, 80, 20, 0, 0.4))
    flipped = build_detections((70, 0, 90, 30, 0, 0.7), (70, 0, 90, 20, 1, 0.6), (20, 0, 40, 20, 0, 0.5))
    merged = merge_flipped_detections(detections, flipped, 100, nms_iou)
    assert merged.scores.tolist() == expected_scores
    assert merged.boxes[-2:].tolist() == [[10, 0, 30, 20], [60, 0, 80, 20]]


@pytest.mark.parametrize("skip_air", [False, True])
@pytest.mark.parametrize("width", [256, 1024], ids=["whole", "tiled"])
def test_flip_tta_gives_mirrored_detections_for_mirrored_scan(screening_checkpoint, skip_air, width):
    image = np.full((256, width, 3), 255, np.uint8)
    image[8:-8, 8:184] = load_threat_scan()[8:-8, 40:216]
    predictor = xraydet.load(screening_checkpoint, device="cpu", skip_air=skip_air, flip_tta=True, nms_iou=0.6)
    assert predictor.backend.nms_iou == 0.6
    prediction, mirrored = predictor.predict_stream([image, image[:, ::-1]], 0.05)
    assert len(prediction.detections) > 0
    assert (prediction.tiles[0].preprocessed.pixels.shape[1] < 128) == skip_air
    np.testing.assert_allclose(mirrored.detections.scores, prediction.detections.scores, atol=1e-4)
    expected_boxes = prediction.detections.boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (width, 0, width, 0)
    np.testing.assert_allclose(mirrored.detections.boxes, expected_boxes, atol=0.01)


def test_nms_iou_and_flip_tta_void_calibration_only_if_they_differ():
    calibration = Calibration(false_alarm_rate=0.01, confidence=0.95, bags=300, views=1)
    model = Checkpoint.load(FORMAT_1_CHECKPOINT).model_copy(update={"calibration": calibration})
    unchanged = load_predictor(model, nms_iou=0.5, flip_tta=False)
    assert unchanged.calibration_voided_by == []
    assert load_predictor(model, flip_tta=True).calibration_voided_by == ["flip_tta"]
    without_nms = load_predictor(model, nms_iou=1)
    assert without_nms.calibration_voided_by == ["nms_iou"]
    assert len(without_nms(load_threat_scan())) > len(unchanged(load_threat_scan()))
