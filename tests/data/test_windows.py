from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import build_dataset, write_file
from xraydet.config.augment import AugmentConfig
from xraydet.config.schema import PreprocessConfig
from xraydet.data.cache import ResizedImageCache
from xraydet.data.hard_negatives import HardNegativePool
from xraydet.data.images import write_image
from xraydet.data.transforms.crop_mosaic import CropMosaic
from xraydet.data.transforms.curriculum import RunProgress, apply_curriculum, compute_run_progress
from xraydet.data.transforms.opencv_renderer import render_image
from xraydet.data.transforms.packing import pack_rectangles

END_OF_RUN = RunProgress(fraction=1, elapsed_epochs=10, remaining_epochs=0)
CONFIG = AugmentConfig(windows=1, clutter=0.3, context=0.5, scale=0.2, stretch=0.2, turn=0.5, flip_horizontal=0.5)


def build_image_cache(box_width):
    """Return white images with a red object (label 0) and a green one (label 1), each half as high as wide."""
    box_height = box_width // 2
    for index in range(6):
        image = np.full((256, 256, 3), 255, np.uint8)
        lines = []
        for label, (x, y) in enumerate([(10 + 7 * index, 12), (40, 20 + box_height + 3 * index)]):
            image[y : y + box_height, x : x + box_width] = np.eye(3)[label] * 255
            normalized_box = np.array([x + box_width / 2, y + box_height / 2, box_width, box_height]) / 256
            lines.append(f"{label} {' '.join(map(str, normalized_box))}")
        write_image(Path(f"bags/train/{index}.png"), image)
        write_file(f"bags/train/{index}.txt", "\n".join(lines))
    write_file("bags/classes.txt", "red\ngreen")
    split = build_dataset("yolo", "bags").get_split("train")
    return ResizedImageCache(split, PreprocessConfig(size=256, pad=255), 1e9)


def compose_mosaic(image_cache, seed, config=CONFIG, hard_negatives=None, progress=END_OF_RUN):
    """Return the pixels of one crop mosaic, and its `TransformParams`."""
    canvas = np.empty((256, 256, 3), np.uint8)
    result = CropMosaic(image_cache, config).sample_transform(
        np.arange(len(image_cache.split)),
        hard_negatives or HardNegativePool(),
        lambda index: (index, image_cache.get_image(index)),
        progress,
        np.random.default_rng(seed),
    )
    images = {index: image_cache.get_image(index) for index in result.tiles.image_indices}
    render_image(result, images, canvas, 255)
    return canvas, result


@given(st.integers(0, 1000), st.integers(64, 700), st.integers(64, 700), st.integers(2, 900))
def test_pack_rectangles_tiles_the_image_with_at_least_the_requested_extents(seed, width, height, max_side):
    rng = np.random.default_rng(seed)
    requested_extents = rng.uniform(1, max_side, (128, 2))
    indices, boxes = pack_rectangles(requested_extents, (width, height), rng)
    coverage = np.zeros((height, width), int)
    for x1, y1, x2, y2 in boxes:
        coverage[y1:y2, x1:x2] += 1
    assert (coverage == 1).all()
    assert (boxes[:, 2:] - boxes[:, :2] >= np.minimum(requested_extents[indices], (width, height))).all()


@pytest.mark.parametrize(("box_width", "min_mean_box_count"), [(24, 15), (200, 0.7)])
def test_crop_mosaic_boxes_match_objects_and_window_size_follows_box_size(box_width, min_mean_box_count):
    image_cache = build_image_cache(box_width)
    box_counts = []
    annotated_area = 0
    object_area = 0
    for seed in range(30):
        image, result = compose_mosaic(image_cache, seed)
        is_object = image[..., 2] < 128
        is_annotated = np.zeros_like(is_object)
        for (x1, y1, x2, y2), label in zip(result.boxes.round().astype(int), result.labels, strict=True):
            assert ((image[..., label] > 128) & is_object)[y1:y2, x1:x2].mean() > 0.85
            is_annotated[y1:y2, x1:x2] = True
        box_counts.append(len(result.boxes))
        annotated_area += (is_object & is_annotated).sum()
        object_area += is_object.sum()
    assert np.mean(box_counts) >= min_mean_box_count
    assert annotated_area > 0.75 * object_area  # the remainder is objects truncated by window borders


def test_crop_mosaic_is_a_function_of_the_seed():
    image_cache = build_image_cache(24)
    np.testing.assert_array_equal(compose_mosaic(image_cache, 3)[0], compose_mosaic(image_cache, 3)[0])


def test_crop_mosaic_samples_hard_negatives_in_proportion_to_score():
    image_cache = build_image_cache(24)
    config = CONFIG.model_copy(update={"clutter": 0.99, "mined": 1})
    # The first box is on the red object of image 2, so the labels reveal that its windows are positioned correctly.
    hard_negatives = HardNegativePool.from_arrays([2, 3], [[24, 12, 48, 24], [200, 200, 224, 212]], [0.9, 0.1])
    results = [compose_mosaic(image_cache, seed, config, hard_negatives)[1] for seed in range(2)]
    image_indices = [index for result in results for index in result.tiles.image_indices.tolist()]
    high_score_count = image_indices.count(2)
    low_score_count = image_indices.count(3)
    red_box_count = sum((result.labels == 0).sum() for result in results)
    assert high_score_count > 4 * low_score_count > 0
    assert high_score_count + low_score_count > 0.9 * len(image_indices)
    assert high_score_count <= red_box_count < high_score_count + low_score_count / 2


@pytest.mark.parametrize(("box_width", "expected_initial_scale"), [(24, 1), (68, 0.75), (120, 0.5)])
def test_curriculum_starts_with_more_objects_and_shrinks_only_large_ones(box_width, expected_initial_scale):
    image_cache = build_image_cache(box_width)
    config = AugmentConfig(windows=1, context=0.9, clutter=0.4, curriculum=0.8)
    initial_boxes, final_boxes = (
        np.concatenate([compose_mosaic(image_cache, seed, config, None, progress)[1].boxes for seed in range(8)])
        for progress in (RunProgress(0, 0, 10), RunProgress(0.8, 8, 2))
    )
    assert len(initial_boxes) > 1.5 * len(final_boxes)
    initial_width, final_width = ((boxes[:, 2] - boxes[:, 0]).max() for boxes in (initial_boxes, final_boxes))
    assert (initial_width, final_width) == pytest.approx((expected_initial_scale * box_width, box_width), rel=0.01)


@pytest.mark.parametrize(("box_width", "expected_factor"), [(24, 1), (68, 0.527), (120, 0.299)])
def test_curriculum_ends_with_less_context_and_clutter_for_large_objects(box_width, expected_factor):
    image_cache = build_image_cache(box_width)
    configs = (
        AugmentConfig(windows=1, context=0.9, clutter=0.4, curriculum=0.8),
        AugmentConfig(windows=1, context=0.9 * expected_factor, clutter=0.4 * expected_factor),
    )
    actual_count, expected_count = (
        sum(len(compose_mosaic(image_cache, seed, config)[1].boxes) for seed in range(8)) for config in configs
    )
    assert actual_count == pytest.approx(expected_count, rel=0.05)


@pytest.mark.parametrize(
    ("elapsed_epochs", "epochs", "time_budget_fraction", "expected_turn"),
    [(0, 30, 0, 0.5), (20, 30, 0, 0.5), (25, 30, 0, 0.125), (30, 30, 0, 0), (0, 2, 0, 0.02), (1, 30, 0.5, 0.005)],
)
def test_turn_fades_with_the_remaining_epochs(elapsed_epochs, epochs, time_budget_fraction, expected_turn):
    progress = compute_run_progress(elapsed_epochs, epochs, time_budget_fraction)
    faded_config, _ = apply_curriculum(CONFIG.model_copy(update={"fade_epochs": 10}), progress, 40, 0.1)
    assert faded_config.turn == pytest.approx(expected_turn)
    assert apply_curriculum(CONFIG, progress, median_box_size=400, median_side_fraction=0.9) == (CONFIG, 1)


@pytest.mark.parametrize("elapsed_epochs", [0.99, 1])
def test_windows_have_no_jitter_before_jitter_delay(elapsed_epochs):
    image_cache = build_image_cache(24)
    jitter_options = {"scale": 0.2, "stretch": 0.2, "saturation": 0.2, "value": 0.2}
    progress = compute_run_progress(elapsed_epochs, 3, 0)
    actual, expected = (
        compose_mosaic(image_cache, 0, AugmentConfig(windows=1, **options), None, progress)[0]
        for options in (jitter_options | {"jitter_delay": 1}, jitter_options if elapsed_epochs == 1 else {})
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("balance", "expected_fraction"), [(0, 1 / 10), (0.5, 1 / 4), (1, 1 / 2)])
def test_balance_raises_the_fraction_of_a_rare_class(balance, expected_fraction):
    write_file("bags/classes.txt", "rare\ncommon")
    for index in range(10):
        write_image(Path(f"bags/train/{index}.png"), np.full((256, 256, 3), index, np.uint8))
        write_file(f"bags/train/{index}.txt", f"{min(index, 1)} 0.5 0.5 0.05 0.05")
    image_cache = ResizedImageCache(build_dataset("yolo", "bags").get_split("train"), PreprocessConfig(size=256), 1e9)
    config = AugmentConfig(windows=1, clutter=0, balance=balance)
    labels = np.concatenate([compose_mosaic(image_cache, seed, config)[1].labels for seed in range(10)])
    assert (labels == 0).mean() == pytest.approx(expected_fraction, abs=0.04)
