"""Matching of label files to images, for formats that name a label file after its image but fix no directories."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from xraydet.data.directories import SPLIT_ALIASES, get_stem
from xraydet.data.identity import format_candidates
from xraydet.data.records import Problem

LAYOUT_DIRECTORY_PATTERN = re.compile(
    r"(jpeg|png)?images?|labels|annotations?|(train|test)_(image|annotation)", re.IGNORECASE
)
"""Matches the names of the directories that only separate images from label files."""

_Directories = tuple[str, ...]


class Sample(NamedTuple):
    """An image and its label file. Either may be missing.

    Attributes:
        image_path: None if no image matches the label file.
        label_file: None if no label file matches the image.
        problems: A blocking problem if the match is not one-to-one. `label_file` is then one of the candidates.
    """

    image_path: str | None
    label_file: str | None
    problems: tuple[Problem, ...] = ()

    @property
    def path(self) -> str:
        """The path of the image, or else that of the label file."""
        return self.image_path or self.label_file or ""


def remove_layout_directories(directory_names: Iterable[str]) -> _Directories:
    """Return `directory_names` without those that match `LAYOUT_DIRECTORY_PATTERN`."""
    return tuple(name for name in directory_names if not LAYOUT_DIRECTORY_PATTERN.fullmatch(name))


def match_samples(
    root: os.PathLike[str],
    image_paths: Sequence[str],
    label_files: Sequence[str],
    get_label_stem: Callable[[str], str] = get_stem,
) -> list[Sample]:
    """Return one sample for each image, followed by one for each label file that matches no image.

    A label file matches the images with its stem in the first of these locations that has any:

    1. Its own directory.
    2. A directory with the same path, apart from names such as `JPEGImages` and `Annotations`.
    3. A directory whose path differs in one name, such as `scans/day1` for `xml/day1`.
    4. Any directory that `_can_match` allows.

    The last two apply only to images that have no label file yet, and only if the label file's directory has no images.

    Args:
        root: The directory that contains all files.
        image_paths: The paths of the images, as from `walk_files`.
        label_files: The paths of the label files, likewise.
        get_label_stem: Takes the path of an image, and returns the stem of its label file.
    """
    directories = _split_relative_directories(root, [*image_paths, *label_files])
    image_directories = {directories[path] for path in image_paths}
    images_by_label: dict[str, list[str]] = {}
    labels_by_image: dict[str, list[str]] = defaultdict(list)
    for list_keys, is_exact in (
        (lambda names: [names], True),
        (lambda names: [remove_layout_directories(names)], True),
        (lambda names: [(names[:index], names[index + 1 :]) for index in range(len(names))], False),
        (lambda names: [()], False),
    ):
        keys_by_directories: dict[_Directories, Sequence[Hashable]] = {
            names: list_keys(names) for names in set(directories.values())
        }
        images_by_key = defaultdict(list)
        for path in image_paths:
            if is_exact or path not in labels_by_image:
                for key in keys_by_directories[directories[path]]:
                    images_by_key[key, get_label_stem(path)].append(path)
        for label_file in label_files:
            names = directories[label_file]
            if label_file in images_by_label or (not is_exact and names in image_directories):
                continue
            stem = get_stem(label_file)
            paths = (path for key in keys_by_directories[names] for path in images_by_key.get((key, stem), ()))
            if matches := [path for path in paths if is_exact or _can_match(directories[path], names)]:
                images_by_label[label_file] = matches
                for path in matches:
                    labels_by_image[path].append(label_file)
    samples = list(_iterate_image_samples(image_paths, labels_by_image, images_by_label))
    return samples + [Sample(None, label_file) for label_file in label_files if label_file not in images_by_label]


def _split_relative_directories(root: os.PathLike[str], paths: Sequence[str]) -> dict[str, _Directories]:
    """Map each of `paths` to the names of the directories between `root` and it."""
    names_by_directory = {
        directory: tuple(name for name in os.path.relpath(directory, root).split(os.sep) if name != os.curdir)
        for directory in set(map(os.path.dirname, paths))
    }
    return {path: names_by_directory[os.path.dirname(path)] for path in paths}


def _can_match(image_directories: _Directories, label_directories: _Directories) -> bool:
    """Return False for directories of different splits, and for cases such as `JPEGImages/a` and `Annotations/b`."""
    all_names = (*image_directories, *label_directories)
    if len({SPLIT_ALIASES.get(name.casefold()) for name in all_names} - {None}) > 1:
        return False
    image_names = remove_layout_directories(image_directories)
    label_names = remove_layout_directories(label_directories)
    if image_names == image_directories or label_names == label_directories:
        return True
    return all(image_name == label_name for image_name, label_name in zip(image_names, label_names, strict=False))


def _iterate_image_samples(
    image_paths: Sequence[str], labels_by_image: dict[str, list[str]], images_by_label: dict[str, list[str]]
) -> Iterator[Sample]:
    for image_path in image_paths:
        label_files = labels_by_image.get(image_path)
        if not label_files:
            yield Sample(image_path, None)
        elif len(candidates := images_by_label[label_files[0]]) > 1:
            yield Sample(image_path, label_files[0], (build_shared_label_problem(label_files[0], candidates),))
        elif len(label_files) > 1:
            message = f"The image matches several label files: {format_candidates(label_files)}. Keep one of them."
            yield Sample(image_path, label_files[0], (Problem(image_path, message),))
        else:
            yield Sample(image_path, label_files[0])


def build_shared_label_problem(label_file: str, image_paths: Sequence[str]) -> Problem:
    """Return the blocking problem for a label file that matches all of `image_paths`."""
    message = (
        f"The label file matches several images: {format_candidates(image_paths)}. "
        "Give each image a stem and a label file of its own, or remove the others."
    )
    return Problem(label_file, message)
