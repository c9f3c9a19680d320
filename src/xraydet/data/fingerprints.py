"""Hashes that identify the benign images used for training and model selection, even after the files are moved.

Checkpoints store these hashes, so that calibration can exclude those images.
"""

import os
from hashlib import blake2b

import numpy as np

from xraydet.data.directories import get_stem
from xraydet.data.split import Split

HASHED_BYTE_COUNT = 16_384


def hash_file_content(path: str) -> int:
    """Return a signed 64-bit hash of a file's size and its middle `HASHED_BYTE_COUNT` bytes, or 0 if it is unreadable.

    The middle is hashed because, in an uncompressed image, those rows show the bag and not only background.
    """
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(max(size - HASHED_BYTE_COUNT, 0) // 2)
            return _hash_bytes(b"%d:" % size + file.read(HASHED_BYTE_COUNT))
    except OSError:
        return 0


def hash_file_name(path: str) -> int:
    """Return a signed 64-bit hash of the stem of `path`."""
    return _hash_bytes(os.fsencode(get_stem(path)))


def hash_benign_images(split: Split, image_mask: np.ndarray | bool = True) -> np.ndarray:
    """Hash the benign images of `split`: by content, or by name if there were too many to open during validation.

    Args:
        split: A split of N images.
        image_mask: bool [N], the images to include. By default, all.

    Returns:
        int64, one hash for each included benign image. Unreadable files are omitted.
    """
    was_opened = split.image_sizes[:, 0] > 0

    def hash_image(index: int) -> int:
        path = split.get_image_path(index)
        return hash_file_content(path) if was_opened[index] else hash_file_name(path)

    benign_indices = np.flatnonzero(~split.has_threat & image_mask).tolist()
    return np.fromiter(filter(None, map(hash_image, benign_indices)), np.int64)


def compute_calibration_mask(split: Split, fraction: float) -> np.ndarray:
    """Select the benign bags that are reserved for calibration, by the hash of each bag's first file name.

    Args:
        split: The validation split, of N images.
        fraction: The fraction of its benign bags to select.

    Returns:
        bool [N], True for all images of the selected bags.
    """
    bag_indices = split.get_bag_indices()
    benign_image_indices = np.flatnonzero(~split.has_threat)
    benign_bag_indices, first_occurrences = np.unique(bag_indices[benign_image_indices], return_index=True)
    name_hashes = [hash_file_name(split.files[index]) for index in benign_image_indices[first_occurrences]]
    shuffled_bag_indices = benign_bag_indices[np.argsort(name_hashes, kind="stable")]
    selected_count = round(fraction * len(benign_bag_indices))
    return np.isin(bag_indices, shuffled_bag_indices[:selected_count])


def _hash_bytes(content: bytes) -> int:
    return int.from_bytes(blake2b(content, digest_size=8).digest(), "little", signed=True)
