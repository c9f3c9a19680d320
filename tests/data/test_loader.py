"""Training batches: augmentation, sample order, workers and users' transforms."""

import multiprocessing
import os
import pickle
import signal
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.data import formats
from tests.helpers import build_dataset, build_split, preprocess_whole_image
from xraydet.config.augment import AugmentConfig
from xraydet.config.schema import PreprocessConfig
from xraydet.data.batch_dataset import TrainBatchDataset
from xraydet.data.cache import ResizedImageCache
from xraydet.data.hard_negatives import HardNegativePool
from xraydet.data.loader import TrainLoader, iterate_train_batches
from xraydet.data.transforms import TransformPipeline, build_transform_pipeline
from xraydet.data.transforms.affine import MosaicTile, sample_transform
from xraydet.data.transforms.opencv_renderer import render_image
from xraydet.data.workers import get_worker_context, limit_worker_count
from xraydet.errors import UserError
from xraydet.registry import TRANSFORMS
from xraydet.structures import Sample

CPU = torch.device("cpu")
MOSAIC = AugmentConfig(
    mosaic=1, close_mosaic=1, scale=0.5, shift=0.1, hue=0.015, saturation=0.7, value=0.4, flip_horizontal=0.5
)


@TRANSFORMS.register("test_invert")
class Invert:
    """Inverts all rows but the first, which gets a random value, and sets all labels to 0."""

    def __call__(self, sample, rng):
        image = 255 - sample.image
        image[0] = rng.integers(256)
        return Sample(image, sample.boxes, np.zeros_like(sample.labels))


@TRANSFORMS.register("test_raise")
class Raise:
    def __init__(self, *, is_user_error: bool):
        self.error_type = UserError if is_user_error else ValueError

    def __call__(self, sample, rng):
        raise self.error_type("The transform failed.")


def add_transform(spec):
    return MOSAIC.model_copy(update={"transforms": [spec]})


def build_batch_dataset(split, config=MOSAIC, cache_bytes=1e9, **options):
    image_cache = ResizedImageCache(split, PreprocessConfig(size=(64, 96)), cache_bytes)
    return TrainBatchDataset(image_cache, config, **{"batch_size": 4, "epochs": 2, "seed": 0} | options)


@pytest.fixture
def split():
    root = Path("安检 数据")
    formats.write_yolo_labelimg(
        root, {f"é {name}": annotations for name, annotations in formats.make_contents().items()}
    )
    for path in root.glob("*.jpg"):
        path.rename(path.with_suffix(".JPG"))
    return build_dataset("yolo", root).get_split("train")


def augment_samples(samples, size, config, rng):
    tiles = [
        MosaicTile(index, sample.image.shape[:2], sample.boxes, sample.labels) for index, sample in enumerate(samples)
    ]
    params = sample_transform(tiles, size, config, rng)
    canvas = np.empty((*size, 3), np.uint8)
    render_image(params, dict(enumerate(sample.image for sample in samples)), canvas, 114)
    return Sample(canvas, params.boxes, params.labels)


def make_black_box_sample(height, width, box):
    image = np.full((height, width, 3), 255, np.uint8)
    image[box[1] : box[3], box[0] : box[2]] = 0
    return Sample(image, np.array([box], np.float32), np.array([0]))


@given(st.integers(0, 10**6), st.sampled_from([1, 4]))
def test_augmented_boxes_cover_their_objects(seed, tile_count):
    config = AugmentConfig(scale=0.5, shift=0.1, flip_horizontal=0.5, flip_vertical=0.5)
    samples = [make_black_box_sample(100, 160, (60, 30, 100, 55))] * tile_count
    result = augment_samples(samples, (128, 160), config, np.random.default_rng(seed))
    is_dark = result.image[..., 0] < 60
    for x1, y1, x2, y2 in result.boxes.round().astype(int):
        assert is_dark[y1 + 1 : y2 - 1, x1 + 1 : x2 - 1].all()
        is_dark[max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1] = False
    # Only small remainders at the edge of a mosaic lose their box.
    max_uncovered_area = tile_count * 0.12 * 60 * 38 if tile_count > 1 else 0
    assert is_dark.sum() <= max_uncovered_area


def test_default_augment_config_is_identity():
    sample = make_black_box_sample(64, 96, (10, 20, 30, 50))
    result = augment_samples([sample], (64, 96), AugmentConfig(), np.random.default_rng(0))
    assert np.array_equal(result.image, sample.image)
    assert np.array_equal(result.boxes, sample.boxes)


@pytest.mark.parametrize("resize", ["letterbox", "stretch"])
@pytest.mark.parametrize("size", [(954, 1225), (300, 1400), (1400, 300)])
def test_preprocess_box_transform_round_trip(resize, size):
    sample = make_black_box_sample(*size, (100, 150, 220, 280))
    canvas, _, _, transform = preprocess_whole_image(sample.image, PreprocessConfig(size=640, resize=resize), 32)
    rows, columns = np.nonzero(canvas[..., 0] < 60)
    box = np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]])
    assert (max(canvas.shape), canvas.shape[0] % 32, canvas.shape[1] % 32) == (640, 0, 0)
    np.testing.assert_allclose(transform.invert_boxes(box), sample.boxes, atol=2.5)


@pytest.mark.parametrize(("workers", "cache_bytes"), [(0, 0), (2, 50_000)])
def test_batches_are_independent_of_workers_and_cache(split, workers, cache_bytes):
    config = add_transform("test_invert")
    expected = build_batch_dataset(split, config)
    dataset = build_batch_dataset(split, config, cache_bytes)
    with closing(iterate_train_batches(dataset, 3, workers=workers)) as batches:
        for step, batch in zip(range(3, len(expected)), batches, strict=True):
            torch.testing.assert_close(batch[:2], expected[step][:2], rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="NCCL is for Linux")
def test_workers_of_nccl_rank_are_not_forked_from_it_and_do_not_run_the_main_script(split, monkeypatch):
    main_module = ModuleType("__main__")
    main_module.__file__ = str(Path("unguarded.py").absolute())
    Path(main_module.__file__).write_text("raise SystemExit('The worker ran the main script.')")
    monkeypatch.setitem(sys.modules, "__main__", main_module)
    dataset = build_batch_dataset(split, add_transform("test_invert"))
    assert get_worker_context().get_start_method() == "fork"
    with patch("xraydet.data.workers.uses_nccl", return_value=True):
        assert get_worker_context().get_start_method() == "forkserver"
        with closing(iterate_train_batches(dataset, 3, workers=1)) as batches:
            torch.testing.assert_close(next(batches)[:2], dataset[3][:2], rtol=0, atol=0)
    assert sys.modules["__main__"] is main_module


def test_nccl_rank_has_no_workers_if_they_cannot_import_a_transform(caplog):
    local_pipeline = TransformPipeline((("local", lambda sample, rng: sample),))
    assert limit_worker_count(4, local_pipeline) == 4
    with patch("xraydet.data.workers.uses_nccl", return_value=True):
        assert limit_worker_count(4, build_transform_pipeline(["gamma", "test_invert"])) == 4
        assert limit_worker_count(4, local_pipeline) == 0
    assert "the transform 'local'" in caplog.text


def test_new_hard_negatives_apply_from_the_next_batch_in_the_same_workers(split):
    config = AugmentConfig(windows=1, clutter=0.9, mined=1)
    expected = build_batch_dataset(split, config, epochs=9)
    previous_children = set(multiprocessing.active_children())
    worker_sets = set()
    with closing(TrainLoader(build_batch_dataset(split, config, epochs=9), CPU, workers=2)) as loader:
        for step in range(9):
            if step in (1, 6):
                previous_images = expected[step].images
                expected.hard_negatives = HardNegativePool.from_arrays([step // 2], [[5, 5, 20, 20]], [0.5])
                assert not torch.equal(expected[step].images, previous_images)
                loader.set_hard_negatives(expected.hard_negatives)
            torch.testing.assert_close(loader.fetch_batch(step)[:2], expected[step][:2], rtol=0, atol=0)
            worker_sets.add(frozenset(multiprocessing.active_children()) - previous_children)
    assert [len(workers) for workers in worker_sets] == [2]


def test_mosaic_ends_by_epoch_or_time_budget(split):
    dataset = build_batch_dataset(split)
    with closing(TrainLoader(dataset, CPU, workers=0)) as loader:
        assert " + " in loader.fetch_batch(0, 0.4).files[0]
        assert " + " not in loader.fetch_batch(1, 0.5).files[0]
        assert " + " not in loader.fetch_batch(len(dataset) - 1).files[0]


def test_transforms_apply_after_builtin_augmentation(split):
    plain = build_batch_dataset(split)[0]
    transformed = build_batch_dataset(split, add_transform("test_invert"))[0]
    assert torch.equal(transformed.images[:, :, 1:], 255 - plain.images[:, :, 1:])
    assert len(transformed.images[:, 0, 0, 0].unique()) > 1  # each sample has its own generator
    torch.testing.assert_close(transformed.targets.boxes, plain.targets.boxes)
    assert plain.targets.labels.any()
    assert not transformed.targets.labels.any()


def test_transform_without_batch_form_is_refused_with_augment_on_device(split):
    with pytest.raises(UserError, match="augment_on_device=false"):
        build_batch_dataset(split, add_transform("test_invert"), augment_on_device=True)


@pytest.mark.skipif(os.name != "posix", reason="The test sends POSIX signals.")
@pytest.mark.parametrize(("preempt_signal", "requeue_signal_name"), [(None, "SIGUSR2"), ("USR1", "SIGUSR1")])
def test_worker_ignores_job_signals_and_ends_on_close(split, monkeypatch, preempt_signal, requeue_signal_name):
    if preempt_signal:
        monkeypatch.setenv("SUBMITIT_PREEMPT_SIGNAL", preempt_signal)
    previous_children = set(multiprocessing.active_children())
    with closing(TrainLoader(build_batch_dataset(split), CPU, workers=1)) as loader:
        loader.fetch_batch(0)
        (worker,) = set(multiprocessing.active_children()) - previous_children
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.Signals[requeue_signal_name]):
            os.kill(worker.pid, signal_number)
        for step in range(1, 5):  # more than it has prefetched
            loader.fetch_batch(step)
        assert worker.is_alive()
    assert set(multiprocessing.active_children()) <= previous_children


@pytest.mark.parametrize("error_type", [UserError, ValueError])
def test_worker_error_ends_workers_and_has_traceback_unless_user_error(split, error_type):
    previous_children = set(multiprocessing.active_children())
    is_user_error = error_type is UserError
    dataset = build_batch_dataset(split, add_transform({"name": "test_raise", "is_user_error": is_user_error}))
    with pytest.raises(error_type, match="The transform failed") as error_info:
        TrainLoader(dataset, CPU, workers=1).fetch_batch(0)
    assert set(multiprocessing.active_children()) <= previous_children
    assert ("Traceback" not in str(error_info.value)) == is_user_error


def test_epoch_order_is_seeded_permutation_of_all_images(split):
    dataset = build_batch_dataset(split)
    first_order = dataset.get_epoch_order(0).tolist()
    second_order = dataset.get_epoch_order(1).tolist()
    assert sorted(first_order) == sorted(second_order) == list(range(len(split)))
    assert second_order != first_order
    assert second_order != build_batch_dataset(split, seed=1).get_epoch_order(1).tolist()


def test_benign_share_sets_fraction_and_cycles_through_benign_images():
    split = build_split([[(0, 0, 9, 9, 0, 0)]] * 30 + [[]] * 101)
    # The last image is a view of a threat bag in which the threat is not visible.
    split = replace(split, has_threat=split.has_threat | (np.arange(131) == 130))
    dataset = build_batch_dataset(split, benign_share=0.25)
    orders = [dataset.get_epoch_order(epoch) for epoch in range(10)]
    assert all(len(order) == 40 and (order < 30).sum() == 30 for order in orders)
    assert set(np.concatenate(orders)) == set(range(130))


def test_large_split_has_no_python_object_per_image():
    pickled_objects = []

    class RecordingPickler(pickle.Pickler):
        def persistent_id(self, value):
            pickled_objects.append(value)

    with open("split.pickle", "wb") as file:
        RecordingPickler(file).dump(build_split([[]] * 50_000))
    assert len(pickled_objects) < 500


def test_unreadable_image_is_replaced_and_logged(split, caplog):
    dataset = build_batch_dataset(split, AugmentConfig())
    Path(split.get_image_path(0)).write_bytes(b"")
    files = [file for step in range(dataset.steps_per_epoch) for file in dataset[step].files]
    assert split.files[0] not in files
    assert split.files[0] in caplog.text


def test_unscaled_is_the_probability_of_a_scale_of_one():
    tile = MosaicTile(0, (64, 64), np.array([[22.0, 22.0, 42.0, 42.0]]), np.array([0]))
    config = AugmentConfig(scale=0.9, unscaled=0.5)
    rng = np.random.default_rng(0)
    is_unscaled = [
        np.array_equal(sample_transform([tile], (64, 64), config, rng).boxes, tile.boxes) for _ in range(200)
    ]
    assert 0.4 < np.mean(is_unscaled) < 0.6


@pytest.mark.parametrize("config", [add_transform("test_invert"), AugmentConfig(windows=1, clutter=0.4, overlay=0.5)])
def test_batches_do_not_depend_on_the_number_of_decoding_threads(split, config):
    batches = []
    for thread_count in (1, 3):
        with patch("torch.get_num_threads", return_value=thread_count):
            batches.append(build_batch_dataset(split, config)[1])
    expected, actual = batches
    assert torch.equal(actual.images, expected.images)
    assert torch.equal(actual.targets.boxes, expected.targets.boxes)
    assert actual.files == expected.files
