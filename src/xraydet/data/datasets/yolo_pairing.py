"""Matching of images to their text label files by mirrored path."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from xraydet.data.datasets.labels import MAX_LABEL_BYTES, may_contain_annotations
from xraydet.data.directories import SPLIT_ALIASES, get_stem
from xraydet.data.identity import format_candidates
from xraydet.data.images import IMAGE_SUFFIXES
from xraydet.data.records import Problem
from xraydet.errors import FileError
from xraydet.files import read_bytes

IMAGE_DIRECTORY_NAMES = ("images", "Images", "IMAGES", "JPEGImages", "JPEGImage")
LABEL_DIRECTORY_NAMES = ("labels", "Labels", "LABELS")
ANY_IMAGE_SUFFIXES = IMAGE_SUFFIXES | frozenset(
    ".avif .dng .gif .heic .heif .jfif .jp2 .jxl .mpo .pfm .pgm .ppm .webp".split()  # noqa: SIM905
)
"""Includes types that cannot be decoded, so that validation reports such images instead of the reader omitting them."""

_Components = tuple[str, ...]


class Pairing(NamedTuple):
    """The result of `pair_label_files`.

    Attributes:
        label_files: The label file of each image that has exactly one, and shares it with no other image.
        problems: The blocking problem of each image whose label file is ambiguous or misplaced.
        orphan_label_files: The label files whose image does not exist.
        unused_label_files: The label files whose image exists, but is not among those to pair.
    """

    label_files: dict[str, str]
    problems: dict[str, Problem]
    orphan_label_files: list[str]
    unused_label_files: list[str]


class DirectoryCache:
    """Looks up images and label files, and lists each directory only once."""

    def __init__(self) -> None:
        self._names: dict[str, frozenset[str]] = {}
        self._names_by_stem: dict[tuple[str, frozenset[str]], dict[str, tuple[str, ...]]] = {}
        self._image_directories: dict[str, list[str]] = {}
        self._label_directories: dict[str, list[str]] = {}

    def list_names(self, directory: str) -> frozenset[str]:
        """Return the names in `directory`, or none if it does not exist. Raise FileError if it cannot be read."""
        if directory not in self._names:
            try:
                self._names[directory] = frozenset(os.listdir(directory or "."))
            except (FileNotFoundError, NotADirectoryError, ValueError):
                self._names[directory] = frozenset()
            except OSError as error:
                raise FileError(directory, f"The directory cannot be read: {error.strerror}.") from None
        return self._names[directory]

    def index_names(self, directory: str, suffixes: frozenset[str]) -> dict[str, tuple[str, ...]]:
        """Map stems to the sorted names of the files in `directory` that have one of the lower-case `suffixes`."""
        if (directory, suffixes) not in self._names_by_stem:
            names_by_stem: dict[str, tuple[str, ...]] = {}
            endings = tuple(suffixes)
            for name in self.list_names(directory):
                if name.lower().endswith(endings) and not name.startswith("."):
                    stem = name.rpartition(".")[0]
                    names_by_stem[stem] = tuple(sorted((*names_by_stem.get(stem, ()), name)))
            self._names_by_stem[directory, suffixes] = names_by_stem
        return self._names_by_stem[directory, suffixes]

    def list_label_directories(self, image_directory: str) -> list[str]:
        """Return the directory that mirrors `image_directory` under `labels`, if any, and `image_directory`."""
        if image_directory not in self._label_directories:
            mirror = _find_mirror(image_directory, IMAGE_DIRECTORY_NAMES, LABEL_DIRECTORY_NAMES)
            self._label_directories[image_directory] = [mirror, image_directory] if mirror else [image_directory]
        return self._label_directories[image_directory]

    def list_image_directories(self, label_directory: str) -> list[str]:
        """Return the directory that mirrors `label_directory` under `images`, if any, and `label_directory`."""
        if label_directory not in self._image_directories:
            mirror = _find_mirror(label_directory, LABEL_DIRECTORY_NAMES, IMAGE_DIRECTORY_NAMES)
            self._image_directories[label_directory] = [mirror, label_directory] if mirror else [label_directory]
        return self._image_directories[label_directory]

    def find_images(self, label_file: str) -> list[str]:
        """Return the images that are next to `label_file` or at its mirrored path."""
        stem = get_stem(label_file)
        return [
            os.path.join(directory, name)
            for directory in self.list_image_directories(os.path.dirname(label_file))
            for name in self.index_names(directory, ANY_IMAGE_SUFFIXES).get(stem, ())
        ]

    def has_images(self, label_directory: str) -> bool:
        """Return whether `label_directory`, or the directory that it mirrors, directly contains an image."""
        directories = self.list_image_directories(label_directory)
        return any(self.index_names(directory, ANY_IMAGE_SUFFIXES) for directory in directories)


def _find_mirror(directory: str, old_names: Sequence[str], new_names: Sequence[str]) -> str | None:
    """Replace the last of `old_names` in `directory` for which one of `new_names` gives an existing directory."""
    parts = Path(directory).parts
    old_keys = {name.casefold() for name in old_names}
    for index in reversed(range(len(parts))):
        if parts[index].casefold() in old_keys:
            for name in new_names:
                mirror = os.path.join(*parts[:index], name, *parts[index + 1 :])
                if os.path.isdir(mirror):
                    return mirror
    return None


def normalize_stem(path: str) -> str:
    """Return a key that is equal for `a.png` and its misnamed label files, such as `A.txt` and `a.png.txt`."""
    stem = unicodedata.normalize("NFC", get_stem(path)).casefold().strip()
    return get_stem(stem) if stem[stem.rfind(".") :] in ANY_IMAGE_SUFFIXES else stem


def pair_label_files(
    image_paths: Collection[str], text_files: Iterable[str], cache: DirectoryCache, *, is_complete: bool
) -> Pairing:
    """Find the label file of each image: the `.txt` file next to it, or at its path with `labels` for `images`.

    Args:
        image_paths: The distinct images of the dataset.
        text_files: The text files among which label files without an image are searched for.
        cache: Lists the directories.
        is_complete: Whether `image_paths` has all images under the dataset's root. Only then can a label directory
            with another name be matched, as LabelImg's save directory.
    """
    candidates_by_image = _find_mirrored_label_files(image_paths, cache)
    paired_files = {path for candidates in candidates_by_image.values() for path in candidates}
    orphan_files = []
    unused_files = []
    for path in text_files:
        if path in paired_files:
            continue
        if cache.find_images(path):
            unused_files.append(path)
        elif _is_label_file(path):
            orphan_files.append(path)
    if is_complete and orphan_files:
        separate_candidates = _find_separate_label_files(image_paths, candidates_by_image, orphan_files, cache)
        candidates_by_image |= separate_candidates
        paired_files = {path for candidates in separate_candidates.values() for path in candidates}
        orphan_files = [path for path in orphan_files if path not in paired_files]

    label_files, problems = _select_unique_label_files(candidates_by_image)
    unlabeled_images = [path for path in image_paths if path not in candidates_by_image]
    problems |= _describe_misplaced_label_files(unlabeled_images, orphan_files)
    problems |= _describe_xml_label_files(unlabeled_images, cache)
    return Pairing(label_files, problems, orphan_files, unused_files)


def _find_mirrored_label_files(image_paths: Iterable[str], cache: DirectoryCache) -> dict[str, list[str]]:
    candidates_by_image = {}
    for image_path, paths in _iterate_mirrored_files(image_paths, ".txt", cache):
        # For an image named `classes`, the file is the class list unless it has annotations.
        if paths[0].lower().endswith(f"{os.sep}classes.txt"):
            paths = [path for path in paths if may_contain_annotations(path, if_empty=True)]
        if paths:
            candidates_by_image[image_path] = paths
    return candidates_by_image


def _iterate_mirrored_files(
    image_paths: Iterable[str], suffix: str, cache: DirectoryCache
) -> Iterator[tuple[str, list[str]]]:
    """Yield each image whose label directories have files with its stem and `suffix`, and those files."""
    suffixes = frozenset({suffix})
    indices_by_directory: dict[str, list[tuple[str, dict[str, tuple[str, ...]]]]] = {}
    for image_path in image_paths:
        image_directory, _, image_name = image_path.rpartition(os.sep)
        if image_directory not in indices_by_directory:
            indices_by_directory[image_directory] = [
                (os.path.join(directory, ""), names_by_stem)
                for directory in cache.list_label_directories(image_directory)
                if (names_by_stem := cache.index_names(directory, suffixes))
            ]
        indices = indices_by_directory[image_directory]
        if not indices:
            continue
        stem = image_name.rpartition(".")[0]
        if paths := [prefix + name for prefix, names_by_stem in indices for name in names_by_stem.get(stem, ())]:
            yield image_path, paths


def _is_label_file(path: str) -> bool:
    """Return whether a text file without an image is a label file, and not a list, a class file or a README."""
    stem = get_stem(path).casefold()
    if stem.partition(".")[0] == "readme":
        return False
    if stem in ("classes", "images", *SPLIT_ALIASES):
        return may_contain_annotations(path, if_unreadable=False)
    return may_contain_annotations(path, if_empty=True)


def _find_separate_label_files(
    image_paths: Collection[str], paired_images: Collection[str], orphan_files: Iterable[str], cache: DirectoryCache
) -> dict[str, list[str]]:
    """Match the image directories that have no label files to the label directories that have no images.

    The label directory may have any name, and may omit trailing subdirectories: `scans/day1/a.png` matches
    `txt/day1/a.txt` and `txt/a.txt`, but not `txt/day2/a.txt`.
    """
    files_by_key: dict[tuple[_Components, _Components], dict[str, list[str]]] = defaultdict(dict)
    for path in orphan_files:
        directory = os.path.dirname(path)
        if cache.has_images(directory):
            continue
        parts = tuple(directory.split(os.sep))
        for index, name in enumerate(parts):
            if name.casefold() not in SPLIT_ALIASES:
                files_by_key[parts[:index], parts[index + 1 :]].setdefault(get_stem(path), []).append(path)

    labeled_directories = {os.path.dirname(path) for path in paired_images}
    indices_by_directory: dict[str, list[dict[str, list[str]]]] = {}
    candidates_by_image = {}
    for image_path in image_paths:
        directory = os.path.dirname(image_path)
        if directory in labeled_directories:
            continue
        if directory not in indices_by_directory:
            keys = list_separate_directory_keys(directory)
            indices_by_directory[directory] = [files_by_key[key] for key in keys if key in files_by_key]
        stem = get_stem(image_path)
        candidates = {path for index in indices_by_directory[directory] for path in index.get(stem, ())[:2]}
        if candidates:
            candidates_by_image[image_path] = sorted(candidates)
    return candidates_by_image


def list_separate_directory_keys(image_directory: str) -> set[tuple[_Components, _Components]]:
    """Return the path components before and after the name of each possible label directory of `image_directory`."""
    parts = tuple(image_directory.split(os.sep))
    return {
        (parts[:index], parts[start:end])
        for index in range(len(parts) + 1)
        for start in (index, index + 1)
        for end in range(start, max(start, len(parts)) + 1)
    }


def _select_unique_label_files(candidates_by_image: dict[str, list[str]]) -> tuple[dict[str, str], dict[str, Problem]]:
    """Return the unambiguous label files and the problems of the other images, both by image path."""
    images_by_label_file = defaultdict(list)
    for image_path, candidates in candidates_by_image.items():
        for label_file in candidates:
            images_by_label_file[label_file].append(image_path)
    label_files = {}
    problems = {}
    for image_path, candidates in candidates_by_image.items():
        label_file = candidates[0]
        images = images_by_label_file[label_file]
        if len(candidates) > 1 and not _have_equal_content(candidates):
            message = f"The image matches several label files: {format_candidates(candidates)}. Keep only one."
            problems[image_path] = Problem(image_path, message)
        elif len(images) > 1 and may_contain_annotations(label_file):
            message = (
                f"Its label file {label_file} matches several images: {format_candidates(images)}. "
                "Give each image its own stem and label file, or remove all but one."
            )
            problems[image_path] = Problem(image_path, message)
        else:
            label_files[image_path] = label_file
    return label_files, problems


def _have_equal_content(paths: Iterable[str]) -> bool:
    try:
        return len({read_bytes(path, MAX_LABEL_BYTES) for path in paths}) == 1
    except FileError:
        return False


def _describe_misplaced_label_files(unlabeled_images: Iterable[str], orphan_files: Iterable[str]) -> dict[str, Problem]:
    """Return a problem for each image that has the stem of an orphan label file with annotations."""
    files_by_stem = defaultdict(list)
    for path in filter(may_contain_annotations, orphan_files):
        files_by_stem[normalize_stem(path)].append(path)
    problems = {}
    for image_path in unlabeled_images if files_by_stem else ():
        if candidates := files_by_stem.get(normalize_stem(image_path)):
            message = (
                f"The image has no label file at its mirrored path, but may belong to {format_candidates(candidates)}. "
                "Move or rename that file. If the image is benign, add an empty label file."
            )
            problems[image_path] = Problem(image_path, message)
    return problems


def _describe_xml_label_files(unlabeled_images: Iterable[str], cache: DirectoryCache) -> dict[str, Problem]:
    """Return a problem for each image that is annotated only in Pascal VOC, which is LabelImg's default format."""
    problems = {}
    for image_path, paths in _iterate_mirrored_files(unlabeled_images, ".xml", cache):
        if b"<object" in read_bytes(paths[0], MAX_LABEL_BYTES):
            message = (
                f"The image has no YOLO label file, but {paths[0]} has annotations. "
                "Convert that file. If the image is benign, add an empty label file."
            )
            problems[image_path] = Problem(image_path, message)
    return problems
