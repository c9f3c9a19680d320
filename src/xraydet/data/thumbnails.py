"""Small grayscale copies of images, by which near-duplicates are found."""

import io
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import simplejpeg

from xraydet.data.image_formats import CONCATENATION_MARKERS, read_header
from xraydet.data.images import MAX_IMAGE_BYTES, read_image
from xraydet.errors import FileError
from xraydet.files import read_bytes
from xraydet.progress import track_progress
from xraydet.threads import prefetch_map

THUMBNAIL_SIZE = 48
MIN_DECODED_SIZE = 2 * THUMBNAIL_SIZE


class Thumbnails(NamedTuple):
    """The thumbnails of N images.

    Attributes:
        pixels: uint8 [N, THUMBNAIL_SIZE, THUMBNAIL_SIZE]. An unreadable image has zeros.
        errors: The error of each unreadable image, by index.
    """

    pixels: np.ndarray
    errors: dict[int, FileError]


def load_thumbnails(image_paths: Sequence[str], white_level: int | None = None) -> Thumbnails:
    """Decode the images in a thread pool. `white_level` is as in `read_image`."""
    pixels = np.zeros((len(image_paths), THUMBNAIL_SIZE, THUMBNAIL_SIZE), np.uint8)
    errors = {}
    results = prefetch_map(partial(_load_thumbnail, white_level=white_level), image_paths, buffer_size=64)
    for index, result in enumerate(track_progress(results, "Decoding images", len(image_paths))):
        if isinstance(result, FileError):
            errors[index] = result
        else:
            pixels[index] = result
    return Thumbnails(pixels, errors)


def _load_thumbnail(path: str, white_level: int | None) -> np.ndarray | FileError:
    try:
        gray = _read_reduced_jpeg(path)
        if gray is None:
            gray = cv2.cvtColor(read_image(path, white_level), cv2.COLOR_RGB2GRAY)
    except FileError as error:
        return FileError(error.file, error.message)  # The traceback would keep the file's content in memory.
    return cv2.resize(gray, (THUMBNAIL_SIZE, THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)


def _read_reduced_jpeg(path: str) -> np.ndarray | None:
    """Decode the luma of a valid, upright JPEG file at a reduced size. Return None for any other file."""
    if not path.lower().endswith((".jpg", ".jpeg")):
        return None
    content = read_bytes(path, MAX_IMAGE_BYTES)
    with suppress(Exception):  # `read_image` translates the errors of the decoders.
        header = read_header(io.BytesIO(content))
        is_single_frame = content.find(CONCATENATION_MARKERS["JPEG"], header.data_offset) < 0
        if header.format == "JPEG" and header.exif_orientation == 1 and is_single_frame:
            return simplejpeg.decode_jpeg(
                content, "GRAY", min_height=MIN_DECODED_SIZE, min_width=MIN_DECODED_SIZE, strict=True
            )[..., 0]
    return None
