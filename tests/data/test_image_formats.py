"""Decoding honors what a file declares, and rejects files that would be screened only in part."""

import io
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from xraydet.data.images import convert_to_rgb, read_image, read_image_info
from xraydet.data.synthetic_generator import generate_bag
from xraydet.errors import FileError
from xraydet.workflows.sources import Sources

RGB = generate_bag(np.random.default_rng(1), 96, 3, 0.3).image[:80]
RGB[:12] = 255
GRAY = RGB[..., 1]
GRAY_AS_RGB = np.dstack([GRAY] * 3)


def scale_to_bits(pixels, bit_count):
    return (pixels / 255 * (2**bit_count - 1)).round().astype(np.uint8 if bit_count == 8 else np.uint16)


def encode_bitfields_bmp(pixels, masks):
    """Return a top-down 32-bit BMP with the bytes of `pixels` [H, W, 4] and three or four channel `masks`."""
    height, width = pixels.shape[:2]
    header_size = 40 if len(masks) == 3 else 56
    header = struct.pack("<IiiHHIIiiII", header_size, width, -height, 1, 32, 3, pixels.size, 2835, 2835, 0, 0)
    header += struct.pack(f"<{len(masks)}I", *masks)
    offset = 14 + len(header)
    return struct.pack("<2sIHHI", b"BM", offset + pixels.size, 0, 0, offset) + header + pixels.tobytes()


def encode_image(pixels, image_format, **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("bit_count", [8, 12, 16])
@pytest.mark.parametrize("byteorder", ["<", ">"])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
def test_gray_tiff_honors_photometric_interpretation(bit_count, byteorder, photometric):
    samples = scale_to_bits(GRAY if photometric == "minisblack" else 255 - GRAY, bit_count)
    tifffile.imwrite("a.tif", samples, photometric=photometric, byteorder=byteorder, bitspersample=bit_count)
    np.testing.assert_array_equal(read_image("a.tif"), GRAY_AS_RGB)
    assert read_image_info("a.tif").size == GRAY.shape


@pytest.mark.parametrize("bit_count", [8, 16])
@pytest.mark.parametrize("planarconfig", ["contig", "separate"])
@pytest.mark.parametrize("padding_count", [0, 1, 2])
@pytest.mark.parametrize("options", [{}, {"compression": "lzw"}, {"compression": "zlib", "tile": (32, 32)}])
def test_rgb_tiff_honors_planar_layout_and_ignores_padding(bit_count, planarconfig, padding_count, options):
    padding = np.random.default_rng(0).integers(2, size=(*GRAY.shape, padding_count))
    samples = scale_to_bits(np.dstack([RGB, padding]), bit_count)
    if planarconfig == "separate":
        samples = np.moveaxis(samples, 2, 0)
    extrasamples = ["unspecified"] * padding_count
    tifffile.imwrite(
        "a.tif", samples, photometric="rgb", planarconfig=planarconfig, extrasamples=extrasamples, **options
    )
    np.testing.assert_array_equal(read_image("a.tif"), RGB)


@pytest.mark.parametrize("bit_count", [8, 16])
@pytest.mark.parametrize("alpha_kind", ["unassalpha", "assocalpha"])
@pytest.mark.parametrize("color", [RGB, GRAY[..., None]], ids=["rgb", "gray"])
def test_tiff_alpha_is_composited_over_white(bit_count, alpha_kind, color):
    opacity = np.ones((*GRAY.shape, 1))
    opacity[40:60] = 0.6
    opacity[60:] = 0
    samples = np.dstack([color * opacity if alpha_kind == "assocalpha" else color, 255 * opacity])
    photometric = "rgb" if color is RGB else "minisblack"
    tifffile.imwrite("a.tif", scale_to_bits(samples, bit_count), photometric=photometric, extrasamples=[alpha_kind])
    expected = np.broadcast_to(color * opacity + 255 * (1 - opacity), RGB.shape)
    np.testing.assert_allclose(read_image("a.tif"), expected, atol=1.5)


@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize(("mode", "compression"), [("CMYK", "raw"), ("YCbCr", "jpeg"), ("RGB", "jpeg")])
def test_tiff_color_spaces_are_converted_and_oriented_once(mode, compression, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(RGB).convert(mode).save("a.tif", compression=compression, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(encode_image(RGB, "PNG", exif=exif))))
    assert np.abs(read_image("a.tif").astype(int) - expected).mean() < 5


@pytest.mark.parametrize(
    ("channel_order", "masks"),
    [
        ([2, 1, 0, 3], (0xFF0000, 0xFF00, 0xFF)),
        ([2, 1, 0, 3], (0xFF0000, 0xFF00, 0xFF, 0)),
        ([3, 2, 1, 0], (0xFF000000, 0xFF0000, 0xFF00, 0)),
        ([0, 1, 2, 3], (0xFF, 0xFF00, 0xFF0000, 0xFF000000)),
    ],
)
def test_bmp_honors_bit_masks(channel_order, masks):
    pixels = np.dstack([RGB, np.zeros_like(GRAY)])[..., channel_order]
    Path("a.bmp").write_bytes(encode_bitfields_bmp(pixels, masks))
    np.testing.assert_array_equal(read_image("a.bmp"), RGB)


@pytest.mark.parametrize("alpha", [0, 1, 255])
def test_constant_alpha_is_ignored(alpha):
    pixels = np.dstack([RGB, np.full_like(GRAY, alpha)])
    Image.fromarray(pixels).save("a.png")
    np.testing.assert_array_equal(read_image("a.png"), RGB)
    np.testing.assert_array_equal(convert_to_rgb(pixels), RGB)


@pytest.mark.parametrize("sampling", ["444", "440", "422", "420", "411"])
def test_jpeg_pixels_match_opencv(sampling):
    options = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")]
    cv2.imwrite("a.jpg", RGB, options)
    np.testing.assert_array_equal(read_image("a.jpg"), cv2.imread("a.jpg", cv2.IMREAD_COLOR_RGB))


@pytest.mark.parametrize("fault", ["truncated", "block_removed", "zero_tail"])
@pytest.mark.parametrize("progressive", [False, True])
def test_corrupt_jpeg_with_an_end_marker_is_rejected(fault, progressive):
    content = encode_image(RGB, "JPEG", quality=95, progressive=progressive)
    middle = len(content) * 3 // 4
    tails = {"truncated": b"", "block_removed": content[middle + 300 : -2], "zero_tail": bytes(4 * len(content))}
    Path("a.jpg").write_bytes(content[:middle] + tails[fault] + content[-2:])
    with pytest.raises(FileError, match="Corrupt JPEG data"):
        read_image("a.jpg")


def test_corrupt_jpeg_data_in_a_tiff_is_rejected():
    content = bytearray(encode_image(RGB, "TIFF", compression="jpeg"))
    page = tifffile.TiffFile(io.BytesIO(content)).pages.first
    middle = page.dataoffsets[0] + page.databytecounts[0] // 2
    content[middle : middle + 2] = b"\xff\xd9"
    Path("a.tif").write_bytes(content)
    with pytest.raises(FileError, match="Corrupt JPEG data"):
        read_image("a.tif")


def test_tiff_with_an_unwritten_tile_is_rejected():
    tiles = [RGB[:32, :32], None]
    tifffile.imwrite("a.tif", iter(tiles), shape=(32, 64, 3), dtype=np.uint8, tile=(32, 32), compression="zlib")
    with pytest.raises(FileError, match="tile is missing"):
        read_image("a.tif")


@pytest.mark.parametrize("image_format", ["PNG", "MPO", "TIFF", "WEBP"])
def test_multi_frame_file_is_rejected(image_format):
    content = encode_image(RGB, image_format, save_all=True, append_images=[Image.fromarray(255 - RGB)])
    Path("a").write_bytes(content)
    for read_file in (read_image, read_image_info):
        with pytest.raises(FileError, match="several pages or frames"):
            read_file("a")


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_concatenated_images_are_rejected(image_format):
    Path("a").write_bytes(2 * encode_image(RGB, image_format))
    with pytest.raises(FileError, match="several pages or frames"):
        read_image("a")


@pytest.mark.parametrize("layout", ["volume", "imagej", "subifd", "second_page_missing"])
def test_tiff_frames_outside_the_page_chain_are_rejected(layout):
    frames = np.stack([GRAY, GRAY])
    if layout == "volume":
        tifffile.imwrite("a.tif", frames, volumetric=True)
    elif layout == "imagej":
        tifffile.imwrite("a.tif", frames, imagej=True, truncate=True)
    else:
        with tifffile.TiffWriter("a.tif") as writer:
            writer.write(GRAY, subifds=int(layout == "subifd"))
            writer.write(GRAY)
    if layout == "second_page_missing":
        Path("a.tif").write_bytes(Path("a.tif").read_bytes()[: GRAY.size + 400])
    with pytest.raises(FileError, match="several pages or frames"):
        read_image("a.tif")


@given(st.sampled_from(["JPEG", "PNG", "TIFF", "BMP", "WEBP"]), st.integers(0, 200), st.binary(min_size=1, max_size=8))
def test_corrupt_header_decodes_or_raises_file_error(tmp_path_factory, image_format, offset, replacement):
    content = bytearray(encode_image(RGB, image_format))
    content[offset : offset + len(replacement)] = replacement
    path = tmp_path_factory.getbasetemp() / "corrupt_header"
    path.write_bytes(content)
    try:
        image = read_image(path)
    except FileError:
        return
    assert (image.dtype, image.shape[2]) == (np.uint8, 3)


@pytest.mark.parametrize(("white_level", "saturation"), [(4095, 65535), (3000, 4095), (58000, 65535)])
@pytest.mark.parametrize("region", [np.s_[:3, :3], np.s_[40:45, 40:45], np.s_[50:54], np.s_[:, 20:22], np.s_[-3:]])
@pytest.mark.parametrize("expected", [RGB, GRAY_AS_RGB], ids=["rgb", "gray"])
def test_saturated_pixels_and_lines_do_not_darken_a_16_bit_scan(white_level, saturation, region, expected):
    pixels = (expected / 255 * white_level).round().astype(np.uint16)
    pixels[region] = saturation
    expected = expected.copy()
    expected[region] = 255
    np.testing.assert_array_equal(convert_to_rgb(pixels), expected)


def test_saturated_block_does_not_darken_a_12_bit_scan():
    pixels = scale_to_bits(RGB, 12)
    pixels[-20:, -20:] = 65535
    np.testing.assert_array_equal(convert_to_rgb(pixels)[:-20], RGB[:-20])


@pytest.mark.parametrize(("options", "tolerance"), [({"lossless": True}, 0), ({"quality": 95}, 5)])
@pytest.mark.parametrize("has_alpha", [False, True])
def test_webp_is_decoded_and_composited_over_white(options, tolerance, has_alpha):
    alpha = np.full_like(GRAY, 255)
    expected = RGB.copy()
    if has_alpha:
        alpha[40:] = 0
        expected[40:] = 255
    Path("a.webp").write_bytes(encode_image(np.dstack([RGB, alpha]), "WEBP", **options))
    assert read_image_info("a.webp").size == GRAY.shape
    assert np.abs(read_image("a.webp").astype(int) - expected).mean() <= tolerance


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [9_000, 16_000], ids=["own_limit", "pillow_limit"])
@pytest.mark.parametrize("chunk_type", [b"VP8 ", b"VP8L", b"VP8X"])
def test_oversized_webp_is_rejected_from_its_header(chunk_type, side):
    options, offset, size_field = {
        b"VP8 ": ({}, 26, struct.pack("<HH", side, side)),
        b"VP8L": ({"lossless": True}, 21, struct.pack("<I", (side - 1) << 14 | (side - 1))),
        b"VP8X": ({"xmp": b"<x/>"}, 24, 2 * (side - 1).to_bytes(3, "little")),
    }[chunk_type]
    content = bytearray(encode_image(RGB, "WEBP", **options))
    assert content[12:16] == chunk_type
    content[offset : offset + len(size_field)] = size_field
    Path("a.webp").write_bytes(content)
    for read_file in (read_image, read_image_info):
        with pytest.raises(FileError, match="limit of 64 million pixels"):
            read_file("a.webp")


def test_sources_identify_webp_by_suffix_or_signature():
    Path("scans").mkdir()
    Path("scans/a.WEBP").write_bytes(encode_image(RGB, "WEBP"))
    Path("scans/b.raw").write_bytes(encode_image(RGB, "WEBP"))
    Path("scans/c.wav").write_bytes(b"RIFF\0\0\0\0WAVE")
    assert [Path(file).name for file in Sources(["scans"], Path("output")).image_files] == ["a.WEBP", "b.raw"]
