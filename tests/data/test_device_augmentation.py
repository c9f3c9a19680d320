"""The torch renderer and the batched transforms, against their OpenCV forms."""

from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import pytest
import torch

from tests.helpers import build_dataset, write_file
from xraydet.config.augment import AugmentConfig
from xraydet.config.schema import PreprocessConfig
from xraydet.data import batch_dataset, cache
from xraydet.data.batch_dataset import TrainBatchDataset
from xraydet.data.cache import ResizedImageCache
from xraydet.data.images import write_image
from xraydet.data.transforms import PixelTransform, build_transform_pipeline
from xraydet.data.transforms.device import DeviceAugmenter
from xraydet.registry import TRANSFORMS

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
GEOMETRY = {"scale": 0.5, "shift": 0.1, "flip_horizontal": 0.5, "flip_vertical": 0.5}
WINDOWS = GEOMETRY | {"windows": 1, "turn": 0.5, "stretch": 0.2, "context": 2}
CASES = {  # the options, and the greatest difference between the renderers in gray levels
    "none": ({}, 1),
    "single": (GEOMETRY, 1),
    "mosaic": (GEOMETRY | {"mosaic": 1}, 1),
    "hsv": (GEOMETRY | {"mosaic": 1, "hue": 0.1, "saturation": 0.7, "value": 0.4}, 14),  # OpenCV's hues are integers
    "windows": (WINDOWS | {"saturation": 0.5, "value": 0.2}, 4),  # OpenCV 4.11 has 32 positions between two pixels
    "mixed": (WINDOWS | {"windows": 0.5, "mosaic": 0.5}, 4),
    "overlay": (WINDOWS | {"overlay": 0.5, "overlay_delay": 1, "transforms": [{"name": "cutout", "max_size": 0.7}]}, 6),
    "cutout": (GEOMETRY | {"transforms": [{"name": "cutout", "max_size": 0.7}]}, 1),
    "gamma": ({"transforms": ["gamma"]}, 2),
    "gaussian_blur": ({"transforms": ["gaussian_blur"]}, 2),
    "user_transform": ({"transforms": ["test_gain", "gamma"]}, 3),
}


@TRANSFORMS.register("test_gain")
class Gain(PixelTransform):
    def sample_params(self, image_size, rng):
        return rng.uniform(0.5, 1.5, 3)

    def transform_batch(self, images, params, generator):
        return images * params[..., None, None]


def write_split(directory):
    """Return 10 smooth, colorful images of different shapes, with two boxes each."""
    rng = np.random.default_rng(0)
    with chdir(directory):
        for index in range(10):
            image = cv2.resize(rng.integers(256, size=(9, 9, 3), dtype=np.uint8), rng.integers(70, 200, 2).tolist())
            write_image(Path(f"bags/train/{index}.png"), image)
            write_file(f"bags/train/{index}.txt", "0 0.2 0.3 0.2 0.1\n1 0.8 0.8 0.15 0.3")
        write_file("bags/classes.txt", "knife\ngun")
    return build_dataset("yolo", directory / "bags").get_split("train")


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    return write_split(tmp_path_factory.mktemp("device"))


def build_batch_dataset(split, options, *, augment_on_device):
    image_cache = ResizedImageCache(split, PreprocessConfig(size=(64, 96), pad=200), 1e9)
    config = AugmentConfig(**options)
    return TrainBatchDataset(image_cache, config, batch_size=8, epochs=2, seed=0, augment_on_device=augment_on_device)


def build_augmenter(dataset, device="cpu", **options):
    transforms = dataset.transform_pipeline.get_pixel_transforms()
    return DeviceAugmenter(dataset.thumbnails, transforms, torch.device(device), **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
def test_device_augmentation_matches_opencv(split, case, device):
    options, tolerance = CASES[case]
    host_dataset = build_batch_dataset(split, options, augment_on_device=False)
    # With whole images as thumbnails, both datasets choose the same dense points.
    with patch.object(cache, "THUMBNAIL_STRIDE", 1), patch.object(batch_dataset, "THUMBNAIL_STRIDE", 1):
        dataset = build_batch_dataset(split, options, augment_on_device=True)
        augmenter = build_augmenter(dataset, device)
    for step in range(len(dataset)):
        actual = augmenter.augment_batch(dataset[step])
        expected = host_dataset[step]
        assert actual.files == expected.files
        torch.testing.assert_close(actual.targets, expected.targets, rtol=0, atol=0)
        assert actual.images.is_contiguous(memory_format=torch.channels_last)
        differences = (actual.images.cpu().float() - expected.images).abs()
        # A hue gain is discontinuous at red, where a difference of one level may have a large effect.
        assert (differences > tolerance).float().mean() <= (0.003 if "hue" in options else 0)
        assert differences.mean() <= 0.2 + tolerance / 10


def test_dense_points_from_thumbnails_lie_on_the_bag():
    image = np.full((64, 96, 3), 200, np.uint8)
    image[:32, 48:] = 0
    write_image(Path("bags/train/0.png"), image)
    write_file("bags/train/0.txt", "0 0.2 0.8 0.05 0.05")
    write_file("bags/classes.txt", "knife")
    split = build_dataset("yolo", "bags").get_split("train")
    dataset = build_batch_dataset(split, {"windows": 1, "clutter": 0.99}, augment_on_device=True)
    images = build_augmenter(dataset).augment_batch(dataset[0]).images
    assert (images < 100).float().mean() > 0.7  # a quarter of the scan is dark


@pytest.mark.parametrize("device", DEVICES)
def test_device_noise_has_the_sampled_deviation_and_is_a_function_of_the_step(split, device):
    options = {"transforms": [{"name": "gaussian_noise", "probability": 1}]}
    dataset = build_batch_dataset(split, options, augment_on_device=True)
    augmenter = build_augmenter(dataset, device)
    batch = dataset[1]
    images = augmenter.augment_batch(batch).images.cpu()
    noise = images.float() - build_batch_dataset(split, {}, augment_on_device=False)[1].images
    np.testing.assert_allclose(noise.std((1, 2, 3)), batch.pixel_params[0], atol=0.3)
    augmenter.augment_batch(dataset[0])
    assert torch.equal(augmenter.augment_batch(dataset[1]).images.cpu(), images)


def test_unreadable_image_is_replaced_and_logged(tmp_path, caplog):
    split = write_split(tmp_path)
    Path(split.get_image_path(3)).write_bytes(b"")
    dataset = build_batch_dataset(split, {"windows": 0.5}, augment_on_device=True)
    build_augmenter(dataset)
    assert not any(split.files[3] in files for step in range(len(dataset)) for files in dataset[step].files)
    assert split.files[3] in caplog.text


def test_builtin_transforms_can_all_run_on_the_device():
    names = [name for name in TRANSFORMS.get_names() if TRANSFORMS.get_factory(name).__module__.startswith("xraydet.")]
    assert len(build_transform_pipeline(names).get_pixel_transforms()) == len(names) > 0


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, True])
def test_device_augmentation_does_not_synchronize(split, compile):
    transforms = ["cutout", "gaussian_noise", "gaussian_blur", "gamma"]
    options = CASES["hsv"][0] | {"windows": 0.5, "overlay": 0.5, "transforms": transforms}
    dataset = build_batch_dataset(split, options, augment_on_device=True)
    expected = build_augmenter(dataset, "cuda").augment_batch(dataset[0]).images
    augmenter = build_augmenter(dataset, "cuda", compile=compile)
    augmenter.augment_batch(dataset[0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = augmenter.augment_batch(dataset[0]).images
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (actual.float() - expected).abs().mean() < 0.5
