"""Grouping the images that show the same bag: recaptures, and re-encoded or resized copies.

A random projection forest over coarse descriptors proposes a bounded number of candidates for each image, so the time
grows about linearly. A pair is then verified by its largest local difference. A global measure such as a correlation
would be dominated by a tray that two different bags share.
"""

import os
from collections.abc import Iterator, Sequence
from hashlib import blake2b

import cv2
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from xraydet.data.thumbnails import load_thumbnails
from xraydet.files import StrPath

MIN_CONTRAST = 8
"""A thumbnail whose range of gray levels is smaller is blank."""
DESCRIPTOR_SIZE = 12
TREE_COUNT = 8
MAX_LEAF_SIZE = 512
SEARCH_SECONDS_PER_IMAGE = 0.0003
"""The approximate time of `group_thumbnails`, for time budgets."""
MAX_DESCRIPTOR_DISTANCE = 20
"""The root mean square difference of two descriptors, in gray levels, up to which their images are candidates."""

# A difference is the largest mean residual in a square window, as a fraction of the thumbnails' range of gray levels.
LOCAL_WINDOW_SIZE = 3
MAX_LOCAL_DIFFERENCE = 0.085
"""It admits the mouse pointers of SIXray's screen captures, but no larger object."""
REGION_WINDOW_SIZE = 9
MAX_REGION_DIFFERENCE = 0.035
"""It rejects objects that are larger and faint."""
MAX_REGION_ENERGY_FRACTION = 0.65
"""If one window has more of the squared difference, the tray is the same and its contents are not."""
CONCLUSIVE_LOCAL_DIFFERENCE = 0.06
MIN_DETAIL_CORRELATION = 0.6
"""It applies above `CONCLUSIVE_LOCAL_DIFFERENCE`, and separates similar objects, such as two laptops in a tray."""

SHIFT_KERNEL = np.ones((3, 3), np.uint8)
HIGH_PASS_KERNEL = np.array([[-1, -1, -1], [-1, 8, -1], [-1, -1, -1]], np.float64)


def group_near_duplicates(image_paths: Sequence[StrPath], white_level: int | None = None) -> np.ndarray:
    """Group the images that show the same bag. The groups do not depend on the order or the names of the files.

    Args:
        image_paths: N image files. One that is unreadable or blank is a group of its own.
        white_level: The 16-bit value that maps to 255, or None to estimate it.

    Returns:
        int64 [N], the lowest index in each image's group.
    """
    return group_thumbnails(load_thumbnails([os.fspath(path) for path in image_paths], white_level).pixels)


def group_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    """Return the result of `group_near_duplicates` for the N images of `Thumbnails.pixels`."""
    group_indices = np.arange(len(thumbnails))
    image_indices = np.flatnonzero(np.ptp(thumbnails, axis=(1, 2)) >= MIN_CONTRAST)
    if not len(image_indices):
        return group_indices
    # Identical thumbnails are searched once, and the order of the digests is independent of the order of the files.
    digests = np.array([blake2b(thumbnails[index].tobytes(), digest_size=16).digest() for index in image_indices])
    _, first_occurrences, unique_indices = np.unique(digests, return_index=True, return_inverse=True)
    components = _find_components([thumbnails[index] for index in image_indices[first_occurrences]])[unique_indices]
    _, first_members, component_indices = np.unique(components, return_index=True, return_inverse=True)
    group_indices[image_indices] = image_indices[first_members][component_indices]
    return group_indices


def _find_components(thumbnails: Sequence[np.ndarray]) -> np.ndarray:
    """Return int [N], the connected component of each thumbnail in the graph of verified pairs."""
    image_count = len(thumbnails)
    descriptors = np.stack([_compute_descriptor(thumbnail) for thumbnail in thumbnails])
    components = np.arange(image_count)
    rejected_pairs: set[tuple[int, int]] = set()
    rng = np.random.default_rng(0)
    for _ in range(TREE_COUNT):
        edges = []
        for leaf in _partition_into_leaves(descriptors, np.arange(image_count), rng):
            for pair in _find_candidate_pairs(descriptors, leaf, components) - rejected_pairs:
                if _is_same_bag(thumbnails[pair[0]], thumbnails[pair[1]]):
                    edges.append(pair)
                else:
                    rejected_pairs.add(pair)
        endpoints = components[np.array(edges, int).reshape(-1, 2).T]
        graph = coo_array((np.ones(len(edges)), tuple(endpoints)), shape=(image_count, image_count))
        components = connected_components(graph, directed=False)[1][components]
    return components


def _compute_descriptor(thumbnail: np.ndarray) -> np.ndarray:
    """Return uint8 [DESCRIPTOR_SIZE ** 2]. Its dot products are exact in float32, so no BLAS library changes them."""
    return cv2.resize(thumbnail, (DESCRIPTOR_SIZE, DESCRIPTOR_SIZE), interpolation=cv2.INTER_AREA).ravel()


def _partition_into_leaves(
    descriptors: np.ndarray, indices: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Split `indices` recursively, at the median of their projections onto the line through two random descriptors."""
    if len(indices) <= MAX_LEAF_SIZE:
        yield np.sort(indices)
        return
    start, end = descriptors[rng.choice(indices, 2, replace=False)].astype(np.float32)
    order = np.argsort(descriptors[indices] @ (end - start), kind="stable")
    for half in np.array_split(indices[order], 2):
        yield from _partition_into_leaves(descriptors, half, rng)


def _find_candidate_pairs(descriptors: np.ndarray, leaf: np.ndarray, components: np.ndarray) -> set[tuple[int, int]]:
    """Pair each index in `leaf` with its nearest neighbor there that is in another component. The lower is first."""
    vectors = descriptors[leaf].astype(np.float32)
    products = vectors @ vectors.T
    distances = products.diagonal() - products
    distances = distances + distances.T
    distances[components[leaf, None] == components[leaf]] = np.inf
    is_close = distances.min(1) <= MAX_DESCRIPTOR_DISTANCE**2 * vectors.shape[1]
    pairs = np.sort(np.c_[leaf, leaf[distances.argmin(1)]][is_close], 1)
    return set(map(tuple, pairs.tolist()))


def _is_same_bag(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two thumbnails differ only by a shift of one pixel, exposure, noise and a mouse pointer."""
    second = _match_exposure(second, first)
    residual = np.maximum(_compute_residual(first, second), _compute_residual(second, first)).astype(np.float32)
    contrast = int(max(np.ptp(first), np.ptp(second)))
    local_difference = _compute_max_window_mean(residual, LOCAL_WINDOW_SIZE) / contrast
    if local_difference > MAX_LOCAL_DIFFERENCE:
        return False
    if _compute_max_window_mean(residual, REGION_WINDOW_SIZE) / contrast > MAX_REGION_DIFFERENCE:
        return False
    if _has_changed_region(first, second, contrast):
        return False
    return local_difference <= CONCLUSIVE_LOCAL_DIFFERENCE or _correlate_detail(first, second) >= MIN_DETAIL_CORRELATION


def _has_changed_region(first: np.ndarray, second: np.ndarray, contrast: int) -> bool:
    """Return whether the thumbnails differ in one region and are aligned elsewhere, so that no shift explains it."""
    difference = cv2.absdiff(first, second).astype(np.float32)
    if _compute_max_window_mean(difference, REGION_WINDOW_SIZE) / contrast <= MAX_REGION_DIFFERENCE:
        return False
    energy = difference**2
    region_energy = _compute_max_window_mean(energy, REGION_WINDOW_SIZE) * REGION_WINDOW_SIZE**2
    return region_energy > MAX_REGION_ENERGY_FRACTION * float(energy.sum(dtype=np.float64))


def _match_exposure(image: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Map the gray levels of `image` linearly to the mean and the standard deviation of `reference`."""
    mean, deviation = (value.item() for value in cv2.meanStdDev(image))
    reference_mean, reference_deviation = (value.item() for value in cv2.meanStdDev(reference))
    gain = reference_deviation / deviation
    return cv2.addWeighted(image, gain, image, 0, reference_mean - gain * mean)


def _compute_residual(image: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return the distance of each pixel of `image` from the range of its 3 x 3 neighborhood in `reference`."""
    excess = cv2.subtract(image, cv2.dilate(reference, SHIFT_KERNEL))
    deficit = cv2.subtract(cv2.erode(reference, SHIFT_KERNEL), image)
    return np.maximum(excess, deficit)


def _compute_max_window_mean(image: np.ndarray, window_size: int) -> float:
    sums = cv2.boxFilter(image, -1, (window_size, window_size), normalize=False, borderType=cv2.BORDER_CONSTANT)
    return float(sums.max()) / window_size**2


def _correlate_detail(first: np.ndarray, second: np.ndarray) -> float:
    """Return the cosine similarity of the two thumbnails after a high-pass filter."""
    details = np.stack([cv2.filter2D(image, cv2.CV_64F, HIGH_PASS_KERNEL).ravel() for image in (first, second)])
    products = details @ details.T
    return float(products[0, 1] / max(np.sqrt(products.diagonal().prod()), 1))
