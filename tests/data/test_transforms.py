import pickle
from dataclasses import replace

import numpy as np
import pytest

from xraydet.data.transforms import TransformPipeline, build_transform_pipeline, pipeline
from xraydet.errors import UserError
from xraydet.registry import Registry
from xraydet.structures import Sample

BUILTIN_NAMES = ["cutout", "gamma", "gaussian_blur", "gaussian_noise"]


def make_sample():
    """Return an 80 x 60 image with a background of 200, and two boxes that are filled with 60."""
    image = np.full((60, 80, 3), 200, np.uint8)
    image[10:20, 10:30] = 60
    image[40:50, 50:70] = 60
    return Sample(image, np.array([[10, 10, 30, 20], [50, 40, 70, 50]], np.float32), np.array([0, 1]))


def apply_builtin(name, sample, seed=0, **options):
    spec = {"name": name, "probability": 1} | options
    return build_transform_pipeline([spec])(sample, np.random.default_rng(seed))


def apply_function(function):
    """Run `function(sample)` as the only transform of a pipeline, under the name "custom"."""
    transforms = (("custom", lambda sample, rng: function(sample)),)
    return TransformPipeline(transforms)(make_sample(), np.random.default_rng(0))


@pytest.fixture
def registry(monkeypatch):
    registry = Registry("transform")
    monkeypatch.setattr(pipeline, "TRANSFORMS", registry)
    return registry


def test_empty_pipeline_returns_its_input_and_draws_no_random_numbers():
    sample = make_sample()
    rng = np.random.default_rng(0)
    assert build_transform_pipeline([])(sample, rng) is sample
    assert rng.random() == np.random.default_rng(0).random()


def test_pipeline_applies_registered_transforms_in_order(registry):
    @registry.register("multiply_add")
    class MultiplyAdd:
        def __init__(self, *, factor: int = 1, offset: int = 0):
            self.factor = factor
            self.offset = offset

        def __call__(self, sample, rng):
            return replace(sample, image=sample.image * self.factor + self.offset)

    specs = [{"name": "multiply_add", "offset": 1}, "multiply_add", {"name": "multiply_add", "factor": 2}]
    result = build_transform_pipeline(specs)(make_sample(), np.random.default_rng(0))
    assert result.image[10, 10, 0] == (60 + 1) * 2


def test_build_pipeline_rejects_transform_that_is_not_callable(registry):
    registry.register("incomplete")(type("Incomplete", (), {}))
    with pytest.raises(UserError, match="'incomplete' is not callable"):
        build_transform_pipeline(["incomplete"])


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("cutuot", "Did you mean 'cutout'"),
        ({"name": "gamma", "p": 1}, "no option 'p'"),
        ({"name": "gamma", "probability": 2}, "probability=2"),
    ],
)
def test_build_pipeline_rejects_invalid_spec(spec, message):
    with pytest.raises(UserError, match=message):
        build_transform_pipeline([spec])


def test_pipeline_is_picklable_and_deterministic():
    original = build_transform_pipeline([{"name": name, "probability": 1} for name in BUILTIN_NAMES])
    restored = pickle.loads(pickle.dumps(original))
    expected = original(make_sample(), np.random.default_rng(0))
    np.testing.assert_array_equal(restored(make_sample(), np.random.default_rng(0)).image, expected.image)


def test_pipeline_clips_boxes_and_drops_those_outside_the_image():
    result = apply_function(lambda sample: replace(sample, boxes=sample.boxes.astype(int) + 45))
    assert result.boxes.tolist() == [[55, 55, 75, 60]]
    assert result.boxes.dtype == np.float32
    assert result.labels.tolist() == [0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image": np.zeros((60, 80, 3))}, r"uint8 \[60, 80, 3\] like its input, not float64"),
        ({"image": np.zeros((30, 80, 3), np.uint8)}, r"not uint8 \[30, 80, 3\]"),
        ({"boxes": [[0, 0, 5, 5]]}, "boxes as a NumPy array, not list"),
        ({"boxes": np.zeros(8)}, r"boxes of shape \[N, 4\]"),
        ({"boxes": np.full((2, 4), np.nan)}, "finite boxes"),
        ({"boxes": np.array([[0, 0, 5, 5], [9, 0, 5, 5]])}, r"x1 <= x2 and y1 <= y2, not \[9, 0, 5, 5\]"),
        ({"labels": np.array([0])}, r"labels of shape \[2\]"),
        ({"labels": np.array([0.0, 0.5])}, "integer labels"),
        ({"labels": np.array([0, -1])}, "class indices, not -1"),
    ],
)
def test_pipeline_names_the_transform_that_returns_an_invalid_field(changes, message):
    with pytest.raises(UserError, match=f"transform 'custom' must return .*{message}"):
        apply_function(lambda sample: replace(sample, **changes))


def test_pipeline_rejects_result_that_is_not_a_sample():
    with pytest.raises(UserError, match="'custom' must return a Sample, not ndarray"):
        apply_function(lambda sample: sample.image)


@pytest.mark.parametrize("name", BUILTIN_NAMES)
def test_builtin_transform_honors_probability_and_preserves_its_input(name):
    sample = make_sample()
    assert not np.array_equal(apply_builtin(name, sample).image, sample.image)
    np.testing.assert_array_equal(apply_builtin(name, sample, probability=0).image, make_sample().image)


@pytest.mark.parametrize("name", BUILTIN_NAMES)
def test_builtin_transform_accepts_image_without_boxes(name):
    sample = replace(make_sample(), boxes=np.zeros((0, 4), np.float32), labels=np.zeros(0, np.int64))
    assert apply_builtin(name, sample).boxes.shape == (0, 4)


@pytest.mark.parametrize("name", ["gamma", "gaussian_blur", "gaussian_noise"])
def test_photometric_transform_preserves_boxes(name):
    sample = make_sample()
    result = apply_builtin(name, sample)
    np.testing.assert_array_equal(result.boxes, sample.boxes)
    np.testing.assert_array_equal(result.labels, sample.labels)


def test_cutout_drops_exactly_the_boxes_below_min_visibility():
    sample = make_sample()
    box_counts = set()
    for seed in range(40):
        result = apply_builtin("cutout", sample, seed, count=8, max_size=0.6, fill=0, min_visibility=0.5)
        is_visible = result.image != 0
        np.testing.assert_array_equal(result.image[is_visible], sample.image[is_visible])
        keep = [is_visible[y1:y2, x1:x2].mean() >= 0.5 for x1, y1, x2, y2 in sample.boxes.astype(int)]
        np.testing.assert_array_equal(result.boxes, sample.boxes[keep])
        np.testing.assert_array_equal(result.labels, sample.labels[keep])
        box_counts.add(len(result.boxes))
    assert {1, 2} <= box_counts


def test_gaussian_noise_is_zero_mean_and_equal_across_channels():
    sample = make_sample()
    noise = apply_builtin("gaussian_noise", sample, max_sigma=10).image.astype(int) - sample.image
    assert abs(noise.mean()) < 0.2
    assert 0 < noise.std() < 10
    assert (noise == noise[..., :1]).all()


def test_gaussian_noise_saturates_instead_of_overflowing():
    sample = replace(make_sample(), image=np.full((60, 80, 3), 255, np.uint8))
    assert 200 < apply_builtin("gaussian_noise", sample, max_sigma=10).image.min() < 255


def test_gaussian_blur_smooths_edges_and_preserves_the_mean():
    sample = make_sample()
    image = apply_builtin("gaussian_blur", sample, max_sigma=4).image
    assert 60 < image[15, 10, 0] < image[15, 9, 0] < 200
    assert image.mean() == pytest.approx(sample.image.mean(), abs=0.2)


def test_gamma_is_monotonic_and_bounded_and_preserves_black_and_white():
    levels = np.arange(256, dtype=np.uint8)
    sample = replace(make_sample(), image=np.tile(levels[:, None], (60, 1, 3)))
    curves = np.array([apply_builtin("gamma", sample, seed, max_gamma=2).image[0, :, 0] for seed in range(10)], int)
    assert (np.diff(curves) >= 0).all()
    assert (curves[:, [0, -1]] == (0, 255)).all()
    assert 64 <= curves[:, 128].min() < 128 < curves[:, 128].max() <= 181
