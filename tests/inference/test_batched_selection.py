"""Selection of a whole batch with tensor operations equals selection image by image."""

import numpy as np
import pytest
import torch

import xraydet
from tests.helpers import FORMAT_1_CHECKPOINT, load_threat_scan
from xraydet.ops import batched_postprocess
from xraydet.ops.batched_postprocess import select_on_device, select_on_host
from xraydet.structures import Candidates

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def generate_candidates(device):
    """Return 5 images with tied scores and IoUs: crowded, scattered, without a high score, and two not finite."""
    generator = torch.Generator().manual_seed(0)
    extents = torch.tensor([24, 400, 24, 24, 24])[:, None, None]
    top_left = (torch.rand(5, 400, 2, generator=generator) * extents).round() - 10
    boxes = torch.cat([top_left, top_left + torch.randint(12, 24, (5, 400, 2), generator=generator)], -1)
    scores = torch.randint(1, 200, (5, 400, 3), generator=generator) / 200
    scores[2] /= 10_000
    boxes[3, 7, 1] = torch.inf
    scores[4, 7, 1] = torch.nan
    return Candidates(boxes.to(device), scores.to(device))


def assert_same_selection(candidates, **options):
    expected_batch = select_on_host(candidates, **options)
    for actual, expected in zip(select_on_device(candidates, **options), expected_batch, strict=True):
        assert (actual is None) == (expected is None)
        if expected is not None:
            for name in ("scores", "labels", "boxes"):
                np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), name, strict=True)
    return expected_batch


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("min_score", [0.001, 0.9, 1])
@pytest.mark.parametrize("nms_iou", [None, 0.25, 0.5, 1])
def test_device_selection_equals_host_selection(monkeypatch, device, min_score, nms_iou):
    if device == "cpu":
        monkeypatch.setattr(batched_postprocess, "NMS_BLOCK_SIZE", 128)
    _, scattered, empty, *not_finite = assert_same_selection(
        generate_candidates(device), min_score=min_score, nms_iou=nms_iou
    )
    assert (len(scattered) == 300) == (min_score == 0.001)
    assert len(empty) == 0
    assert not_finite == [None, None]


@pytest.mark.parametrize("device", DEVICES)
def test_device_selection_resolves_long_chain_of_overlaps(device):
    boxes = torch.tensor([0.0, 0, 10, 10]) + torch.arange(41)[:, None] * torch.tensor([3, 0, 3, 0])
    candidates = Candidates(boxes[None].to(device), torch.linspace(1, 0.5, 41, device=device)[None, :, None])
    (detections,) = assert_same_selection(candidates, min_score=0.1, nms_iou=0.5)
    assert detections.boxes.tolist() == boxes[::2].tolist()


@pytest.mark.gpu
def test_gpu_stream_equals_cpu_stream():
    image = load_threat_scan()
    images = [np.roll(image, 4 * index, 1)[: 256 - 64 * (index % 2)] for index in range(24)]
    gpu_detector = xraydet.load(FORMAT_1_CHECKPOINT, device="cuda", precision="fp32", skip_air=False)
    cpu_detector = xraydet.load(FORMAT_1_CHECKPOINT, device="cpu", skip_air=False)
    expected_predictions = list(cpu_detector.predict_stream(images, 0.001))
    for _ in range(4):  # eager calls, the capture, and a replay
        for actual, expected in zip(gpu_detector.predict_stream(images, 0.001), expected_predictions, strict=True):
            assert actual.fault == expected.fault
            expected_scores = expected.detections.get_max_score_per_class(3)
            np.testing.assert_allclose(actual.detections.get_max_score_per_class(3), expected_scores, atol=0.05)
