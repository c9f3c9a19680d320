"""Training images that are the product of two layers."""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers import build_dataset, write_file
from xraydet.config.augment import AugmentConfig
from xraydet.config.schema import PreprocessConfig
from xraydet.data.batch_dataset import TrainBatchDataset
from xraydet.data.cache import ResizedImageCache
from xraydet.data.images import write_image

BATCH_SIZE = 64
GRAY_LEVELS = (204, 102)


def build_batch_dataset(**options):
    """Return batches of two scans. Each is white, except for one gray box whose label is the scan's index."""
    write_file("bags/classes.txt", "light\ndark")
    for label, gray_level in enumerate(GRAY_LEVELS):
        image = np.full((64, 64, 3), 255, np.uint8)
        image[16:32, 16 + 8 * label : 32 + 8 * label] = gray_level
        write_image(Path(f"bags/train/{label}.png"), image)
        write_file(f"bags/train/{label}.txt", f"{label} {(24 + 8 * label) / 64} 0.375 0.25 0.25")
    split = build_dataset("yolo", "bags").get_split("train")
    image_cache = ResizedImageCache(split, PreprocessConfig(size=64, pad=255), 1e9)
    return TrainBatchDataset(image_cache, AugmentConfig(**options), batch_size=BATCH_SIZE, epochs=3, seed=0)


def test_overlay_multiplies_transmissions_and_keeps_all_boxes():
    images, targets, files = build_batch_dataset(overlay=0.5)[0]
    assert 0.3 < (targets.valid.sum(1) == 2).float().mean() < 0.7
    for image, boxes, labels, valid, file_names in zip(images, *targets, files, strict=True):
        expected = torch.full((3, 64, 64), 255.0)
        for (x1, y1, x2, y2), label in zip(boxes[valid].round().int(), labels[valid], strict=True):
            expected[:, y1:y2, x1:x2] *= GRAY_LEVELS[label] / 255
        torch.testing.assert_close(image.float(), expected.round(), rtol=0, atol=0)
        assert [int(Path(name).stem) for name in file_names.split(" + ")] == labels[valid].tolist()


@pytest.mark.parametrize("epoch", [0, 1, 2])
def test_batches_before_overlay_delay_equal_those_without_overlay(epoch):
    options = {"windows": 1, "transforms": ["gamma"]}
    actual = build_batch_dataset(overlay=1, overlay_delay=2, **options)[epoch]
    assert torch.equal(actual.images, build_batch_dataset(**options)[epoch].images) == (epoch < 2)
