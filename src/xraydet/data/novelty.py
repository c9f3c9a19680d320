"""Finding the evaluated images that have no near-duplicate in a training split."""

import logging
import math
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xraydet.data.near_duplicates import SEARCH_SECONDS_PER_IMAGE, group_thumbnails
from xraydet.data.split import Split
from xraydet.data.thumbnails import load_thumbnails
from xraydet.errors import FileError, UserError

NOVEL_SUBSET = "novel"
MAX_COMPARED_BENIGN_IMAGES = 20_000
QUERY_BATCH_SIZE = 50_000
"""The number of evaluated images whose thumbnails are in memory together."""
TRIAL_IMAGE_COUNT = 32

log = logging.getLogger(__name__)


class Novelty(NamedTuple):
    """The comparison of N images with a training split.

    Attributes:
        mask: bool [N], whether each image has no near-duplicate there. None if the comparison was not possible.
        description: The entry `novel_check` of `metrics.json`: what was compared, or why nothing was.
    """

    mask: np.ndarray | None
    description: dict[str, Any]


def omit_novel_subset(error: UserError) -> Novelty:
    """Log that `error` prevents the comparison, and return a result without a mask."""
    log.warning("The subset %s is omitted. %s", NOVEL_SUBSET, error)
    return Novelty(None, {"omitted": str(error)})


class TrainImageIndex:
    """The thumbnails of the images that `select_compared_paths` selects from a training split.

    Args:
        train_split: The images that a model was trained on.
        white_level: The 16-bit value that maps to 255, or None to estimate it.

    Raises:
        FileError: If one of those images is missing or cannot be opened. A corrupt one is ignored, as in training.
    """

    def __init__(self, train_split: Split, white_level: int | None) -> None:
        self._white_level = white_level
        self._train_count = len(train_split)
        self._image_paths = select_compared_paths(train_split)
        self._thumbnails, errors = load_thumbnails(self._image_paths, white_level)
        for error in errors.values():
            if not os.access(error.file, os.R_OK):
                raise FileError(error.file, "This training image is missing or cannot be opened.")

    def find_novel_images(self, split: Split, *, limit_benign: bool = False) -> Novelty:
        """Compare `split` with the training split, and log how many of its images have a near-duplicate there.

        An unreadable image is novel, so that its annotations are false negatives in the subset too.

        Args:
            split: The images to compare.
            limit_benign: Whether to compare only those of `select_compared_paths`, to which the mask then refers.
        """
        image_paths = select_compared_paths(split) if limit_benign else [*map(split.get_image_path, range(len(split)))]
        train_paths = set(self._image_paths)
        is_novel = np.array([path not in train_paths for path in image_paths], bool)
        for start in range(0, len(image_paths), QUERY_BATCH_SIZE):
            batch = slice(start, start + QUERY_BATCH_SIZE)
            queries = load_thumbnails(image_paths[batch], self._white_level).pixels
            group_indices = group_thumbnails(np.concatenate([self._thumbnails, queries]))
            is_novel[batch] &= group_indices[len(self._thumbnails) :] >= len(self._thumbnails)
        duplicate_count = np.count_nonzero(~is_novel)
        log.log(
            logging.WARNING if duplicate_count else logging.INFO,
            "%s of %s %s scans have a near-duplicate in train.%s",
            f"{duplicate_count:,}",
            f"{len(image_paths):,}",
            split.name,
            " `xraydet audit` lists the pairs within a dataset." if duplicate_count else "",
        )
        return Novelty(is_novel, {"train_images": self._train_count, "compared_train_images": len(self._image_paths)})


def select_compared_paths(split: Split) -> list[str]:
    """Return the paths of all threat images, and of at most `MAX_COMPARED_BENIGN_IMAGES` evenly spaced benign ones."""
    benign_indices = np.flatnonzero(~split.has_threat)
    if len(benign_indices) > MAX_COMPARED_BENIGN_IMAGES:
        log.warning(
            "The search for near-duplicates covers all threat scans of %s, but only %s of its %s benign scans. "
            "`xraydet audit` compares all of them.",
            split.name,
            f"{MAX_COMPARED_BENIGN_IMAGES:,}",
            f"{len(benign_indices):,}",
        )
        benign_indices = benign_indices[np.linspace(0, len(benign_indices) - 1, MAX_COMPARED_BENIGN_IMAGES, dtype=int)]
    return [split.get_image_path(index) for index in np.r_[np.flatnonzero(split.has_threat), benign_indices]]


def count_compared_images(split: Split) -> int:
    """Return the number of paths that `select_compared_paths` returns."""
    threat_count = int(split.has_threat.sum())
    return threat_count + min(len(split) - threat_count, MAX_COMPARED_BENIGN_IMAGES)


def estimate_comparison_seconds(train_split: Split, query_counts: Sequence[int], white_level: int | None) -> float:
    """Estimate the time to build a `TrainImageIndex` and query it, by decoding a few images.

    Args:
        train_split: The training split.
        query_counts: The number of images in each call of `find_novel_images`.
        white_level: The 16-bit value that maps to 255, or None to estimate it.
    """
    trial_indices = np.linspace(0, len(train_split) - 1, TRIAL_IMAGE_COUNT, dtype=int)
    start_time = time.perf_counter()
    load_thumbnails([train_split.get_image_path(index) for index in trial_indices], white_level)
    decoding_seconds_per_image = (time.perf_counter() - start_time) / TRIAL_IMAGE_COUNT
    train_count = count_compared_images(train_split)
    batch_count = sum(math.ceil(count / QUERY_BATCH_SIZE) for count in query_counts)
    decoded_count = train_count + sum(query_counts)
    searched_count = batch_count * train_count + sum(query_counts)
    return decoded_count * decoding_seconds_per_image + searched_count * SEARCH_SECONDS_PER_IMAGE
