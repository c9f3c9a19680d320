"""Reading and writing images. Training, evaluation and prediction share this conversion to upright 8-bit RGB."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import UnidentifiedImageError

from xraydet.data.end_markers import JPEG_END_MARKER, PNG_END_MARKER
from xraydet.data.image_formats import decode_pixels, read_header
from xraydet.errors import FileError, UserError
from xraydet.files import MIB, StrPath, read_bytes

NON_DICOS_SUFFIXES = frozenset({".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp"})
IMAGE_SUFFIXES = NON_DICOS_SUFFIXES | {".dcs", ".dcm"}
MAX_IMAGE_BYTES = 512 * MIB

MAX_WHITE_OVER_PLATEAU = 1.05
"""The white level is at most this multiple of the brightest value that a whole 7 x 7 patch reaches."""
MAX_WHITE_OVER_PERCENTILE = 1.25
"""It is also at most this multiple of the 90th percentile, which excludes larger saturated regions."""


class Orientation(NamedTuple):
    """The operations that an EXIF orientation applies to the stored pixels, in this order."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    def apply_to_image(self, image: np.ndarray) -> np.ndarray:
        """Return the stored pixels [H, W, ...] as a contiguous upright array."""
        image = image.swapaxes(0, 1) if self.transpose else image
        return np.ascontiguousarray(image[:: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1])

    def apply_to_boxes(self, boxes: np.ndarray, upright_size: tuple[int, int]) -> np.ndarray:
        """Map xyxy `boxes` [N, 4] from the stored pixels to the upright image of `upright_size` (height, width)."""
        height, width = upright_size
        x1, y1, x2, y2 = boxes.T[[1, 0, 3, 2]] if self.transpose else boxes.T
        if self.flip_x:
            x1, x2 = width - x2, width - x1
        if self.flip_y:
            y1, y2 = height - y2, height - y1
        return np.stack([x1, y1, x2, y2], 1)


EXIF_ORIENTATIONS = {
    2: Orientation(flip_x=True),
    3: Orientation(flip_x=True, flip_y=True),
    4: Orientation(flip_y=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, flip_x=True),
    7: Orientation(transpose=True, flip_x=True, flip_y=True),
    8: Orientation(transpose=True, flip_y=True),
}


class ImageInfo(NamedTuple):
    """The geometry of an image file."""

    size: tuple[int, int]  # height, width, after the orientation is applied
    orientation: Orientation


def read_image_info(path: StrPath) -> ImageInfo:
    """Check that an image file is complete, and return its geometry.

    For speed, a file that ends with a JPEG or PNG end marker is not decoded, so corrupt pixel data can pass. Neither is
    a WebP file, whose length is checked against its header. A DICOS file is always decoded.

    Raises:
        FileError: If the file is missing, truncated, too large, or has several frames.
    """
    try:
        with open(path, "rb") as file:
            with _translate_decoder_errors(path):
                header = read_header(file)
            file.seek(-8, os.SEEK_END)
            has_end_marker = file.read().endswith((JPEG_END_MARKER, PNG_END_MARKER))
    except FileNotFoundError:
        raise FileError(path, "The image is missing.") from None
    except OSError as error:
        raise FileError(path, f"The file cannot be read: {error.strerror}.") from None
    if header.format == "DICOS" or (not has_end_marker and header.format != "WEBP"):
        read_image(path)
    orientation = EXIF_ORIENTATIONS.get(header.exif_orientation, Orientation())
    height, width = header.stored_size
    return ImageInfo((width, height) if orientation.transpose else (height, width), orientation)


def read_image(path: StrPath, white_level: int | None = None) -> np.ndarray:
    """Read an image file as upright uint8 RGB [H, W, 3]. `white_level` is as in `convert_to_rgb`.

    Raises:
        FileError: If the file is missing, truncated, corrupt, too large, or has several frames.
    """
    content = read_bytes(path, MAX_IMAGE_BYTES)
    with _translate_decoder_errors(path):
        header = read_header(io.BytesIO(content))
        pixels = decode_pixels(content, header)
    orientation = EXIF_ORIENTATIONS.get(header.exif_orientation, Orientation())
    try:
        return convert_to_rgb(orientation.apply_to_image(pixels), white_level)
    except UserError as error:
        raise FileError(path, str(error)) from None


def convert_to_rgb(pixels: np.ndarray, white_level: int | None = None) -> np.ndarray:
    """Convert gray, RGB or RGBA pixels of 8 or 16 bits to uint8 RGB [H, W, 3].

    Transparent pixels become white, like air. An alpha channel that is constant masks nothing, and is ignored.

    Args:
        pixels: uint8 or uint16, of shape [H, W] or [H, W, 1, 3 or 4].
        white_level: The 16-bit value that maps to 255. By default it is estimated from the image.
    """
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    has_valid_shape = pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4) and pixels.size > 0
    if not has_valid_shape or pixels.dtype.kind != "u" or pixels.itemsize > 2:
        raise UserError(
            "An image must be uint8 or uint16, of shape [H, W] or [H, W, 1, 3 or 4], "
            f"not {pixels.dtype} {list(pixels.shape)}."
        )
    image = np.ascontiguousarray(pixels[..., :3], pixels.dtype.newbyteorder("="))
    if image.dtype == np.uint16:
        image = cv2.convertScaleAbs(image, alpha=255 / (white_level or estimate_white_level(image)))
    if pixels.shape[2] == 1:
        return cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)
    if pixels.shape[2] == 4 and np.ptp(pixels[..., 3]):
        opacity = pixels[..., 3:] / np.float32(np.iinfo(pixels.dtype).max)
        return (255 - (255 - image) * opacity).round().astype(np.uint8)
    return image


def estimate_white_level(image: np.ndarray) -> int:
    """Return the value of air in a uint16 image [H, W, C]: its brightest value, apart from saturated outliers."""
    filtered = np.atleast_3d(cv2.medianBlur(image, 3))
    brightness = np.maximum.reduce([filtered[::3, ::3, channel] for channel in range(filtered.shape[2])])
    plateau = int(cv2.erode(brightness, np.ones((3, 3), np.uint8)).max())
    percentile = float(np.quantile(brightness[::2, ::2], 0.9, method="lower"))
    ceiling = min(MAX_WHITE_OVER_PLATEAU * plateau, MAX_WHITE_OVER_PERCENTILE * percentile)
    white_level = int(filtered.max())
    if white_level > ceiling:
        white_level = int(cv2.threshold(filtered, ceiling, 0, cv2.THRESH_TOZERO_INV)[1].max())
    return max(white_level, 1)


def write_image(path: Path, image: np.ndarray) -> None:
    """Save uint8 RGB [H, W, 3] in the format of the path's suffix. Missing parent directories are created.

    Raises:
        FileError: If the format cannot hold the image, or the file cannot be written.
    """
    is_encoded, content = cv2.imencode(path.suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    if not is_encoded:
        raise FileError(
            path, f"An image of {image.shape[1]} x {image.shape[0]} pixels cannot be saved as {path.suffix}."
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.data)
    except OSError as error:
        raise FileError(path, f"The file cannot be written: {error.strerror}.") from None


@contextmanager
def _translate_decoder_errors(path: StrPath) -> Iterator[None]:
    """Raise FileError for any failure of a decoder. On corrupt input the libraries raise exceptions of many types."""
    try:
        yield
    except UserError as error:
        raise FileError(path, str(error)) from None
    except UnidentifiedImageError:
        raise FileError(path, "The file is not a whole JPEG, PNG, TIFF, BMP, WebP or DICOS image.") from None
    except Exception as error:
        message = f"The image is truncated or corrupt ({error!s:.200}). Copy it again from its source."
        raise FileError(path, message) from None
