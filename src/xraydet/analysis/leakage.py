"""The near-duplicates between the splits of a dataset, as pairs, problems and an image grid."""

from collections.abc import Sequence
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from xraydet.data import Problem, Split
from xraydet.data.images import read_image, write_image
from xraydet.data.near_duplicates import group_thumbnails
from xraydet.data.thumbnails import load_thumbnails
from xraydet.drawing import make_image_grid

MAX_PAIRS_PER_IMAGE = 50
"""Above this mean, each image of a group is paired only with the first in the other split, so the list is linear."""
MAX_PROBLEMS_PER_SPLIT_PAIR = 10
MAX_DRAWN_PAIRS = 12


class SplitImage(NamedTuple):
    """An image, and the split that contains it."""

    split_name: str
    path: str


class Leakage(NamedTuple):
    """The result of `find_leakage`.

    Attributes:
        pairs: The paths of each two images of a group that are in different splits, in the order of the splits.
        examples: One pair for each group and each two splits.
        problems: The decoding errors, and a bounded number of warnings about the near-duplicates.
    """

    pairs: list[list[str]]
    examples: list[tuple[SplitImage, SplitImage]]
    problems: list[Problem]


def find_leakage(splits: Sequence[Split], white_level: int | None) -> Leakage:
    """Decode every image of `splits`, and find the groups of near-duplicates that lie in several of them."""
    image_paths = [split.get_image_path(index) for split in splits for index in range(len(split))]
    thumbnails = load_thumbnails(image_paths, white_level)
    group_indices = group_thumbnails(thumbnails.pixels)
    split_indices = np.repeat(np.arange(len(splits)), [len(split) for split in splits])
    paths_by_group: list[dict[int, list[str]]] = [{} for _ in splits]
    for index in np.flatnonzero(np.bincount(group_indices)[group_indices] > 1):
        paths_by_group[split_indices[index]].setdefault(group_indices[index], []).append(image_paths[index])

    leakage = Leakage([], [], [Problem.from_error(error) for error in thumbnails.errors.values()])
    for (reference_split, references), (query_split, queries) in combinations(
        zip(splits, paths_by_group, strict=True), 2
    ):
        shared_groups = [(references[group], paths) for group, paths in queries.items() if group in references]
        if shared_groups:
            _add_shared_groups(leakage, reference_split, query_split, shared_groups)
    return leakage


def write_pair_grid(path: Path, pairs: Sequence[tuple[SplitImage, SplitImage]], white_level: int | None) -> None:
    """Draw up to `MAX_DRAWN_PAIRS` evenly spaced pairs, each side by side. Without pairs, no file is written."""
    if not pairs:
        return
    pair_indices = np.linspace(0, len(pairs) - 1, min(len(pairs), MAX_DRAWN_PAIRS), dtype=int)
    members = [member for index in pair_indices for member in pairs[index]]
    images = [read_image(member.path, white_level) for member in members]
    captions = [f"{member.split_name}: {Path(member.path).name}" for member in members]
    write_image(path, make_image_grid(images, captions, max_columns=4))


def _add_shared_groups(
    leakage: Leakage, reference_split: Split, query_split: Split, groups: Sequence[tuple[list[str], list[str]]]
) -> None:
    """Extend `leakage` by `groups`, each of which has its paths in `reference_split` and those in `query_split`."""
    image_problems = []
    for reference_paths, query_paths in groups:
        first_reference = SplitImage(reference_split.name, reference_paths[0])
        leakage.examples.append((first_reference, SplitImage(query_split.name, query_paths[0])))
        message = (
            f"This {query_split.name} image is a near-duplicate of {reference_paths[0]}, "
            f"which is in {reference_split.name}."
        )
        image_problems += [Problem(path, message, blocking=False) for path in query_paths]
        image_count = len(reference_paths) + len(query_paths)
        if len(reference_paths) * len(query_paths) <= MAX_PAIRS_PER_IMAGE * image_count:
            leakage.pairs.extend(map(list, product(reference_paths, query_paths)))
            continue
        leakage.pairs.extend([reference_paths[0], path] for path in query_paths)
        leakage.pairs.extend([path, query_paths[0]] for path in reference_paths[1:])
        message = (
            f"Its group has {image_count:,} near-duplicates in {reference_split.name} and {query_split.name}. "
            "near_duplicates in audit.json pairs each of them only with the first in the other split."
        )
        leakage.problems.append(Problem(reference_paths[0], message, blocking=False))

    if len(image_problems) > MAX_PROBLEMS_PER_SPLIT_PAIR:
        summary = (
            f"{len(image_problems):,} of {len(query_split):,} {query_split.name} scans have a near-duplicate in "
            f"{reference_split.name}. near_duplicates in audit.json lists the pairs."
        )
        # The totals come first, since the log shows only the first problems.
        leakage.problems.insert(0, Problem(query_split.root_directory, summary, blocking=False))
    leakage.problems.extend(image_problems[:MAX_PROBLEMS_PER_SPLIT_PAIR])
