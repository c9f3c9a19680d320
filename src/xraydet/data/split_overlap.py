"""Detection of images and bags that are in two splits."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import combinations

import numpy as np

from xraydet.data.record_table import RecordTable
from xraydet.data.records import Problem
from xraydet.data.split_builder import MAX_VALIDATED_BENIGN_IMAGES
from xraydet.data.views import parse_bag_and_view


def find_overlaps(
    table: RecordTable, rows_by_split: Mapping[str, np.ndarray], view_names: Sequence[str]
) -> Iterator[Problem]:
    """Yield a blocking problem for each pair of splits that share images, or else bags. No image is opened.

    Paths are compared after symbolic links are resolved. In a split with more than `MAX_VALIDATED_BENIGN_IMAGES`
    benign images, a benign image is compared only if another split has its stem.
    """
    resolve_directory = cache(os.path.realpath)
    bag_keys_by_row = _build_bag_keys(table, view_names)
    shared_hashes = _find_shared_hashes([table.bag_hashes[rows] for rows in rows_by_split.values()])
    rows_by_kind: dict[str, dict[str, dict[str, int]]] = {"images": {}, "bags": {}}  # then by split and by key
    for name, rows in rows_by_split.items():
        is_compared = table.has_threat[rows]
        if np.count_nonzero(~is_compared) > MAX_VALIDATED_BENIGN_IMAGES:
            rows = rows[is_compared | np.isin(table.bag_hashes[rows], shared_hashes)]
        rows_by_kind["images"][name] = {
            _resolve_path(table.get_image_path(row), resolve_directory): row for row in rows.tolist()
        }
        rows_by_kind["bags"][name] = {bag_keys_by_row[row]: row for row in rows.tolist() if row in bag_keys_by_row}

    for first_name, second_name in combinations(rows_by_split, 2):
        for kind, rows_by_key in rows_by_kind.items():
            if shared_keys := rows_by_key[first_name].keys() & rows_by_key[second_name].keys():
                first_path, second_path = (
                    table.get_image_path(rows_by_key[name][min(shared_keys)]) for name in (first_name, second_name)
                )
                counterpart = f", which is in {second_name} as {second_path}" if second_path != first_path else ""
                message = (
                    f"The {first_name} and {second_name} splits share {len(shared_keys):,} of their {kind}, "
                    f"such as this one{counterpart}."
                )
                yield Problem(first_path, message)
                break


def _resolve_path(path: str, resolve_directory: Callable[[str], str]) -> str:
    """Return `os.path.realpath(path)`, with one system call unless the file itself is a link."""
    if os.path.islink(path):
        return os.path.realpath(path)
    directory, name = os.path.split(path)
    return os.path.join(resolve_directory(directory), name)


def _find_shared_hashes(hashes_by_split: Sequence[np.ndarray]) -> np.ndarray:
    """Return the values that occur in more than one of the arrays."""
    hashes = np.concatenate([np.zeros(0, np.uint64), *hashes_by_split])
    split_indices = np.repeat(np.arange(len(hashes_by_split)), [len(values) for values in hashes_by_split])
    order = np.argsort(hashes)
    is_shared = (np.diff(hashes[order]) == 0) & (np.diff(split_indices[order]) != 0)
    return hashes[order[1:][is_shared]]


def _build_bag_keys(table: RecordTable, view_names: Sequence[str]) -> dict[int, str]:
    """Return the identity of the bag of each row that has one.

    It is the bag id, which includes the directory. But `train/17_OL.png` and `val/17_SD.png` get one key if no view of
    the bag `17` occurs twice, and so do DICOS images with one bag ID.
    """
    views_by_name = defaultdict(set)
    files_by_name = defaultdict(set)
    names_by_row = {}
    for row, bag_id in table.bag_ids_by_row.items():
        match = parse_bag_and_view(table.files[row], view_names)
        if match and match[0] == bag_id:
            name = names_by_row[row] = os.path.basename(bag_id)
            views_by_name[name].add(match[1])
            files_by_name[name].add(table.files[row])
    bag_keys_by_row = {
        row: os.path.basename(bag_id) if bag_id in table.dicos_bag_ids else bag_id
        for row, bag_id in table.bag_ids_by_row.items()
    }
    return bag_keys_by_row | {
        row: name for row, name in names_by_row.items() if len(views_by_name[name]) == len(files_by_name[name])
    }
