"""Scans of an unusual size run at the training scale."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xraydet
from tests.helpers import FORMAT_1_CHECKPOINT, generate_benign_scans, load_threat_scan, run_command
from xraydet.checkpoint import Checkpoint
from xraydet.config.schema import PreprocessConfig, ScaleRange, ViewLayout
from xraydet.data.images import read_image, write_image
from xraydet.inference.backend import InferenceBackend
from xraydet.inference.content_checks import ContentLimits
from xraydet.inference.predictor import Predictor
from xraydet.inference.tiling import plan_intervals, tile_image

THREAT_IMAGE = load_threat_scan()
HALF_SCALE = ScaleRange(low=(0.5, 0.5), median=(0.5, 0.5), high=(0.5, 0.5))


def paste_on_white_canvas(image, size, corners):
    canvas = np.full((*size, 3), 255, np.uint8)
    for x, y in corners:
        canvas[y : y + image.shape[0], x : x + image.shape[1]] = image
    return canvas


class RedRegionBackend:
    """A fake backend that detects each red region of its input, and scores smaller regions higher."""

    stride = 32
    nms_iou = None
    device_type = "cpu"
    thread_count = None
    compute_candidates = InferenceBackend.compute_candidates

    def __call__(self, images, crops, min_score):
        boxes = np.zeros((len(images), 64, 4), np.float32)
        scores = np.zeros((len(images), 64, 1), np.float32)
        for index, image in enumerate(images):
            is_red = (image[..., 0] > 200) & (image[..., 1] < 50)
            regions = cv2.connectedComponentsWithStats(is_red.view(np.uint8))[2][1:]
            boxes[index, : len(regions)] = np.c_[regions[:, :2], regions[:, :2] + regions[:, 2:4]]
            scores[index, : len(regions), 0] = 1 - regions[:, 4] / is_red.size / 2
        return boxes, scores


def test_training_stores_scale_range(screening_checkpoint):
    assert Checkpoint.load(screening_checkpoint).preprocess.scale_range == HALF_SCALE


@pytest.mark.parametrize("skip_air", [False, True])
@pytest.mark.parametrize(
    ("size", "corners"),
    [
        ((256, 512), [(100, 0)]),
        ((256, 3328), [(256, 0), (2800, 0)]),
        ((900, 256), [(0, 600)]),
        ((1500, 1500), [(10, 20), (1200, 1000)]),
    ],
)
def test_padding_with_air_only_translates_detections(screening_checkpoint, skip_air, size, corners):
    detector = xraydet.load(screening_checkpoint, skip_air=skip_air)
    unpadded = detector(THREAT_IMAGE)
    assert len(unpadded) > 0
    detections = detector(paste_on_white_canvas(THREAT_IMAGE, size, corners))
    expected = np.concatenate([unpadded.boxes + corner * 2 for corner in corners])
    assert len(detections) == len(expected)
    assert np.abs(detections.boxes[:, None] - expected).max(2).min(0).max() < 0.1


@pytest.mark.parametrize("x", [0, 384, 768])
def test_one_sided_or_symmetric_padding_leaves_the_tile_unchanged(x):
    image = paste_on_white_canvas(THREAT_IMAGE[:, :100], (256, 256), [(30, 0)])
    preprocess = PreprocessConfig(size=128, scale_range=HALF_SCALE)
    belt = paste_on_white_canvas(image, (256, 1024), [(x, 0)])
    (tile,) = tile_image(belt, preprocess, 32).tiles
    (expected,) = tile_image(image, preprocess, 32).tiles
    np.testing.assert_array_equal(tile.preprocessed.pixels, expected.preprocessed.pixels)


def test_benign_bag_on_a_belt_is_clear_and_an_empty_belt_is_not(screening_checkpoint):
    detector = xraydet.load(screening_checkpoint)
    benign = next(image for image in generate_benign_scans(5, size=256) if not len(detector(image)))
    assert detector.screen([paste_on_white_canvas(benign, (256, 2000), [(700, 0)])]).status == "clear"
    assert detector.screen([paste_on_white_canvas(benign, (256, 2000), [])]).cause == "blank"


def test_tiling_does_not_affect_images_in_the_scale_range(screening_checkpoint):
    tiled = xraydet.load(screening_checkpoint, threshold=0.001)
    untiled = xraydet.load(screening_checkpoint, threshold=0.001, tiling=False)
    for size in [(256, 256), (280, 200), (150, 240)]:
        image = cv2.resize(THREAT_IMAGE, size)
        np.testing.assert_array_equal(tiled(image).boxes, untiled(image).boxes)


@pytest.mark.parametrize("side", [160, 768])
def test_image_at_another_resolution_keeps_its_untiled_detections(screening_checkpoint, side):
    image = cv2.resize(THREAT_IMAGE, (side, side), interpolation=cv2.INTER_AREA)
    expected = xraydet.load(screening_checkpoint, tiling=False)(image)
    assert len(expected) > 0
    detections = xraydet.load(screening_checkpoint)(image)
    assert np.abs(detections.boxes[:, None] - expected.boxes).max(2).min(0).max() < side / 20


def test_opaque_area_is_independent_of_resolution_and_padding(screening_checkpoint):
    detector = xraydet.load(screening_checkpoint, threshold=1)
    small = THREAT_IMAGE.copy()
    large = THREAT_IMAGE.copy()
    small[150:180, 150:180] = np.random.default_rng(0).integers(30, size=(30, 30, 1))
    large[100:200, 100:200] = np.random.default_rng(0).integers(30, size=(100, 100, 1))
    assert detector.screen([cv2.resize(small, (1024, 1024))]).status == "clear"
    assert detector.screen([paste_on_white_canvas(large, (1024, 1024), [(400, 400)])]).cause == "opaque_region"


@pytest.mark.parametrize("resize", ["letterbox", "stretch"])
@given(x=st.integers(0, 230), y=st.integers(0, 86), width=st.integers(4, 54), height=st.integers(4, 54))
def test_object_on_a_tile_boundary_is_detected_once_and_uncut(resize, x, y, width, height):
    image = np.random.default_rng(0).integers(60, 190, (280, 600, 3), np.uint8)  # no air
    image[2 * y : 2 * (y + height), 2 * x : 2 * (x + width)] = (255, 0, 0)
    preprocess = PreprocessConfig(size=128, resize=resize, scale_range=HALF_SCALE)
    predictor = Predictor(RedRegionBackend(), ["object"], preprocess, [0.1], ContentLimits(), ViewLayout())
    np.testing.assert_allclose(predictor(image).boxes, [2 * np.array([x, y, x + width, y + height])], atol=4)


@given(st.lists(st.tuples(st.integers(0, 1999), st.integers(1, 400)), min_size=1, max_size=6), st.integers(64, 300))
def test_plan_intervals_covers_foreground_without_empty_tiles(runs, tile_length):
    is_foreground = np.zeros(2000, bool)
    for start, length in runs:
        is_foreground[start : start + length] = True
    is_covered = np.zeros_like(is_foreground)
    for interval in plan_intervals(is_foreground, tile_length):
        assert 0 <= interval.start == interval.end - tile_length <= 2000 - tile_length
        assert is_foreground[interval.start : interval.end].any()
        is_covered[interval.start : interval.end] = True
    assert is_covered[is_foreground].all()


def test_tile_count_depends_on_bag_count_and_not_on_image_width():
    preprocess = PreprocessConfig(size=128, scale_range=HALF_SCALE)
    for width, corners in [(1000, [(300, 0)]), (30_000, [(300, 0)]), (30_000, [(300, 0), (9000, 0), (20_000, 0)])]:
        assert len(tile_image(paste_on_white_canvas(THREAT_IMAGE, (256, width), corners), preprocess, 32).tiles) == len(
            corners
        )


def test_tile_image_rejects_image_over_the_pixel_limit_at_training_scale():
    preprocess = PreprocessConfig(size=640, scale_range=ScaleRange(low=(10, 10), median=(10, 10), high=(10, 10)))
    with pytest.raises(xraydet.ScanError, match="10000 x 10000, and the limit is 64 million"):
        tile_image(np.zeros((1000, 1000, 3), np.uint8), preprocess, 32)


def test_belt_is_not_cleared_without_tiling(screening_checkpoint):
    belt = paste_on_white_canvas(THREAT_IMAGE, (256, 1024), [(256, 0)])
    for detector in (xraydet.load(FORMAT_1_CHECKPOINT), xraydet.load(screening_checkpoint, tiling=False)):
        assert detector.screen([belt]).cause == "unknown_scale"


@pytest.mark.parametrize("image_size", [64, 256])
def test_image_size_override_does_not_tile_images_in_the_scale_range(screening_checkpoint, image_size):
    (tile,) = xraydet.load(screening_checkpoint, image_size=image_size).load_image(THREAT_IMAGE).tiles
    assert tile.preprocessed.pixels.shape == (image_size, image_size, 3)


def test_explain_aligns_heat_map_with_the_bag_on_a_belt(screening_checkpoint):
    write_image(Path("belt.png"), paste_on_white_canvas(THREAT_IMAGE, (256, 960), [(704, 0)]))
    run_command("explain", f"checkpoint={screening_checkpoint}", "source=belt.png", "detections=1", "output_dir=out")
    panel = read_image("out/images/belt.png")[24:150, 484:964].astype(int)
    heat = (panel[..., 1] - panel[..., 2]).max(0)  # the color map runs from blue through green to red
    assert heat[:330].max() < 0 < heat[352:].max()
