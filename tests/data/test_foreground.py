from unittest.mock import patch

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xraydet
from tests.helpers import FORMAT_1_CHECKPOINT, get_tiny_overrides, load_json, preprocess_whole_image, run_command
from xraydet.config.schema import PreprocessConfig
from xraydet.data import preprocess
from xraydet.data.foreground import find_foreground_box
from xraydet.data.images import read_image

STRIDE = 32


def make_scan(background, noise_sigma=0, blade_origin=None, contrast=0, seed=0):
    """Return a 1225 x 954 image with a bag at (500, 400, 800, 600), and optionally a blade of 40 x 5 pixels."""
    image = np.full((954, 1225, 3), background, np.float32)
    image[400:600, 500:800] = (200, 120, 40)
    if blade_origin:
        x, y = blade_origin
        image[y : y + 5, x : x + 40] += contrast if np.mean(background) < 128 else -contrast
    noise = np.random.default_rng(seed).normal(0, noise_sigma, (954, 1225, 1))
    return (image + noise).round().clip(0, 255).astype(np.uint8)


def make_padded_bag(left, top):
    """Return a 384 x 384 image with the checkpoint fixture's bag, 128 pixels wide, at `left` and `top`."""
    bag = cv2.resize(read_image(FORMAT_1_CHECKPOINT.with_suffix(".png")), (128, 128), interpolation=cv2.INTER_AREA)
    return np.pad(bag, ((top, 256 - top), (left, 256 - left), (0, 0)), constant_values=252)


def compute_crop_box(image, input_size=640):
    """Return the xyxy region of `image` that preprocessing with `skip_air` keeps."""
    preprocessed = preprocess_whole_image(image, PreprocessConfig(size=input_size, skip_air=True), STRIDE)
    x, y = preprocessed.crop_origin
    height, width = preprocessed.pixels.shape[:2]
    return preprocessed.transform.invert_boxes(np.array([x, y, x + width, y + height]))


def assert_contains_box(outer, inner):
    assert (outer[:2] <= inner[:2]).all()
    assert (outer[2:] >= inner[2:]).all()


@pytest.mark.parametrize("background", [255, 0, 180, (250, 245, 220)])
@pytest.mark.parametrize("noise_sigma", [0, 1, 2])
def test_foreground_crop_removes_light_dark_and_noisy_background(background, noise_sigma):
    crop_box = compute_crop_box(make_scan(background, noise_sigma))
    assert_contains_box(crop_box, (500, 400, 800, 600))
    assert (crop_box[2:] - crop_box[:2]).prod() < 0.15 * 1225 * 954


@given(st.integers(0, 1185), st.integers(0, 949), st.sampled_from([(255, 0, 3), (10, 0, 3), (240, 2, 6), (255, 3, 10)]))
def test_foreground_crop_includes_low_contrast_object_outside_the_bag(x, y, case):
    background, noise_sigma, contrast = case
    image = make_scan(background, noise_sigma, (x, y), contrast, seed=x)
    assert_contains_box(compute_crop_box(image), (x, y, x + 40, y + 5))


@pytest.mark.parametrize(("background", "noise_sigma", "contrast"), [(255, 0, 3), (240, 2, 6)])
@pytest.mark.parametrize("input_size", [320, 640, 1280])
def test_foreground_crop_includes_object_edge_at_stride_boundary(background, noise_sigma, contrast, input_size):
    rng = np.random.default_rng(0)
    with patch.object(preprocess, "MAX_DISTINCT_CROP_LENGTHS", 100):  # rounding the length up would mask a failure
        for start in range(60, 68):
            end = start + 64
            image = background + rng.normal(0, noise_sigma, (640, 640, 1))
            image[start:end, start:end] -= contrast
            crop_box = compute_crop_box(image.round().astype(np.uint8).repeat(3, 2), input_size)
            assert_contains_box(crop_box, (start, start, end, end))


@pytest.mark.parametrize("image_width", [64, 416, 640, 1280])
def test_foreground_crops_are_stride_aligned_and_have_few_distinct_widths(image_width):
    config = PreprocessConfig(size=(64, image_width), resize="stretch", skip_air=True)
    crop_widths = set()
    for start, end in np.sort(np.random.default_rng(0).integers(image_width, size=(300, 2))):
        image = np.full((64, image_width, 3), 255, np.uint8)
        image[20:40, start : end + 1] = 0
        preprocessed = preprocess_whole_image(image, config, STRIDE)
        left = preprocessed.crop_origin[0]
        crop_width = preprocessed.pixels.shape[1]
        crop_widths.add(crop_width)
        assert 0 <= left <= start
        assert end < left + crop_width <= image_width
        assert left % STRIDE == crop_width % STRIDE == 0
    assert 1 < len(crop_widths) <= 10


def test_foreground_box_covers_image_without_uniform_background():
    texture = cv2.resize(np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8), (300, 200))
    noise = np.random.default_rng(0).integers(256, size=(200, 300, 3), dtype=np.uint8)
    assert find_foreground_box(texture) == find_foreground_box(noise) == (0, 0, 300, 200)


@pytest.mark.parametrize("shape", [(954, 1225), (1, 1), (3, 4000)])
def test_blank_image_has_no_detections_and_error_status(shape):
    decision = xraydet.load(FORMAT_1_CHECKPOINT, skip_air=True).screen([np.full(shape, 255, np.uint8)])
    assert decision.status == "error"
    assert len(decision.detections[0]) == 0


def test_skip_air_detections_match_uncropped_and_are_independent_of_the_batch():
    uncropped_predictor = xraydet.load(FORMAT_1_CHECKPOINT, device="cpu", image_size=(384, 384), skip_air=False)
    predictor = xraydet.load(FORMAT_1_CHECKPOINT, device="cpu", image_size=(384, 384), skip_air=True)
    images = [make_padded_bag(40, 200), make_padded_bag(200, 72), make_padded_bag(0, 0)]
    for image, detections in zip(images, predictor(images), strict=True):
        unbatched = predictor(image)
        uncropped = uncropped_predictor(image)
        assert detections.labels.tolist() == unbatched.labels.tolist() == uncropped.labels.tolist() != []
        np.testing.assert_allclose(detections.boxes, unbatched.boxes, atol=0.01)
        np.testing.assert_allclose(detections.scores, unbatched.scores, atol=1e-4)
        np.testing.assert_allclose(detections.boxes, uncropped.boxes, atol=1)
        np.testing.assert_allclose(detections.scores, uncropped.scores, atol=0.03)
        assert predictor.load_image(image).tiles[0].preprocessed.pixels.size < image.size / 3


def test_skip_air_is_stored_in_the_checkpoint_and_boxes_stay_inside_the_image(family):
    run_command("train", *get_tiny_overrides(family), "skip_air=true", "augment_on_device=true", "output_dir=run")
    assert load_json("run/metrics.json")["skip_air"]
    predictor = xraydet.load("run/best.pt", threshold=0, image_size=(384, 384))
    assert predictor.preprocess.skip_air
    boxes = predictor(make_padded_bag(200, 200)).boxes
    assert len(boxes) >= 20
    assert 0 <= boxes.min() < boxes.max() <= 384
