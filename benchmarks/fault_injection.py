"""Simulated scanner and file faults. Images are uint8 RGB [H, W, 3], and boxes are integer xyxy."""

import io
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import tifffile
from PIL import Image

from xraydet.data.end_markers import JPEG_END_MARKER

FaultInjector = Callable[[np.ndarray, np.ndarray], bytes]
"""Maps an image and the bounding box of its alarms to the content of a faulty file."""

Region = slice | tuple[slice, slice]
"""Rows, or rows and columns."""


def encode_png(pixels: np.ndarray) -> bytes:
    """Encode RGB or grayscale `pixels` of 8 or 16 bits."""
    bgr_pixels = pixels[..., ::-1] if pixels.ndim == 3 else pixels
    return cv2.imencode(".png", bgr_pixels)[1].tobytes()


def encode_with_pillow(pixels: np.ndarray, image_format: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_tiff(samples: np.ndarray, **options: Any) -> bytes:
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, samples, **options)
    return buffer.getvalue()


def encode_truncated_jpeg(image: np.ndarray) -> bytes:
    """Return the first third of a JPEG file, followed by a valid end marker."""
    content = encode_with_pillow(image, "JPEG", quality=95)
    return content[: len(content) // 3] + JPEG_END_MARKER


def encode_as_second_frame(image: np.ndarray, image_format: str) -> bytes:
    """Return a file whose first frame is white and whose second frame is `image`."""
    first_frame = np.full_like(image, 255)
    return encode_with_pillow(first_frame, image_format, save_all=True, append_images=[Image.fromarray(image)])


def zero_second_half(content: bytes) -> bytes:
    return content[: len(content) // 2].ljust(len(content), b"\0")


def convert_to_12_bits(image: np.ndarray, saturated_region: Region) -> np.ndarray:
    """Return uint16 pixels in the 12-bit range, except for `saturated_region`, which has the 16-bit maximum."""
    pixels = (image * (4095 / 255)).round().astype(np.uint16)
    pixels[saturated_region] = 65535
    return pixels


def convert_to_gray(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def pad_with_air(
    image: np.ndarray, width_factor: float, height_factor: float = 1, *, leading_fraction: float = 1 / 3
) -> np.ndarray:
    """Pad `image` with white to multiples of its size, with `leading_fraction` of the padding at the left and top."""

    def split_padding(length: int, factor: float) -> tuple[int, int]:
        total = int(length * (factor - 1))
        leading = int(total * leading_fraction)
        return leading, total - leading

    height, width = image.shape[:2]
    padding = [split_padding(height, height_factor), split_padding(width, width_factor), (0, 0)]
    return np.pad(image, padding, constant_values=255)


def fill_region(image: np.ndarray, region: Region, value: int | np.ndarray) -> np.ndarray:
    image = image.copy()
    image[region] = value
    return image


def add_shield(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Cover `box` with a noisy opaque plate, whose sides are at least a fifth of the image's longer side."""
    height, width = image.shape[:2]
    image_size = np.array([width, height])
    plate_size = np.minimum(np.maximum(box[2:] - box[:2], max(height, width) // 5), image_size)
    left, top = np.clip((box[:2] + box[2:] - plate_size) // 2, 0, image_size - plate_size)
    plate_width, plate_height = plate_size
    plate = np.random.default_rng(0).integers(0, 30, (plate_height, plate_width, 1))
    return fill_region(image, np.s_[top : top + plate_height, left : left + plate_width], plate)


def add_noise(image: np.ndarray, standard_deviation: float) -> np.ndarray:
    return np.random.default_rng(0).normal(image, standard_deviation).clip(0, 255).astype(np.uint8)


def append_zero_channel(image: np.ndarray) -> np.ndarray:
    return np.dstack([image, np.zeros_like(image[..., 0])])


def shift_right(image: np.ndarray, pixel_count: int) -> np.ndarray:
    return np.pad(image, ((0, 0), (pixel_count, 0), (0, 0)), mode="edge")[:, :-pixel_count]


CONTROL_NAME = "Control: intact, shifted by 3 pixels"
"""Not a fault. It counts the alarms that are so close to the threshold that any translation loses them."""

FAULT_INJECTORS: dict[str, FaultInjector] = {
    CONTROL_NAME: lambda image, _: encode_png(shift_right(image, 3)),
    "Air appended, to 3 times the width": lambda image, _: encode_png(pad_with_air(image, 3, leading_fraction=0)),
    "Air evenly, to 3 times the width": lambda image, _: encode_png(pad_with_air(image, 3, leading_fraction=0.5)),
    "Air unevenly, to 1.5 times the width": lambda image, _: encode_png(pad_with_air(image, 1.5)),
    "Air unevenly, to twice the width": lambda image, _: encode_png(pad_with_air(image, 2)),
    "Air unevenly, to 3 times the width": lambda image, _: encode_png(pad_with_air(image, 3)),
    "Air unevenly, to 13 times the width": lambda image, _: encode_png(pad_with_air(image, 13)),
    "Air unevenly, to 3 times both sides": lambda image, _: encode_png(pad_with_air(image, 3, 3)),
    "12 bits, 9 saturated pixels": lambda image, _: encode_png(convert_to_12_bits(image, np.s_[:3, :3])),
    "12 bits, 4 saturated lines": lambda image, _: encode_png(convert_to_12_bits(image, np.s_[8:12])),
    "Planar 16-bit TIFF": lambda image, _: encode_tiff(
        np.moveaxis(image, 2, 0) * np.uint16(257), photometric="rgb", planarconfig="separate"
    ),
    "TIFF with a padding sample": lambda image, _: encode_tiff(
        append_zero_channel(image), photometric="rgb", extrasamples=["unspecified"]
    ),
    "Alpha of zero": lambda image, _: encode_with_pillow(append_zero_channel(image), "PNG"),
    "Second frame of a PNG": lambda image, _: encode_as_second_frame(image, "PNG"),
    "Second frame of a JPEG": lambda image, _: encode_as_second_frame(image, "MPO"),
    "JPEG truncated, with an end marker": lambda image, _: encode_truncated_jpeg(image),
    "BMP half zeros": lambda image, _: zero_second_half(encode_with_pillow(image, "BMP")),
    "Black from the threat down": lambda image, box: encode_png(fill_region(image, np.s_[box[1] :], 0)),
    "Gray from the threat down": lambda image, box: encode_png(fill_region(image, np.s_[box[1] :], 128)),
    "White from the threat down": lambda image, box: encode_png(fill_region(image, np.s_[box[1] :], 255)),
    "Shield over the threat": lambda image, box: encode_png(add_shield(image, box)),
    "Dead source": lambda image, _: encode_png(add_noise(image // 64, 2)),
    "Weak source": lambda image, _: encode_png(image // 2),
    "Blank": lambda image, _: encode_png(add_noise(np.full_like(image, 250), 2)),
    "Noise": lambda image, _: encode_png(add_noise(np.full_like(image, 128), 60)),
    "Thumbnail": lambda image, _: encode_png(cv2.resize(image, None, fx=0.1, fy=0.1, interpolation=cv2.INTER_AREA)),
    "Inverted": lambda image, _: encode_png(255 - image),
    "BGR": lambda image, _: encode_png(image[..., ::-1]),
    "Gray": lambda image, _: encode_png(convert_to_gray(image)),
}
