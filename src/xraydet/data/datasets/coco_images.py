"""Locating the image that each `file_name` of a COCO annotation file refers to."""

import logging
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from xraydet.data.directories import SPLIT_ALIASES, walk_files
from xraydet.data.identity import ImageResolver, format_candidates, normalize_reference
from xraydet.data.images import IMAGE_SUFFIXES
from xraydet.data.records import Problem, Record

MAX_SAMPLED_IMAGES = 20
CONTAINER_NAMES = ("images", "data")
"""The image directory of CVAT and Label Studio, and that of FiftyOne."""
LABEL_DIRECTORY_NAMES = ("annotations", "labels")

log = logging.getLogger(__name__)


def locate_images(records_by_path: Mapping[Path, Sequence[Record]], root: Path) -> dict[Path, list[Record]]:
    """Return the records of each annotation file, with `Record.image` changed from a `file_name` to a path.

    A `file_name` is relative to the file's image directory. If it has stale directories or is a URL, the image is
    searched for by its name. A record gets a blocking problem if that search has no single safe result.

    Args:
        records_by_path: The records of each annotation file.
        root: The directory of the dataset.
    """
    located_records: dict[Path, list[Record]] = {}
    searches: list[tuple[Path, int, str]] = []  # annotation file, record index, image that was found
    index_images = cache(_ImageIndex)
    for path, records in records_by_path.items():
        references = [normalize_reference(record.image) for record in records]
        image_directory = _find_image_directory(references, path, root)
        search_directory = image_directory or _find_search_directory(path, root)
        located_records[path] = []
        for index, (record, reference) in enumerate(zip(records, references, strict=True)):
            image = os.path.normpath(os.path.join(search_directory, reference))
            if not ((image_directory or os.path.isabs(reference)) and os.path.isfile(image)):
                candidates = index_images(search_directory).find_paths(record.image)
                expected_directory = os.path.dirname(image) if image_directory else None
                if len(candidates) == 1 and _is_safe_match(record.image, candidates[0], expected_directory):
                    searches.append((path, index, candidates[0]))
                elif candidates:
                    cause = "matches several images" if len(candidates) > 1 else "matches no image. A similar one is"
                    record = _add_problem(record, record.image, f"{cause}: {format_candidates(candidates)}")
            located_records[path].append(record._replace(image=image))
    if searches:
        _apply_searches(searches, records_by_path, located_records)
    return located_records


class _ImageIndex:
    """The image files in and below `directory`."""

    def __init__(self, directory: Path) -> None:
        self._paths = list(walk_files(directory, IMAGE_SUFFIXES))
        # With relative paths, `old/a.png` would match `a.png` better than `new/a.png`, instead of being ambiguous.
        self._resolver = ImageResolver([_normalize_path(os.path.abspath(path)) for path in self._paths])

    def find_paths(self, file_name: str) -> list[str]:
        return [self._paths[index] for index in self._resolver.find_indices(_strip_url(file_name))]


def _strip_url(file_name: str) -> str:
    """Return the path in a URL, or in Label Studio's `/data/local-files/?d=PATH`. Other values are only normalized."""
    if "?d=" in file_name:
        file_name = unquote(file_name.partition("?d=")[2])
    elif re.match(r"[\w-]+://[^\[\]]+$", file_name, re.ASCII):
        file_name = unquote(urlsplit(file_name).path)
    return _normalize_path(file_name)


def _normalize_path(path: str) -> str:
    return unicodedata.normalize("NFC", normalize_reference(path))  # macOS decomposes accented letters in file names.


def _is_safe_match(file_name: str, path: str, expected_directory: str | None) -> bool:
    """Return whether the last component of `file_name` is the name or the stem of `path`, ignoring letter case.

    If `expected_directory` exists, the directories in `file_name` are not stale, and `path` must be in it.
    """
    if expected_directory and os.path.isdir(expected_directory) and os.path.dirname(path) != expected_directory:
        return False
    name = _normalize_path(os.path.basename(path)).casefold()
    return posixpath.basename(_strip_url(file_name)).casefold() in (name, os.path.splitext(name)[0])


def _add_problem(record: Record, file_name: str, cause: str) -> Record:
    problem = Problem(str(record.label_file), f"The file_name '{file_name}' {cause}. Correct it, or move the image.")
    return record._replace(problems=[*record.problems, problem])


def _apply_searches(
    searches: Sequence[tuple[Path, int, str]],
    original_records: Mapping[Path, Sequence[Record]],
    located_records: Mapping[Path, list[Record]],
) -> None:
    """Assign each image that a search found to its record, unless another `file_name` also refers to that image."""
    exact_images = {record.image for records in located_records.values() for record in records}
    references_by_image: dict[str, set[str]] = {}
    for path, index, image in searches:
        references_by_image.setdefault(image, set()).add(normalize_reference(original_records[path][index].image))
    examples = []
    for path, index, image in searches:
        file_name = original_records[path][index].image
        record = located_records[path][index]
        if (image in exact_images and image != record.image) or len(references_by_image[image]) > 1:
            cause = f"matches only {image}, which another entry of `images` also refers to"
            located_records[path][index] = _add_problem(record, file_name, cause)
        else:
            located_records[path][index] = record._replace(image=image)
            examples.append((file_name, image))
    if examples:
        log.info("%d images were found by a search for their names, such as '%s' at %s.", len(examples), *examples[0])


def _list_directory_names(path: Path) -> list[str]:
    """Return the names that the image directory of the annotation file at `path` may have, the most specific first."""
    stem = path.stem.removeprefix("instances_")
    names = [stem, *reversed(stem.split("_"))]
    splits = {SPLIT_ALIASES.get(name.casefold()) for name in names}
    names += [alias for alias, split in SPLIT_ALIASES.items() if split in splits]
    return [name for name in dict.fromkeys(names) if name and name.casefold() not in LABEL_DIRECTORY_NAMES]


def _list_parent_directories(path: Path, root: Path) -> list[Path]:
    """Return the directories from that of the annotation file at `path` up to `root`."""
    return [parent for parent in path.parents if parent.is_relative_to(root)]


def _iterate_directory_groups(path: Path, root: Path) -> Iterator[list[Path]]:
    """Yield groups of equally conventional image directories, the most specific group first."""
    names = _list_directory_names(path)
    outer_parents = [root.parent] if path.parent == root and not _has_images(root) else []
    for parents in (_list_parent_directories(path, root), outer_parents):
        for parent in parents:
            for name in names:
                yield [parent / name, *(parent / name / container for container in CONTAINER_NAMES)]
                yield [parent / container / name for container in CONTAINER_NAMES]
        for parent in parents:
            yield [parent, *(parent / container for container in CONTAINER_NAMES)]


def _find_image_directory(references: Sequence[str], path: Path, root: Path) -> Path | None:
    """Return the conventional directory to which `references` are relative, or None if there is no single one."""
    references = [reference for reference in references if not os.path.isabs(reference)]
    sample = references[:: len(references) // MAX_SAMPLED_IMAGES + 1]
    for group in _iterate_directory_groups(path, root):
        counts = {
            directory: sum(os.path.isfile(directory / reference) for reference in sample)
            for directory in group
            if directory.is_dir()
        }
        if max_count := max(counts.values(), default=0):
            first, *others = (directory for directory, count in counts.items() if count == max_count)
            is_ambiguous = first != group[0] and not all(map(first.samefile, others))
            return None if is_ambiguous else first
    return None


def _find_search_directory(path: Path, root: Path) -> Path:
    """Return the most specific directory that has images: one named after the file at `path`, or a parent of it."""
    parents = _list_parent_directories(path, root)
    named_directories = [
        parent / container / name
        for parent in parents
        for name in _list_directory_names(path)
        for container in ("", *CONTAINER_NAMES)
    ]
    for directory in (*named_directories, *parents):
        if _has_images(directory):
            return directory
    return path.parent


def _has_images(directory: Path) -> bool:
    return directory.is_dir() and any(walk_files(directory, IMAGE_SUFFIXES))
