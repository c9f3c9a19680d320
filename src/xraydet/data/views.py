"""Grouping of images into bags: by DICOS bag ID, or by the view name that ends their stem, as in `17_OL.png`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from xraydet.config.base import DEFAULT_VIEW_NAMES
from xraydet.config.schema import ViewLayout
from xraydet.data.dicos.bags import (
    count_copies,
    format_bag_name,
    get_bag_id,
    has_non_dicos_suffix,
    read_candidate_header,
)
from xraydet.data.directories import get_stem
from xraydet.data.split import BagGrouping, PackedStrings, Split
from xraydet.faults import Fault

SINGLE_VIEW_HINT = "For single-view images, set views to []."


class Bag(NamedTuple):
    """The image files of one bag.

    Attributes:
        name: The bag id, which is the files' path without the view name and suffix, or their directory joined to the
            `format_bag_name` of their DICOS bag ID. None for an ungrouped image.
        files: The path of each view.
        missing_views: The names of the missing views, or a description if their names are unknown.
    """

    name: str | None
    files: list[str]
    missing_views: list[str]

    @property
    def fault(self) -> Fault | None:
        """A `missing_view` fault, or None if the bag is complete."""
        if not self.missing_views:
            return None
        bag_name = self.name or self.files[0]
        message = f"The bag {bag_name} is missing a view: {', '.join(self.missing_views)}. {SINGLE_VIEW_HINT}"
        return Fault("missing_view", message)


def parse_bag_and_view(path: str, view_names: Sequence[str]) -> tuple[str, str] | None:
    """Parse a path such as `scans/17_OL.png` into its bag id and view name, `("scans/17", "OL")`.

    View names match in any letter case. Return None if the stem ends with none of `view_names`.
    """
    stem = get_stem(path)
    if "_" not in stem:
        return None
    for view_name in view_names:
        suffix = f"_{view_name}"
        if stem[-len(suffix) :].casefold() == suffix.casefold():
            return os.path.join(os.path.dirname(path), stem[: -len(suffix)]), view_name
    return None


def group_into_bags(files: Iterable[str], layout: ViewLayout) -> Iterator[Bag]:
    """Group image paths into bags. A bag's views are in one directory, so only one directory is buffered at a time.

    A DICOS file whose header is incomplete or corrupt is a bag of its own.

    Args:
        files: Image paths, with those of each directory consecutive.
        layout: The view names, and the number of views that the model requires. Without names, nothing is grouped.
    """
    for directory, directory_files in groupby(files, os.path.dirname):
        bags_by_id: dict[str, Bag] = {}
        files_by_dicos_id: dict[bytes, list[str]] = {}
        for file in directory_files:
            header = read_candidate_header(file) if layout.names else None
            if header and not header.is_complete:
                yield Bag(None, [file], [])
            elif dicos_id := get_bag_id(header):
                files_by_dicos_id.setdefault(dicos_id, []).append(file)
            elif match := parse_bag_and_view(file, layout.names):
                bag_id, view_name = match
                bag = bags_by_id.setdefault(bag_id, Bag(bag_id, [], list(layout.names)))
                bag.files.append(file)
                bag.missing_views[:] = [name for name in bag.missing_views if name != view_name]
            elif layout.count > 1:
                expected_stems = ", ".join(f"ID_{name}" for name in layout.names)
                yield Bag(None, [file], [f"the model requires {layout.count} views, named {expected_stems}"])
            else:
                yield Bag(None, [file], [])
        yield from bags_by_id.values()
        for dicos_id, bag_files in files_by_dicos_id.items():
            bag_name = os.path.join(directory, format_bag_name(dicos_id))
            yield Bag(bag_name, bag_files, _describe_missing_views(bag_files, layout))


def _describe_missing_views(files: Sequence[str], layout: ViewLayout) -> list[str]:
    """Return `Bag.missing_views` for the files of one DICOS bag ID. A file with a view name implies all the names."""
    has_view_name = any(parse_bag_and_view(file, layout.names) for file in files)
    required_count = max(layout.count, len(layout.names) if has_view_name else 1)
    if required_count > 1 and (view_count := count_distinct_views(files, layout.names)) < required_count:
        return [f"{required_count} distinct images with its bag ID are required, and it has {view_count}"]
    return []


def count_distinct_views(sources: Iterable[object], view_names: Sequence[str]) -> int:
    """Count the paths and arrays in `sources`. Repeated objects, paths, view names and DICOS images count once."""
    object_ids = set()
    paths_by_key: dict[str, str] = {}
    for source in sources:
        if not isinstance(source, str | os.PathLike):
            object_ids.add(id(source))
        elif match := parse_bag_and_view(os.fspath(source), view_names):
            _, view_name = match
            paths_by_key[view_name] = os.fspath(source)
        else:
            paths_by_key[os.path.abspath(source)] = os.fspath(source)
    copy_count = count_copies(paths_by_key.values()) if len(paths_by_key) > 1 else 0
    return len(object_ids) + len(paths_by_key) - copy_count


def infer_view_layout(split: Split, view_names: Sequence[str]) -> ViewLayout:
    """Return the view layout of a training split. Its `count` is the minimum number of views of a complete bag."""
    view_counts = _count_views_by_bag(split)[~split.views.is_incomplete] if split.views else []
    return ViewLayout(names=list(view_names or DEFAULT_VIEW_NAMES), count=int(min(view_counts, default=1)))


def require_view_count(split: Split, view_count: int) -> Split:
    """Return `split` with every bag of fewer than `view_count` views marked as incomplete."""
    if view_count == 1:
        return split
    views = split.views or BagGrouping(split.get_bag_indices(), PackedStrings(split.files), np.zeros(len(split), bool))
    has_too_few_views = _count_views_by_bag(split) < view_count
    return replace(split, views=views._replace(is_incomplete=views.is_incomplete | has_too_few_views))


def _count_views_by_bag(split: Split) -> np.ndarray:
    """Return the number of images of each bag of `split`, without copies of DICOS images."""
    view_counts = np.bincount(split.get_bag_indices())
    if not all(map(has_non_dicos_suffix, split.files)):
        for bag_index, image_indices in enumerate(group_indices_by_bag(split)):
            if len(image_indices) > 1:
                view_counts[bag_index] -= count_copies(map(split.get_image_path, image_indices))
    return view_counts


def group_indices_by_bag(split: Split) -> list[np.ndarray]:
    """Return the image indices of each bag of `split`, in the order of the bag indices."""
    bag_indices = split.get_bag_indices()
    bag_end_offsets = np.bincount(bag_indices).cumsum()
    return np.split(np.argsort(bag_indices, kind="stable"), bag_end_offsets[:-1])


def build_bag(split: Split, image_indices: np.ndarray) -> Bag:
    """Return the bag of `image_indices`, which is one element of `group_indices_by_bag(split)`."""
    files = [split.get_image_path(index) for index in image_indices]
    if split.views is None:
        return Bag(None, files, [])
    bag_index = split.views.bag_indices[image_indices[0]]
    bag_id = split.views.bag_ids[bag_index]
    is_ungrouped = bag_id == split.files[image_indices[0]]
    missing_views = ["its image is not in the split"] if split.views.is_incomplete[bag_index] else []
    return Bag(None if is_ungrouped else bag_id, files, missing_views)
