"""The groups of images that must share a split: bags, near-duplicates, and images with one `data.group_by` key."""

import logging
import posixpath
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from xraydet.config.data import DataConfig
from xraydet.data.near_duplicates import group_near_duplicates
from xraydet.data.record_table import RecordTable
from xraydet.data.split_assignment import UNASSIGNED, hash_bag_id
from xraydet.errors import UserError

MAX_COMPARED_BENIGN_IMAGES = 25_000
"""If more benign images than this are to be assigned, only the threat images are searched for near-duplicates."""

logger = logging.getLogger(__name__)


class ImageGroups(NamedTuple):
    """The group of each of N images.

    Attributes:
        hashes: uint64 [N], the key by which groups are identified and shuffled. A group of one bag has the bag's hash.
        sizes: int [N], the number of bags in the group.
    """

    hashes: np.ndarray
    sizes: np.ndarray


def group_images(table: RecordTable, rows: np.ndarray, config: DataConfig) -> ImageGroups:
    """Group the images at `rows` of `table`. They are decoded if `config.group_duplicates` is set.

    Raises:
        UserError: If `config.group_by` does not match a path, or gives too few groups.
    """
    bag_hashes = table.bag_hashes[rows]
    has_threat = table.has_threat[rows]
    required_count = config.folds or 2
    groups = ImageGroups(bag_hashes, np.ones(len(rows), np.int32))
    # Each array has one value per image, and images with equal values are linked.
    link_ids: list[np.ndarray] = []
    key_hashes = np.zeros(len(rows), np.uint64)
    bag_indices = None
    if config.group_by:
        files = table.files.select(rows)
        keys = _match_group_keys(files, config.group_by)
        key_hashes = np.array([hash_bag_id(key, config.split_seed) for key in keys], np.uint64)
        link_ids.append(key_hashes)
        # Equal stems in different directories, such as the frame numbers of two days, must not link their groups.
        scopes = map(table.bag_ids_by_row.get, rows.tolist(), map(posixpath.dirname, files))
        bag_indices = _enumerate_values(zip(bag_hashes.tolist(), scopes, strict=True))
        groups = _merge_bags(bag_indices, bag_hashes, key_hashes, link_ids)
        if (group_count := len(np.unique(groups.hashes))) < required_count:
            raise UserError(
                f"data.group_by='{config.group_by}' gives {group_count} group(s), such as '{keys[0]}', and the splits "
                f"need at least {required_count}. Use an expression that distinguishes more images."
            )

    duplicate_ids = _find_duplicate_ids(table, rows, config) if config.group_duplicates else None
    if duplicate_ids is None:
        return groups
    if bag_indices is None:
        is_unassigned = table.assigned_splits[rows] == UNASSIGNED
        bag_indices = _enumerate_array(2 * _enumerate_array(bag_hashes) + is_unassigned)
    merged_groups = _merge_bags(bag_indices, bag_hashes, key_hashes, [*link_ids, duplicate_ids])
    threat_group_count = len(np.unique(merged_groups.hashes[has_threat]))
    if threat_group_count < min(required_count, len(np.unique(groups.hashes[has_threat]))):
        logger.warning(
            "The %d threat scans form only %d group(s) of near-duplicates, so the splits cannot keep them together. "
            "Validation scores will be too high.",
            has_threat.sum(),
            threat_group_count,
        )
        return groups
    return merged_groups


def _match_group_keys(files: Sequence[str], pattern: str) -> list[str]:
    """Return each path's key: the capturing groups of the first match of `pattern`, or else the whole match."""
    expression = re.compile(pattern)
    keys = []
    for file in files:
        match = expression.search(file)
        key = "/".join(filter(None, match.groups() or [match[0]])) if match else ""
        if not key:
            raise UserError(
                f"data.group_by='{pattern}' does not match '{file}'. It must match a non-empty part of every image "
                "path, relative to the dataset's root directory."
            )
        keys.append(key)
    return keys


def _find_duplicate_ids(table: RecordTable, rows: np.ndarray, config: DataConfig) -> np.ndarray | None:
    """Return int [len(rows)], which is equal for near-duplicates, or None if there are none."""
    is_compared = table.has_threat[rows]
    benign_count = np.count_nonzero(~is_compared)
    if benign_count > MAX_COMPARED_BENIGN_IMAGES:
        logger.info(f"The {benign_count:,} benign scans are too many to be searched for near-duplicates.")
    else:
        is_compared[:] = True
    indices = np.flatnonzero(is_compared)
    if len(indices) < 2:
        return None
    first_members = group_near_duplicates([table.get_image_path(row) for row in rows[indices]], config.white_level)
    member_counts = np.bincount(first_members)
    if member_counts.max() == 1:
        return None
    logger.info(
        f"Found {member_counts[member_counts > 1].sum():,} near-duplicate scans in {(member_counts > 1).sum():,} "
        f"groups, of up to {member_counts.max():,} scans."
    )
    duplicate_ids = np.arange(len(rows))
    duplicate_ids[indices] = indices[first_members]
    return duplicate_ids


def _merge_bags(
    bag_indices: np.ndarray, bag_hashes: np.ndarray, key_hashes: np.ndarray, link_ids: Sequence[np.ndarray]
) -> ImageGroups:
    """Return the connected components of the graph in which bags are linked by equal values in any of `link_ids`."""
    bag_count = bag_indices.max() + 1
    linked_bags = []
    for values in link_ids:
        _, first_indices, value_indices = np.unique(values, return_index=True, return_inverse=True)
        linked_bags.append(bag_indices[first_indices][value_indices])
    edges = (np.tile(bag_indices, len(link_ids)), np.concatenate(linked_bags))
    graph = coo_array((np.ones(len(edges[0]), bool), edges), shape=(bag_count, bag_count))
    group_count, group_of_bag = connected_components(graph, directed=False)
    group_indices = group_of_bag[bag_indices]
    sizes = np.bincount(group_of_bag)[group_indices]
    # The sum wraps around. Unlike the minimum, it does not sort large groups first, and so into train.
    hash_sums = np.zeros(group_count, np.uint64)
    np.add.at(hash_sums, group_indices, bag_hashes + key_hashes)
    return ImageGroups(np.where(sizes > 1, hash_sums[group_indices], bag_hashes), sizes)


def _enumerate_array(values: np.ndarray) -> np.ndarray:
    """Return for each element the index of its value among the distinct values."""
    return np.unique(values, return_inverse=True)[1]


def _enumerate_values(values: Iterable[Hashable]) -> np.ndarray:
    """Return for each element the index of its value among the distinct values."""
    indices_by_value: dict[Hashable, int] = {}
    return np.array([indices_by_value.setdefault(value, len(indices_by_value)) for value in values])
