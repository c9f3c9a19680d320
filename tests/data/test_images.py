import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from tests.data.formats import format_voc_xml
from tests.helpers import build_dataset, write_file
from xraydet.data.images import convert_to_rgb, read_image, read_image_info, write_image
from xraydet.errors import FileError, UserError

PIXELS = np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8).repeat(8, 0).repeat(8, 1)


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "1"])
@pytest.mark.parametrize("suffix", [".png", ".tiff", ".bmp"])
def test_read_image_converts_gray_and_palette_to_rgb(mode, suffix):
    image = Image.fromarray(PIXELS).convert(mode)
    image.save(f"a{suffix}")
    assert np.array_equal(read_image(f"a{suffix}"), image.convert("RGB"))


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("progressive", [False, True])
def test_read_image_converts_jpeg_color_spaces_to_rgb(mode, progressive):
    Image.fromarray(PIXELS).convert(mode).save("a.jpg", progressive=progressive)
    with Image.open("a.jpg") as image:
        np.testing.assert_allclose(read_image("a.jpg").astype(int), image.convert("RGB"), atol=2)


@pytest.mark.parametrize(("mode", "suffix"), [("RGBA", ".png"), ("LA", ".png"), ("RGBA", ".tiff"), ("P", ".png")])
def test_read_image_makes_transparent_pixels_white(mode, suffix):
    pixels = np.dstack([PIXELS, np.full(PIXELS.shape[:2], 255, np.uint8)])
    pixels[:8] = 0
    image = Image.fromarray(pixels).convert(mode)
    image.save(f"a{suffix}")
    assert (read_image(f"a{suffix}")[:8] == 255).all()
    assert np.array_equal(read_image(f"a{suffix}")[8:], np.array(image.convert("RGBA"))[8:, :, :3])


@pytest.mark.parametrize("white_level", [4095, 65535, 900])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_white_level_estimate_ignores_a_hot_pixel(white_level, suffix, channel_count):
    expected = PIXELS.copy() if channel_count == 3 else PIXELS[..., :1].repeat(3, 2)
    expected[:8] = 255
    pixels = (expected[..., :channel_count] / 255 * white_level).round().astype(np.uint16)
    pixels[3, 3] = 65535
    cv2.imwrite(f"a{suffix}", pixels[..., ::-1])
    assert np.array_equal(read_image(f"a{suffix}"), expected)
    assert np.array_equal(convert_to_rgb(pixels), expected)


def test_convert_to_rgb_uses_explicit_white_level():
    assert convert_to_rgb(np.full((4, 4), 2048, np.uint16), white_level=4095).max() == 128


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tiff", ".bmp", ".webp"])
@pytest.mark.parametrize("length_fraction", [0, 0.01, 0.6, 0.97])
def test_truncated_file_is_rejected(suffix, length_fraction):
    path = Path(f"a{suffix}")
    write_image(path, PIXELS)
    path.write_bytes(path.read_bytes()[: int(length_fraction * path.stat().st_size)])
    for read_file in (read_image, read_image_info):
        with pytest.raises(FileError, match=r"truncated|not a whole"):
            read_file(path)


def test_check_image_accepts_jpeg_with_trailing_bytes():
    write_image(Path("a.jpg"), PIXELS)
    Path("b.jpg").write_bytes(Path("a.jpg").read_bytes() + b"scanner data")
    assert read_image_info("b.jpg").size == (48, 72)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp"])
@pytest.mark.parametrize("side", [9_000, 10_000, 60_000], ids=["own_limit", "pillow_warning", "pillow_error"])
def test_oversized_image_is_rejected_from_its_header_without_a_warning(suffix, side):
    path = Path(f"a{suffix}")
    write_image(path, PIXELS)
    content = bytearray(path.read_bytes())
    if suffix == ".jpg":
        struct.pack_into(">HH", content, content.index(b"\xff\xc0") + 5, side, side)
    elif suffix == ".png":
        struct.pack_into(">II", content, 16, side, side)
        struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    else:
        struct.pack_into("<ii", content, 18, side, -side)
    path.write_bytes(content)
    for read_file in (read_image, read_image_info):
        with pytest.raises(FileError, match="limit of 64 million pixels"):
            read_file(path)


def test_multi_page_tiff_is_rejected():
    Image.fromarray(PIXELS).save("a.tiff", append_images=[Image.fromarray(PIXELS)], save_all=True)
    with pytest.raises(FileError, match="several pages"):
        read_image("a.tiff")


def test_convert_to_rgb_rejects_float_array():
    with pytest.raises(UserError, match="must be uint8 or uint16"):
        convert_to_rgb(PIXELS / 255)


def save_with_orientation(path, pixels, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    options = {".jpg": {"quality": 100, "subsampling": 0}, ".webp": {"lossless": True}}.get(Path(path).suffix, {})
    Image.fromarray(pixels).save(path, exif=exif, **options)


def find_dark_box(image):
    rows, columns = np.nonzero(image[..., 0] < 128)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tiff", ".webp"])
def test_read_image_applies_exif_orientation(orientation, suffix):
    save_with_orientation("reference.png", PIXELS, orientation)
    save_with_orientation(f"a{suffix}", PIXELS, orientation)
    expected = np.array(ImageOps.exif_transpose(Image.open("reference.png")))
    assert read_image_info(f"a{suffix}").size == expected.shape[:2]
    np.testing.assert_allclose(read_image(f"a{suffix}").astype(int), expected, atol=4)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("is_annotated_upright", [True, False])
def test_annotations_follow_exif_orientation(orientation, is_annotated_upright):
    stored = np.full((48, 72, 3), 255, np.uint8)
    stored[8:16, 16:40] = 0
    Path("data/test").mkdir(parents=True)
    save_with_orientation("data/test/a.jpg", stored, orientation)
    upright = read_image("data/test/a.jpg")
    annotated = upright if is_annotated_upright else stored
    write_file("data/test/a.xml", format_voc_xml([("Gun", *find_dark_box(annotated))], annotated.shape[:2]))
    ground_truth = build_dataset("voc", "data").get_split("test").get_ground_truth(0)
    assert ground_truth.boxes.tolist() == [find_dark_box(upright)]
