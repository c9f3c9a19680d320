"""The splits of a Pascal VOC dataset, from the lists in each `ImageSets/Main` or from directory names."""

import os
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

from xraydet.data.datasets.sample_lists import EMPTY_LIST_MESSAGE, SampleLists
from xraydet.data.datasets.samples import Sample
from xraydet.data.directories import SPLIT_ALIASES, find_path, get_stem, infer_split_from_path
from xraydet.data.identity import format_candidates
from xraydet.data.records import SPLIT_NAMES, Problem

LIST_ALIASES = SPLIT_ALIASES | {"trainval": "trainval"}
SPLIT_WORD_PATTERN = re.compile(r"train|test|(?<![a-z])e?val", re.IGNORECASE)


def find_nearest_directory(path: str, directories: Container[str]) -> str | None:
    """Return the deepest of `directories` that contains `path`, or None."""
    while (parent := os.path.dirname(path)) != path:
        if parent in directories:
            return parent
        path = parent
    return None


def assign_voc_splits(
    root: Path, samples: Sequence[Sample], text_files: Sequence[str], problems: list[Problem]
) -> list[tuple[Sample, str | None]]:
    """Return (sample, split) for each split of each sample that is used. The split is None if the files state none.

    Args:
        root: The dataset directory. It may contain several directories that have lists, such as `VOC2007`.
        samples: All samples in `root`.
        text_files: The paths of all `.txt` files in `root`.
        problems: Receives the problems of the lists, and a warning for each sample that they omit.
    """
    lists_by_directory = _group_lists_by_directory(root, samples, text_files)
    samples_by_directory = defaultdict(list)
    for sample in samples:
        samples_by_directory[find_nearest_directory(sample.path, lists_by_directory)].append(sample)

    assignments: list[tuple[Sample, str | None]] = [(sample, None) for sample in samples_by_directory[None]]
    for directory, list_paths in lists_by_directory.items():
        listed = list(_apply_lists(Path(directory), list_paths, samples_by_directory[directory], problems))
        is_test_directory = infer_split_from_path(str(list_paths[0]), root) == "test"
        if is_test_directory and any(split == "train" for _, split in listed):
            message = "The lists assign images to train, but lie in a directory named test. Rename one or the other."
            problems.append(Problem(str(list_paths[0].parent), message))
        assignments += listed
    has_split_lists = any(split for _, split in assignments)
    assignments = [(sample, split or infer_split_from_path(sample.path, root)) for sample, split in assignments]

    unassigned_paths = [sample.path for sample, split in assignments if split is None]
    if has_split_lists:
        message = "The file is in no split list, although the dataset has such lists, and is skipped."
        problems += [Problem(path, message, blocking=False) for path in unassigned_paths]
        return [(sample, split) for sample, split in assignments if split]
    if 0 < len(unassigned_paths) < len(assignments):
        message = (
            f"{len(unassigned_paths):,} images are outside the train, val and test directories, and are distributed "
            f"over all splits: {format_candidates(unassigned_paths)}. Move them into one of those directories."
        )
        problems.append(Problem(str(root), message, blocking=False))
    return assignments


def _group_lists_by_directory(
    root: Path, samples: Sequence[Sample], text_files: Sequence[str]
) -> dict[str, list[Path]]:
    """Map each directory to its lists: those in `ImageSets/Main`, or else in `ImageSets`, or else in itself."""
    # `test.txt` next to `test.jpg` is that image's label file in another format.
    sample_bases = {
        os.path.splitext(path)[0] for sample in samples for path in (sample.path, sample.label_file) if path
    }
    lists_by_location: dict[tuple[int, str], list[Path]] = defaultdict(list)  # by priority and directory
    for file in text_files:
        parent = os.path.dirname(file)
        grandparent, parent_name = os.path.split(parent)
        if parent_name.casefold() == "main" and grandparent == str(root):
            lists_by_location[1, grandparent].append(Path(file))
        elif parent_name.casefold() == "main" and os.path.basename(grandparent).casefold() == "imagesets":
            lists_by_location[2, os.path.dirname(grandparent)].append(Path(file))
        elif parent_name.casefold() == "imagesets":
            lists_by_location[1, grandparent].append(Path(file))
        elif (
            get_stem(file).casefold() in LIST_ALIASES
            and os.path.splitext(file)[0] not in sample_bases
            and (parent == str(root) or find_path(Path(parent), "Annotations", "JPEGImages"))
        ):
            lists_by_location[0, parent].append(Path(file))
    return {directory: list_paths for (_, directory), list_paths in sorted(lists_by_location.items())}


def _apply_lists(
    directory: Path, list_paths: Sequence[Path], samples: Sequence[Sample], problems: list[Problem]
) -> Iterator[tuple[Sample, str | None]]:
    """Yield (sample, split) for the `samples` of one directory. The split is None if no list is named after one."""
    reader = SampleLists(directory, samples, find_path(directory, "JPEGImages") or directory, problems)
    split_lists = {path: split for path in list_paths if (split := LIST_ALIASES.get(path.stem.casefold()))}
    stated_splits = set(split_lists.values())
    other_lists = []
    for path in list_paths:
        if path in split_lists:
            continue
        # A list for one class, such as `knife_train.txt`, has all images of the split, each with a flag.
        split = LIST_ALIASES.get(path.stem.rpartition("_")[2].casefold())
        if not reader.has_class_flags(path):
            other_lists.append(path)
        elif split and split not in stated_splits:
            split_lists[path] = split

    samples_by_split: dict[str, dict[str, Sample]] = {split: {} for split in (*SPLIT_NAMES, "trainval")}
    samples_by_list = reader.read_lists(split_lists)
    for path, listed_samples in samples_by_list.items():
        samples_by_split[split_lists[path]] |= {sample.path: sample for sample in listed_samples}
    _distribute_trainval(samples_by_split)
    assigned_paths = {path for split in SPLIT_NAMES for path in samples_by_split[split]}
    has_splits = bool(stated_splits or assigned_paths)
    unassigned_samples = {sample.path: sample for sample in samples if sample.path not in assigned_paths}
    for path, listed_samples in samples_by_list.items():
        # CVAT writes empty lists for classes, and an empty list is harmless if no image is left for it.
        if unassigned_samples and not listed_samples and path.stem.casefold() in SPLIT_ALIASES:
            problems.append(Problem(str(path), EMPTY_LIST_MESSAGE))

    for path, listed_samples in reader.read_lists(other_lists if unassigned_samples else ()).items():
        if SPLIT_WORD_PATTERN.search(path.stem) and any(sample.path in unassigned_samples for sample in listed_samples):
            message = (
                "The list has images that are in no split, and its name does not denote one. "
                "Rename it to train.txt, val.txt or test.txt, or remove it."
            )
            problems.append(Problem(str(path), message))
        elif not has_splits and any(sample.path in unassigned_samples for sample in listed_samples):
            # CVAT's `default.txt` states no split, but it tells which images must exist.
            yield from ((sample, None) for sample in listed_samples if sample.path not in unassigned_samples)

    for split in SPLIT_NAMES:
        yield from ((sample, split) for sample in samples_by_split[split].values())
    if not has_splits:
        yield from ((sample, None) for sample in unassigned_samples.values())
        return
    message = f"The file is not listed for train, val or test in {list_paths[0].parent}, and is skipped."
    for sample_path in samples_by_split["trainval"] | unassigned_samples:
        problems.append(Problem(sample_path, message, blocking=False))


def _distribute_trainval(samples_by_split: dict[str, dict[str, Sample]]) -> None:
    """Move the samples that are only in "trainval" to train, or else to val, if that split is empty."""
    train_samples = samples_by_split["train"]
    val_samples = samples_by_split["val"]
    remaining_samples = {
        path: sample
        for path, sample in samples_by_split["trainval"].items()
        if path not in train_samples and path not in val_samples
    }
    if train_samples and val_samples:
        samples_by_split["trainval"] = remaining_samples
    else:
        samples_by_split["val" if train_samples else "train"] = remaining_samples
        samples_by_split["trainval"] = {}
