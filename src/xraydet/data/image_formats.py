"""Header parsing and decoding of JPEG, PNG, TIFF, BMP, WebP and DICOS files, each through the strictest library.

The functions raise a `UserError` for a valid file that cannot be used as one scan. Any other exception comes from a
decoding library and means that the file is corrupt.
"""

import io
import struct
from contextlib import suppress
from typing import IO, Any, NamedTuple

import cv2
import numpy as np
import simplejpeg
import tifffile
from PIL import ExifTags, Image

from xraydet.data.dicos.parser import has_dicos_signature
from xraydet.data.dicos.pixels import decode_dx, read_dx_size
from xraydet.data.end_markers import JPEG_END_MARKER, PNG_END_MARKER
from xraydet.errors import UserError

MAX_PIXELS = 64_000_000
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
JPEG_FRAME_MARKERS = frozenset(range(0xFFC0, 0xFFD0)) - {0xFFC4, 0xFFC8, 0xFFCC}
CONCATENATION_MARKERS = {"JPEG": JPEG_END_MARKER + b"\xff\xd8\xff", "PNG": PNG_END_MARKER + b"\x89PNG"}
"""The end of one image followed by the start of another, as in a Motion JPEG stream."""

PIXEL_LIMIT_MESSAGE = f"The image has more than the limit of {MAX_PIXELS // 10**6} million pixels."
MULTIPLE_FRAMES_MESSAGE = "The file has several pages or frames, and only one would be screened. Save each as a file."


class ImageHeader(NamedTuple):
    """What a file declares about its image."""

    format: str  # JPEG, PNG, TIFF, BMP, WEBP or DICOS
    stored_size: tuple[int, int]  # height, width, before the EXIF orientation is applied
    exif_orientation: int  # 1 to 8
    data_offset: int = 0  # of the compressed pixels, in bytes. Embedded thumbnails precede it


def read_header(file: IO[bytes]) -> ImageHeader:
    """Parse the header of `file`, which is identified by its content. No pixels are decoded."""
    is_tiff = file.read(4) in TIFF_SIGNATURES
    if has_dicos_signature(file):  # takes precedence, since its preamble may hold a TIFF header
        header = ImageHeader("DICOS", read_dx_size(file), exif_orientation=1)
    else:
        header = _read_tiff_header(file) if is_tiff else _read_pillow_header(file)
    if header.stored_size[0] * header.stored_size[1] > MAX_PIXELS:
        raise UserError(PIXEL_LIMIT_MESSAGE)
    return header


def decode_pixels(content: bytes, header: ImageHeader) -> np.ndarray:
    """Decode a file's `content`, without applying its EXIF orientation.

    Returns:
        Gray [H, W], RGB [H, W, 3] or RGBA [H, W, 4] pixels, in which 0 is black and alpha is not premultiplied.
    """
    marker = CONCATENATION_MARKERS.get(header.format)
    if marker and content.find(marker, header.data_offset) >= 0:
        raise UserError(MULTIPLE_FRAMES_MESSAGE)
    return DECODERS[header.format](content)


def _peek_pixel_count(file: IO[bytes]) -> int:
    """Return the pixel count that a JPEG, PNG, BMP or WebP header declares, or 0 if the header is irregular."""
    prefix = file.read(30)
    with suppress(struct.error):
        if prefix.startswith(b"\x89PNG") and prefix[12:16] == b"IHDR":
            width, height = struct.unpack_from(">II", prefix, 16)
            return width * height
        if prefix.startswith(b"BM"):
            header_length, width, height = struct.unpack_from("<Iii", prefix, 14)
            return width * abs(height) if 40 <= header_length <= 124 else 0  # BITMAPINFOHEADER to BITMAPV5HEADER
        if prefix.startswith(b"RIFF"):
            return _parse_webp_pixel_count(prefix)
        if prefix.startswith(b"\xff\xd8"):
            file.seek(2)
            while True:
                marker, length, _precision, height, width = struct.unpack(">HHBHH", file.read(9))
                if marker in JPEG_FRAME_MARKERS:
                    return width * height
                if not 0xFFC0 <= marker < 0xFFFF:
                    break
                file.seek(length - 7, io.SEEK_CUR)  # `length` excludes the 2-byte marker
    return 0


def _parse_webp_pixel_count(prefix: bytes) -> int:
    """Return the pixel count in the first 30 bytes of a WebP file, or 0 if its first chunk is of an unknown type."""
    chunk_type = prefix[12:16]
    if chunk_type == b"VP8 ":  # lossy: 14 bits of each 16
        width, height = struct.unpack_from("<HH", prefix, 26)
        return (width & 0x3FFF) * (height & 0x3FFF)
    if chunk_type == b"VP8L":  # lossless: width - 1 and height - 1 in 14 bits each
        (bits,) = struct.unpack_from("<I", prefix, 21)
        return ((bits & 0x3FFF) + 1) * ((bits >> 14 & 0x3FFF) + 1)
    if chunk_type == b"VP8X":  # extended: width - 1 and height - 1 in 24 bits each
        return (int.from_bytes(prefix[24:27], "little") + 1) * (int.from_bytes(prefix[27:30], "little") + 1)
    return 0


def _read_pillow_header(file: IO[bytes]) -> ImageHeader:
    # Pillow warns about a size above its own, higher limit. Rejecting the file first avoids a warnings filter, which
    # would affect the whole process and cannot be scoped to one thread.
    if _peek_pixel_count(file) > MAX_PIXELS:
        raise UserError(PIXEL_LIMIT_MESSAGE)
    file.seek(0)
    try:
        image = Image.open(file, formats=("JPEG", "PNG", "BMP", "WEBP"))
    except Image.DecompressionBombError:
        raise UserError(PIXEL_LIMIT_MESSAGE) from None
    data_offset = file.tell()
    if getattr(image, "n_frames", 1) > 1:
        raise UserError(MULTIPLE_FRAMES_MESSAGE)
    # PngImageFile.getexif would decode the whole image to look for a trailing EXIF chunk.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    image_format = "JPEG" if image.format == "MPO" else str(image.format)
    return ImageHeader(image_format, (image.height, image.width), orientation, data_offset)


def _read_tiff_header(file: IO[bytes]) -> ImageHeader:
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        # tifffile drops a page whose offset is past the end of a truncated file, so read the offset itself.
        file.seek(page.offset)
        (tag_count,) = struct.unpack(tiff.tiff.tagnoformat, file.read(tiff.tiff.tagnosize))
        file.seek(tag_count * tiff.tiff.tagsize, io.SEEK_CUR)
        has_next_page = any(file.read(tiff.tiff.offsetsize))
        has_child_frames = any(not child.aspage().is_reduced for child in page.pages or ())
        if has_next_page or has_child_frames or page.imagedepth > 1 or tiff.series[0].size != page.size:
            raise UserError(MULTIPLE_FRAMES_MESSAGE)
        if page.nbytes > 8 * MAX_PIXELS:  # 16-bit RGBA at the pixel limit
            raise UserError(PIXEL_LIMIT_MESSAGE)
        return ImageHeader("TIFF", (page.imagelength, page.imagewidth), int(page.tags.valueof("Orientation", 1)))


def _decode_jpeg(content: bytes) -> np.ndarray:
    """Decode with simplejpeg, whose strict mode rejects corrupt data that OpenCV and Pillow would fill in."""
    return simplejpeg.decode_jpeg(content, "RGB", strict=True)


def _decode_png(content: bytes) -> np.ndarray:
    """Decode with OpenCV, since Pillow would reduce 16-bit color to 8 bits."""
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("libpng rejects the pixel data")
    if pixels.ndim == 2:
        return pixels
    return cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGBA if pixels.shape[2] == 4 else cv2.COLOR_BGR2RGB, dst=pixels)


def _decode_bmp(content: bytes) -> np.ndarray:
    """Decode with Pillow, since OpenCV treats a pixel's fourth byte as alpha, whatever the bit masks declare."""
    image = Image.open(io.BytesIO(content), formats=("BMP",))
    return np.array(image if image.mode in ("L", "RGB", "RGBA") else image.convert("RGB"))


def _decode_webp(content: bytes) -> np.ndarray:
    """Decode with Pillow, which also parsed the header. libwebp would ignore an image after the RIFF container."""
    container_end = 8 + int.from_bytes(content[4:8], "little")
    if content.startswith(b"WEBP", container_end + 8):
        raise UserError(MULTIPLE_FRAMES_MESSAGE)
    return np.array(Image.open(io.BytesIO(content), formats=("WEBP",)))


def _decode_tiff(content: bytes) -> np.ndarray:
    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        page = tiff.pages.first
        segments = list(zip(page.dataoffsets, page.databytecounts, strict=True))
        if any(not offset or not length or offset + length > len(content) for offset, length in segments):
            raise ValueError("a strip or tile is missing")  # tifffile would fill it with zeros
        if page.compression == tifffile.COMPRESSION.JPEG:
            for offset, length in segments:
                _verify_jpeg_segment(content[offset : offset + length], page.jpegtables)
        if page.photometric > tifffile.PHOTOMETRIC.PALETTE:
            return _convert_tiff_to_rgb(content)
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [separate samples, H, W, interleaved samples]
        samples = np.moveaxis(planes, 0, 2).reshape(page.imagelength, page.imagewidth, -1)
        return _interpret_tiff_samples(samples, page)


def _verify_jpeg_segment(segment: bytes, tables: bytes | None) -> None:
    """Decode a strip or tile strictly. TIFF stores the JPEG tables once, as a stream of their own."""
    _decode_jpeg(tables[:-2] + segment[2:] if tables else segment)


def _convert_tiff_to_rgb(content: bytes) -> np.ndarray:
    """Decode CMYK, YCbCr or CIELAB, which tifffile returns without color conversion."""
    image = Image.open(io.BytesIO(content), formats=("TIFF",))
    image.getexif().pop(ExifTags.Base.Orientation, None)  # Pillow would apply it while loading
    return np.array(image.convert("RGB"))


def _interpret_tiff_samples(samples: np.ndarray, page: Any) -> np.ndarray:
    """Apply the page's PhotometricInterpretation and ExtraSamples to its `samples` [H, W, samples per pixel]."""
    if samples.dtype.kind not in "ub" or samples.itemsize > 2:
        raise UserError(f"The samples are {samples.dtype}. Save the file with uint8 or uint16 samples.")
    if "PhotometricInterpretation" not in page.tags:
        raise UserError("The file has no PhotometricInterpretation tag, so it may be inverted. Save it with that tag.")
    if page.photometric == tifffile.PHOTOMETRIC.PALETTE:
        palette = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap  # some writers store 8 bits
        return palette.T.astype(np.uint8)[samples[..., 0].astype(np.uint16)]

    max_value = 2**page.bitspersample - 1
    if page.bitspersample < 8:
        samples = (samples * (255 / max_value)).round().astype(np.uint8)
        max_value = 255
    channel_count = 3 if page.photometric == tifffile.PHOTOMETRIC.RGB else 1
    color = samples[..., :channel_count]
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
        color = max_value - color
    for index, kind in enumerate(page.extrasamples, channel_count):
        if kind != tifffile.EXTRASAMPLE.UNSPECIFIED:
            opacity = samples[..., index : index + 1] / np.float32(max_value)
            if kind == tifffile.EXTRASAMPLE.ASSOCALPHA:
                color = np.divide(color, opacity, out=color.astype(np.float32), where=opacity > 0).clip(max=max_value)
            alpha = opacity * np.iinfo(samples.dtype).max
            return np.dstack([color.repeat(3 // channel_count, 2), alpha]).round().astype(samples.dtype)
    return color


DECODERS = {
    "JPEG": _decode_jpeg,
    "PNG": _decode_png,
    "BMP": _decode_bmp,
    "TIFF": _decode_tiff,
    "WEBP": _decode_webp,
    "DICOS": decode_dx,
}
