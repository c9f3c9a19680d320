"""Writing a split's images so that any decoder gives the pixels that xraydet trains on."""

import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from PIL import ExifTags, Image

from xraydet.data.end_markers import JPEG_END_MARKER
from xraydet.data.images import MAX_IMAGE_BYTES, read_image, write_image
from xraydet.data.records import Problem
from xraydet.data.split import Split
from xraydet.errors import FileError
from xraydet.files import read_bytes
from xraydet.progress import track_progress
from xraydet.threads import prefetch_map

IMAGE_DIRECTORY = "images"
PORTABLE_PNG_TYPES = (b"\x08\x00", b"\x08\x02")
"""The bit depth and color type in the IHDR chunk: 8-bit gray, and 8-bit RGB."""


class WrittenImage(NamedTuple):
    """One image of a converted split.

    Attributes:
        image_index: Its index in the source split.
        file_name: Its name in `images/<split>/`.
        size: (height, width) in pixels.
        is_reencoded: Whether it is a new PNG file instead of the source's bytes.
    """

    image_index: int
    file_name: str
    size: tuple[int, int]
    is_reencoded: bool


def write_split_images(
    split: Split, stems: Mapping[int, str], output_directory: Path, *, white_level: int | None, use_symlinks: bool
) -> Iterator[WrittenImage | Problem]:
    """Write images into `images/<split>/`, and yield each, or a problem if its source cannot be decoded.

    Every image is decoded, since other tools fill in corrupt data without a message.

    Args:
        split: The source.
        stems: The output stem of each image to write, by its index in `split`.
        output_directory: The root of the converted dataset.
        white_level: The 16-bit value that maps to 255, or None to estimate it from each image.
        use_symlinks: Link to the images that need no conversion, instead of copying them.
    """
    directory = output_directory / IMAGE_DIRECTORY / split.name
    directory.mkdir(parents=True)

    def convert_image(index: int) -> WrittenImage | Problem:
        source_path = split.get_image_path(index)
        try:
            pixels = read_image(source_path, white_level)
            content = read_bytes(source_path, MAX_IMAGE_BYTES)
        except FileError as error:
            return Problem.from_error(error)
        suffix = _find_portable_suffix(content, os.path.splitext(source_path)[1])
        path = directory / f"{stems[index]}{suffix or '.png'}"
        if suffix is None:
            write_image(path, pixels)
        elif use_symlinks:
            path.symlink_to(os.path.abspath(source_path))
        else:
            path.write_bytes(content)
        return WrittenImage(index, path.name, (pixels.shape[0], pixels.shape[1]), is_reencoded=suffix is None)

    return track_progress(prefetch_map(convert_image, stems), f"Writing {split.name}", len(stems))


def _find_portable_suffix(content: bytes, source_suffix: str) -> str | None:
    """Return the suffix under which a decodable file can be used as it is, or None if decoders may disagree on it.

    They disagree on 16-bit samples, transparency, EXIF orientations, CMYK and much of TIFF and BMP. YOLO trainers also
    recompress a JPEG file that has bytes after its end marker.
    """
    if content.startswith(b"\x89PNG"):
        # The chunks may follow the pixels. A match inside the compressed data only costs a lossless conversion.
        has_optional_chunk = any(marker in content for marker in (b"tRNS", b"eXIf", b"Raw profile", b"Orientation"))
        return ".png" if content[24:26] in PORTABLE_PNG_TYPES and not has_optional_chunk else None
    if content.startswith(b"\xff\xd8") and content.endswith(JPEG_END_MARKER):
        image = Image.open(io.BytesIO(content), formats=("JPEG",))
        if image.mode in ("L", "RGB") and image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
            return ".jpeg" if source_suffix == ".jpeg" else ".jpg"
    return None
