"""Assignment of images to splits and folds, in the order of the hashes of their bags or groups."""

import heapq
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np

from xraydet.data.records import SPLIT_NAMES, Listing

UNASSIGNED = -1
TRAIN_INDEX = SPLIT_NAMES.index("train")
VAL_INDEX = SPLIT_NAMES.index("val")
TEST_INDEX = SPLIT_NAMES.index("test")


def hash_bag_id(bag_id: str, seed: int) -> int:
    """Return the unsigned 64-bit key by which bags are shuffled. It depends only on `bag_id` and `seed`."""
    digest = blake2b(f"{seed}:{bag_id}".encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, "big")


def assign_splits(
    assigned_splits: np.ndarray,
    group_hashes: np.ndarray,
    has_threat: np.ndarray,
    listing: Listing,
    group_sizes: np.ndarray | None = None,
) -> np.ndarray:
    """Assign a split to each image that has none, and hold out part of train as val if the reader assigned no val.

    Threat and benign groups are partitioned separately, so adding groups of one kind does not move any of the other.

    Args:
        assigned_splits: int [N], the reader's assignment: an index into `SPLIT_NAMES`, or `UNASSIGNED`.
        group_hashes: uint64 [N], the hash of each image's group. For a single bag, the result of `hash_bag_id`.
        has_threat: bool [N].
        listing: Provides the split fractions, `shares` and `val_share`.
        group_sizes: int [N], the number of bags in each image's group. By default, 1.

    Returns:
        int [N], indices into `SPLIT_NAMES`.
    """
    sizes = np.ones(len(group_hashes), np.int32) if group_sizes is None else group_sizes
    # An unassigned image follows the train images of its group.
    train_group_hashes = group_hashes[(assigned_splits == TRAIN_INDEX) & (sizes > 1)]
    follows_train = (assigned_splits == UNASSIGNED) & np.isin(group_hashes, train_group_hashes)
    assigned_splits = np.where(follows_train, TRAIN_INDEX, assigned_splits)

    fractions_by_source = {UNASSIGNED: listing.shares}
    if not (assigned_splits == VAL_INDEX).any():
        fractions_by_source[TRAIN_INDEX] = (1 - listing.val_share, listing.val_share, 0)
    split_indices = assigned_splits.copy()
    for stratum_mask in _build_stratum_masks(group_hashes, has_threat):
        for source_index, fractions in fractions_by_source.items():
            mask = stratum_mask & (assigned_splits == source_index)
            ranked_sizes, ranks = _rank_groups(group_hashes[mask], sizes[mask])
            split_indices[mask] = _partition_by_fraction(ranked_sizes, fractions)[ranks]
    return split_indices


def assign_folds(
    group_hashes: np.ndarray, group_sizes: np.ndarray, has_threat: np.ndarray, fold_count: int
) -> np.ndarray:
    """Partition N images into folds that have about equal numbers of threat bags, and of benign bags.

    The arrays are those of `assign_splits`. From the largest group down, each is added to the smallest fold.

    Returns:
        int [N], the fold of each image, from 0 to `fold_count` - 1.
    """
    fold_indices = np.zeros(len(group_hashes), int)
    heap = [(0, 0, fold) for fold in range(fold_count)]  # bags of this stratum, bags of all strata, fold
    for stratum_mask in _build_stratum_masks(group_hashes, has_threat):
        heap = sorted((0, total_count, fold) for _, total_count, fold in heap)
        sizes, ranks = _rank_groups(group_hashes[stratum_mask], group_sizes[stratum_mask])
        group_folds = np.zeros(len(sizes), int)
        order = np.argsort(-sizes, kind="stable")
        for rank, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
            stratum_count, total_count, fold = heap[0]
            heapq.heapreplace(heap, (stratum_count + size, total_count + size, fold))
            group_folds[rank] = fold
        fold_indices[stratum_mask] = group_folds[ranks]
    return fold_indices


def _build_stratum_masks(group_hashes: np.ndarray, has_threat: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks of the images whose groups have a threat, and of the others."""
    is_in_threat_group = np.isin(group_hashes, group_hashes[has_threat])
    return is_in_threat_group, ~is_in_threat_group


def _rank_groups(group_hashes: np.ndarray, group_sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sizes of the distinct groups in the order of their hashes, and each image's index into them."""
    unique_hashes, ranks = np.unique(group_hashes, return_inverse=True)
    sizes = np.zeros(len(unique_hashes), int)
    sizes[ranks] = group_sizes
    return sizes, ranks


def _partition_by_fraction(sizes: np.ndarray, fractions: Sequence[float]) -> np.ndarray:
    """Return the split index of each group. Test takes the last groups, and val those before.

    Of two or more groups, at least one is in val. Large groups never leave train empty.
    """
    _, val_fraction, test_fraction = fractions
    bag_count = int(sizes.sum())
    val_count = max(round(bag_count * val_fraction), 1 if len(sizes) > 1 else 0)
    test_count = round(bag_count * test_fraction)
    has_large_groups = bag_count > len(sizes)
    split_indices = np.full(len(sizes), TRAIN_INDEX)
    for split_index, target_count, reserved_count in ((TEST_INDEX, test_count, 2), (VAL_INDEX, val_count, 1)):
        candidates = np.flatnonzero(split_indices == TRAIN_INDEX)[::-1]
        selected = candidates[_select_groups(sizes[candidates], target_count)]
        if has_large_groups:
            selected = selected[: max(len(candidates) - reserved_count, 0)]
        split_indices[selected] = split_index
    return split_indices


def _select_groups(sizes: np.ndarray, target_count: int) -> np.ndarray:
    """Return a mask of the first groups that fit into `target_count` bags, and of one more if that is closer to it.

    At least one group is selected if `target_count` is positive.
    """
    is_selected = sizes.cumsum() <= target_count
    missing_count = target_count - sizes[is_selected].sum()
    for index in np.flatnonzero(~is_selected & (sizes <= missing_count)):
        if sizes[index] <= missing_count:
            is_selected[index] = True
            missing_count -= sizes[index]
    remaining_indices = np.flatnonzero(~is_selected)
    if missing_count and len(remaining_indices):
        smallest_index = remaining_indices[sizes[remaining_indices].argmin()]
        is_selected[smallest_index] = sizes[smallest_index] < 2 * missing_count or not is_selected.any()
    return is_selected
