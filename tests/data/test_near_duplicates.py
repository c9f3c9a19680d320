from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image

from tests.helpers import write_file
from xraydet.data import near_duplicates
from xraydet.data.images import write_image
from xraydet.data.near_duplicates import group_near_duplicates, group_thumbnails
from xraydet.data.synthetic_generator import generate_bag
from xraydet.data.thumbnails import THUMBNAIL_SIZE


def generate_scan(seed, size=192):
    return generate_bag(np.random.default_rng(seed), size, 3, 0.3).image


def group_images(images):
    paths = [Path(f"{index}.jpg") for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        write_image(path, image)
    return group_near_duplicates(paths).tolist()


def generate_block_thumbnails(count):
    blocks = np.random.default_rng(0).integers(240, size=(count, 8, 8), dtype=np.uint8)
    return blocks.repeat(THUMBNAIL_SIZE // 8, 1).repeat(THUMBNAIL_SIZE // 8, 2)


def test_group_near_duplicates_joins_reencoded_and_resized_copies():
    image = generate_scan(0)
    write_image(Path("other.png"), generate_scan(1))
    write_image(Path("original.png"), image)
    Image.fromarray(image).save("low_quality.jpg", quality=20)
    Image.fromarray(image).resize((100, 100)).save("small.jpg")
    Image.fromarray(image).resize((900, 500)).save("stretched.jpg")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    Image.fromarray(image[::-1, ::-1]).save("rotated.jpg", exif=exif)
    cv2.imwrite("deep.png", image[..., ::-1].astype(np.uint16) * 16)
    paths = ["other.png", "original.png", "low_quality.jpg", "small.jpg", "stretched.jpg", "rotated.jpg", "deep.png"]
    assert group_near_duplicates(paths, white_level=4080).tolist() == [0, 1, 1, 1, 1, 1, 1]


def test_group_near_duplicates_joins_shifted_noisy_recapture():
    image = generate_scan(0)
    noise = np.random.default_rng(0).normal(0, 4, image.shape)
    recapture = (0.95 * np.roll(image, (1, -1), (0, 1)) + noise).clip(0, 255).astype(np.uint8)
    recapture[3:6, 3:6] = 60  # a mouse pointer
    assert group_images([image, generate_scan(1), recapture]) == [0, 1, 0]


def test_group_near_duplicates_separates_contents_of_one_tray():
    tray = np.full((192, 192, 3), 250, np.uint8)
    cv2.rectangle(tray, (12, 12), (180, 180), (40, 40, 40), 20)
    images = [tray.copy() for _ in range(100)]
    for seed, image in enumerate(images):
        image[76:116, 76:116] = generate_scan(seed, 64)[12:52, 12:52]
    assert np.corrcoef([image.ravel() for image in images[:12]]).min() > 0.97
    assert group_images(images) == list(range(100))


def test_group_near_duplicates_separates_faint_contents_of_one_tray():
    tray = np.full((192, 192, 3), 250, np.uint8)
    cv2.rectangle(tray, (12, 12), (180, 180), (40, 40, 40), 20)
    images = [cv2.circle(tray.copy(), (x, 96), 28, (235, 235, 235), cv2.FILLED) for x in (60, 130)]
    assert group_images(images) == [0, 1]


def test_group_near_duplicates_separates_synthetic_bags():
    assert group_images([generate_scan(seed, 64) for seed in range(40)]) == list(range(40))


def test_group_near_duplicates_isolates_blank_and_unreadable_files():
    for name in ("blank.png", "blank_copy.png"):
        write_image(Path(name), np.full((64, 64, 3), 255, np.uint8))
    write_image(Path("whole.jpg"), generate_scan(0))
    Path("truncated.jpg").write_bytes(Path("whole.jpg").read_bytes()[:-200])
    write_file("text.jpg", "not an image")
    paths = ["blank.png", "blank_copy.png", "whole.jpg", "truncated.jpg", "text.jpg", "missing.jpg", "missing.png"]
    assert group_near_duplicates(paths).tolist() == list(range(7))
    assert group_near_duplicates([]).tolist() == []


def test_group_thumbnails_finds_copies_across_leaves_in_any_order(monkeypatch):
    monkeypatch.setattr(near_duplicates, "MAX_LEAF_SIZE", 32)
    originals = generate_block_thumbnails(100)
    thumbnails = np.concatenate([originals, originals + 3])
    assert group_thumbnails(thumbnails).tolist() == [*range(100)] * 2
    assert group_thumbnails(thumbnails[::-1]).tolist() == [*range(100)] * 2


def test_group_thumbnails_verifies_linear_number_of_pairs_in_large_group(monkeypatch):
    pairs = []
    is_same_bag = near_duplicates._is_same_bag
    monkeypatch.setattr(near_duplicates, "_is_same_bag", lambda *pair: pairs.append(pair) or is_same_bag(*pair))
    thumbnails = generate_block_thumbnails(1).repeat(1200, 0)
    thumbnails[:600] += np.random.default_rng(0).integers(4, size=thumbnails[:600].shape, dtype=np.uint8)
    assert not group_thumbnails(thumbnails).any()
    assert len(pairs) < 600 * near_duplicates.TREE_COUNT
