"""The bag that a DICOS image belongs to, and the detection of copies among its views."""

import os
from collections.abc import Iterable
from contextlib import suppress
from hashlib import blake2b

from xraydet.data.dicos.parser import DicosHeader, parse_pixel_data, read_dicos_header
from xraydet.data.images import MAX_IMAGE_BYTES, NON_DICOS_SUFFIXES
from xraydet.files import format_portable_name

PLACEHOLDER_BAG_ID = b"unknown"
"""What the Stratovan toolkit writes if no bag ID is set. Unrelated bags share it."""


def read_candidate_header(path: str) -> DicosHeader | None:
    """Like `read_dicos_header`, but a file with the suffix of another image format is not opened."""
    return None if has_non_dicos_suffix(path) else read_dicos_header(path)


def has_non_dicos_suffix(path: str) -> bool:
    """Return whether `path` is named as an image of another format."""
    return path[path.rfind(".") :].lower() in NON_DICOS_SUFFIXES


def get_bag_id(header: DicosHeader | None) -> bytes | None:
    """Return the bag ID (0010,0020) of an image with a complete header, or None if it has none."""
    bag_id = header.get_bytes("PatientID") if header and header.is_complete else b""
    return None if bag_id.lower() in (b"", PLACEHOLDER_BAG_ID) else bag_id


def format_bag_name(bag_id: bytes) -> str:
    """Return a portable file name for an untrusted `bag_id`.

    The digest separates IDs that differ in replaced characters or letter case, and a bag from files named after its ID.
    """
    return format_portable_name(bag_id, bag_id)


def count_copies(paths: Iterable[str]) -> int:
    """Count the DICOS files among `paths` that have the SOP instance UID or the pixel data of an earlier one."""
    seen_keys: set[bytes] = set()
    copy_count = 0
    for path in paths:
        header = read_candidate_header(path)
        if header and header.is_complete:
            keys = {header.get_bytes("SOPInstanceUID"), _hash_pixel_data(path)} - {b""}
            copy_count += not seen_keys.isdisjoint(keys)
            seen_keys |= keys
    return copy_count


def _hash_pixel_data(path: str) -> bytes:
    """Return a digest of the stored pixel data. It is empty if they cannot be read, which `read_image` reports."""
    with suppress(Exception), open(path, "rb") as file:
        if file.seek(0, os.SEEK_END) <= MAX_IMAGE_BYTES:
            return blake2b(parse_pixel_data(file, MAX_IMAGE_BYTES)).digest()
    return b""
