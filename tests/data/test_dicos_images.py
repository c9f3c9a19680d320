"""Reading DICOS DX files as images."""

import os
import sys
import tracemalloc
from pathlib import Path

import cv2
import numpy as np
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

import xraydet
from tests.data.dicos_files import TRANSFER_SYNTAXES, build_palette_elements, encode_lossless_jpeg, write_dx
from tests.helpers import FORMAT_1_CHECKPOINT, FORMAT_1_IMAGE
from xraydet.data.images import read_image, read_image_info
from xraydet.errors import FileError

pytestmark = pytest.mark.filterwarnings("error:::pydicom")

RGB = read_image(FORMAT_1_IMAGE)[1:, 3:].copy()  # odd, unequal sides
GRAY = cv2.cvtColor(RGB, cv2.COLOR_RGB2GRAY)
GRAY_12 = GRAY.astype(np.uint16) * 16
GRAY_16 = GRAY.astype(np.uint16) * 250
COLORS, _inverse = np.unique(RGB.reshape(-1, 3), axis=0, return_inverse=True)
INDICES = _inverse.reshape(GRAY.shape).astype(np.uint16)
NOISE = np.random.default_rng(0).integers(4096, size=(40, 50), dtype=np.uint16)

ENCODINGS = {  # the PNG's pixels, the DX's pixels, and its elements
    "gray_8": (GRAY, GRAY, {}),
    "gray_8_in_16": (GRAY, GRAY.astype(np.uint16), {"BitsStored": 8}),
    "gray_4": (GRAY // 16 * 17, GRAY // 16, {"BitsStored": 4}),
    "gray_12": (GRAY_12, GRAY_12, {"BitsStored": 12}),
    "gray_16": (GRAY_16, GRAY_16, {"WindowCenter": 1234, "WindowWidth": 500}),
    "signed_12": (GRAY_12, GRAY_12.astype(np.int16) - 2048, {"BitsStored": 12}),
    "signed_16": (GRAY_16, (GRAY_16.astype(np.int32) - 32768).astype(np.int16), {}),
    "monochrome1": (GRAY_12, 4095 - GRAY_12, {"BitsStored": 12, "PhotometricInterpretation": "MONOCHROME1"}),
    "inverse": (GRAY, 255 - GRAY, {"PresentationLUTShape": "INVERSE"}),
    "monochrome1_inverse": (
        GRAY,
        255 - GRAY,
        {"PhotometricInterpretation": "MONOCHROME1", "PresentationLUTShape": "INVERSE"},
    ),
    "palette_8": (RGB, INDICES + 7, build_palette_elements(COLORS, first_index=7)),
    "palette_16": (RGB, INDICES, build_palette_elements(COLORS.astype(np.uint16) * 257)),
    "palette_8_in_16": (RGB, INDICES, build_palette_elements(COLORS.astype(np.uint16))),
    "rgb_8": (RGB, RGB, {}),
    "rgb_16": (RGB.astype(np.uint16) * 250, RGB.astype(np.uint16) * 250, {}),
}


def write_png_and_dx(encoding, syntax="explicit"):
    png_pixels, dx_pixels, elements = ENCODINGS[encoding]
    cv2.imwrite("a.png", png_pixels if png_pixels.ndim == 2 else png_pixels[..., ::-1])
    write_dx("a.dcs", dx_pixels, syntax, **elements)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_dx_has_pixels_of_png(encoding):
    for syntax in TRANSFER_SYNTAXES:
        write_png_and_dx(encoding, syntax)
        assert read_image_info("a.dcs") == read_image_info("a.png")
        for white_level in (None, 4095):
            assert np.array_equal(read_image("a.dcs", white_level), read_image("a.png", white_level)), syntax


def test_dx_has_boxes_of_png():
    detector = xraydet.load(FORMAT_1_CHECKPOINT, device="cpu", threshold=0.01)
    for encoding in ("gray_8", "gray_12", "gray_16", "monochrome1", "palette_16", "rgb_8"):
        write_png_and_dx(encoding)
        detections, expected = detector("a.dcs"), detector("a.png")
        assert len(expected) > 0
        assert detections.boxes.tolist() == expected.boxes.tolist()
        assert detections.scores.tolist() == expected.scores.tolist()


def test_planar_rgb_ycbcr_and_unused_bits():
    write_dx("planar.dcs", RGB, PlanarConfiguration=1, PixelData=RGB.transpose(2, 0, 1).tobytes())
    assert np.array_equal(read_image("planar.dcs"), RGB)
    ycbcr = cv2.cvtColor(RGB, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]]
    write_dx("ycbcr.dcs", ycbcr, PhotometricInterpretation="YBR_FULL")
    np.testing.assert_allclose(read_image("ycbcr.dcs").astype(int), RGB, atol=2)
    write_dx("unused.dcs", GRAY_12 | 0x5000, BitsStored=12)
    assert np.array_equal(read_image("unused.dcs", 4080)[..., 0], GRAY)


def test_dx_is_identified_by_content_despite_tiff_preamble():
    content = Path(write_dx("a.dcs", RGB)).read_bytes()
    Path("a.png").write_bytes(b"II*\0" + content[4:])
    assert np.array_equal(read_image("a.png"), RGB)


@pytest.mark.parametrize("syntax", TRANSFER_SYNTAXES)
def test_every_truncation_is_rejected(syntax):
    pixels = np.full((3, 4), 0xD9FF, np.uint16)  # the bytes of a JPEG end marker
    pixels[1] = 7
    path = write_dx("a.dcs", pixels, syntax)
    content = Path(path).read_bytes()
    read_image_info(path)
    has_padding = syntax == "deflated" and content.endswith(b"\0")
    for length in reversed(range(len(content) - has_padding)):
        os.truncate(path, length)
        for read_file in (read_image, read_image_info):
            with pytest.raises(FileError, match=r"truncated or corrupt|not a whole"):
                read_file(path)


@pytest.mark.parametrize("syntax", ["rle", "jpeg"])
def test_compressed_data_with_unwritten_region_is_rejected(syntax):
    content = Path(write_dx("a.dcs", NOISE, syntax, BitsStored=12)).read_bytes()
    for start, end in ((-700, -400), (-700, len(content))):
        damaged = bytearray(content)
        damaged[start:end] = bytes(len(content[start:end]))
        Path("a.dcs").write_bytes(damaged)
        with pytest.raises(FileError, match="truncated or corrupt"):
            read_image("a.dcs")


@pytest.mark.parametrize(
    "stream",
    [
        encode_lossless_jpeg(NOISE, 16)[:-300] + b"\xff\xd9",
        encode_lossless_jpeg(NOISE, 16)[:-300],
        encode_lossless_jpeg(NOISE, 16) * 2,
        encode_lossless_jpeg(NOISE[:20], 16),
        encode_lossless_jpeg(NOISE.T.copy(), 16),
        encode_lossless_jpeg(np.tile(NOISE, (2, 1)), 16),
    ],
    ids=["short", "no_end_marker", "two_frames", "fewer_rows", "transposed", "more_rows"],
)
def test_jpeg_stream_that_contradicts_header_is_rejected(stream):
    write_dx("a.dcs", NOISE, "jpeg", PixelData=encapsulate([stream]))
    with pytest.raises(FileError, match="truncated or corrupt"):
        read_image("a.dcs")


@pytest.mark.parametrize(
    ("elements", "message"),
    [
        ({"SOPClassUID": "1.2.840.10008.5.1.4.1.1.501.1", "NumberOfFrames": 2}, "CT volume"),
        ({"SOPClassUID": "1.2.840.10008.5.1.4.1.1.501.3", "PixelData": None}, "threat detection report"),
        ({"SOPClassUID": "1.2.840.10008.5.1.4.1.1.501.6"}, "SOP class is 'DICOS Quadrupole Resonance"),
        ({"NumberOfFrames": 2, "Rows": 20}, "several frames"),
        ({"Rows": 20}, "has 4,000 bytes, and the header declares 2,000"),
        ({"Rows": 9000, "Columns": 9000}, "limit of 64 million pixels"),
        ({"Rows": None}, "no Rows"),
        ({"BitsAllocated": 32, "Rows": 20}, "BitsAllocated 32"),
        ({"BitsStored": 12, "HighBit": 15}, "HighBit 15"),
        ({"PhotometricInterpretation": "RGB"}, "'RGB' with SamplesPerPixel 1"),
        ({"PhotometricInterpretation": "PALETTE COLOR"}, "no RedPaletteColorLookupTableData"),
        ({"syntax": uid.JPEG2000, "PixelData": encapsulate([b"00"])}, "transfer syntax 'JPEG 2000"),
        ({"syntax": "jpeg", "PixelData": encapsulate([encode_lossless_jpeg(NOISE, 16)] * 2)}, "several frames"),
    ],
)
def test_unsupported_file_is_rejected_with_cause(elements, message):
    write_dx("a.dcs", NOISE, **elements)
    for read_file in (read_image, read_image_info):
        with pytest.raises(FileError, match=message):
            read_file("a.dcs")


def test_concatenated_files_are_rejected():
    Path("a.dcs").write_bytes(Path(write_dx("a.dcs")).read_bytes() * 2)
    with pytest.raises(FileError, match="concatenation"):
        read_image("a.dcs")


def test_deflated_data_is_inflated_within_limit(monkeypatch):
    write_dx("a.dcs", NOISE, "deflated", PixelData=bytes(8_000_000))
    monkeypatch.setattr("xraydet.data.dicos.parser.MAX_INFLATED_HEADER_BYTES", 50_000)
    tracemalloc.start()
    try:
        with pytest.raises(FileError, match="truncated or corrupt"):
            read_image("a.dcs")
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


def test_error_without_pydicom_names_extra(monkeypatch):
    write_dx("a.dcs")
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(FileError, match=r"pip install .*\[dicos\]"):
        read_image("a.dcs")
