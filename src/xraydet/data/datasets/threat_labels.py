"""Search for label files near images that are given as benign, to detect those that are annotated with a threat."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from xraydet.data.datasets.labels import MAX_LABEL_BYTES, is_annotation_line
from xraydet.data.datasets.voc_xml import load_voc_annotations
from xraydet.data.datasets.yolo_classes import CLASS_FILE_NAMES
from xraydet.data.datasets.yolo_pairing import (
    ANY_IMAGE_SUFFIXES,
    DirectoryCache,
    list_separate_directory_keys,
    normalize_stem,
)
from xraydet.data.directories import find_path, walk_files
from xraydet.data.records import Record
from xraydet.data.views import Bag
from xraydet.errors import FileError
from xraydet.files import MAX_TEXT_BYTES, read_bytes, read_json, read_lines

LABEL_DIRECTORY_NAMES = ("labels", "annotations", "annotation", "positive-annotation")
MAX_PARENT_LEVELS = 3
"""A label directory with an unconventional name is searched for under this many parents of an image."""


def find_threat_labels(bags: Iterable[Bag]) -> Iterator[tuple[str, Path]]:
    """Yield (image path, label file) for each image that is annotated with a threat.

    The search covers each image's directory, and the label directories of the YOLO, VOC, COCO, OPIXray, SIXray and
    DvXray layouts.

    Raises:
        FileError: If a label file cannot be read, because it may list a threat.
    """
    directory_cache = DirectoryCache()
    list_save_directories = cache(_list_save_directories)
    list_label_directories = cache(partial(_list_label_directories, directory_cache, list_save_directories))
    index_label_files = cache(lambda directory: _index_label_files(list_label_directories(directory)))
    index_coco_threats = cache(lambda directory: _index_coco_threats(directory, list_label_directories(directory)))
    for bag in bags:
        for image_path in bag.files:
            image_directory = Path(image_path).parent
            label_files_by_stem = index_label_files(image_directory)
            stems = {normalize_stem(image_path)}
            if bag.name:  # A bag with a DICOS ID is not named after its files, so also remove their view name.
                stems |= {normalize_stem(f"{bag.name}.txt"), normalize_stem(image_path).rpartition("_")[0]}
            candidates = (
                path
                for stem in sorted(stems)
                for path in label_files_by_stem.get(stem, ())
                if not _belongs_to_other_image(path, image_path, directory_cache)
            )
            label_file = next(filter(_has_threat, candidates), None)
            if label_file is None:
                label_file = index_coco_threats(image_directory).get(os.path.basename(image_path))
            if label_file is not None:
                yield image_path, label_file


def _belongs_to_other_image(label_file: Path, image_path: str, directory_cache: DirectoryCache) -> bool:
    """Return whether the YOLO reader pairs `label_file` with an image in another directory that is not a copy."""
    own_directories = directory_cache.list_label_directories(os.path.dirname(image_path))
    if label_file.suffix.lower() != ".txt" or str(label_file.parent) in own_directories:
        return False
    other_images = directory_cache.find_images(str(label_file))
    with suppress(OSError):
        return bool(other_images) and not any(filecmp.cmp(path, image_path, shallow=False) for path in other_images)
    return False


def _list_label_directories(
    directory_cache: DirectoryCache, list_save_directories: Callable[[Path], list[Path]], image_directory: Path
) -> set[Path]:
    opixray_name = re.sub("_image$", "_annotation", image_directory.name, flags=re.IGNORECASE)
    parents = [image_directory, image_directory.parent]
    if image_directory.parent.name.casefold() == "images" or image_directory.name.isdecimal():
        parents.append(image_directory.parent.parent)
    label_directories = set(map(Path, directory_cache.list_label_directories(str(image_directory))))
    for parent in parents:
        if not os.access(parent, os.R_OK):
            continue
        for name in (*LABEL_DIRECTORY_NAMES, opixray_name):
            path = find_path(parent, name)
            if path and path.is_dir():
                label_directories.add(path)
    for parent_parts, subdirectory_parts in list_separate_directory_keys(str(image_directory)):
        parent = Path(os.sep.join(parent_parts))
        if len(parent_parts) > 1 and len(image_directory.parts) - len(parent_parts) <= MAX_PARENT_LEVELS:
            paths = (directory.joinpath(*subdirectory_parts) for directory in list_save_directories(parent))
            label_directories.update(filter(os.path.isdir, paths))
    return label_directories


def _list_save_directories(parent: Path) -> list[Path]:
    """Return the directory trees without images in `parent` that may hold YOLO label files.

    Such a tree is named `labels`, or has a class file in `parent`, at its top or in a subdirectory.
    """
    is_dataset = _has_class_file(parent)
    save_directories = [parent] if is_dataset else []
    for directory in _list_subdirectories(parent):
        is_marked = is_dataset or directory.name.casefold() == "labels"
        if is_marked or any(map(_has_class_file, [directory, *_list_subdirectories(directory)])):
            with suppress(FileError):
                if next(walk_files(directory, ANY_IMAGE_SUFFIXES), None) is None:
                    save_directories.append(directory)
    return save_directories


def _list_subdirectories(directory: Path) -> list[Path]:
    """Return the subdirectories that are not hidden, or [] if `directory` cannot be read."""
    with suppress(OSError), os.scandir(directory) as entries:
        return [Path(entry.path) for entry in entries if entry.is_dir() and not entry.name.startswith(".")]
    return []


def _has_class_file(directory: Path) -> bool:
    return any(os.path.isfile(directory / name) for name in CLASS_FILE_NAMES)


def _index_label_files(label_directories: Iterable[Path]) -> dict[str, list[Path]]:
    """Map normalized stems to the label files in `label_directories`."""
    label_files_by_stem = defaultdict(list)
    for directory in sorted(label_directories):
        for name in sorted(os.listdir(directory)):
            if name.lower().endswith((".txt", ".xml", ".json")):
                label_files_by_stem[normalize_stem(name)].append(directory / name)
    return label_files_by_stem


def _has_threat(label_file: Path) -> bool:
    """Return whether a text, VOC XML or DvXray JSON file contains an annotation."""
    suffix = label_file.suffix.lower()
    if suffix == ".txt":
        lines = read_lines(label_file, MAX_LABEL_BYTES)
        return any(is_annotation_line(line) for _, line in lines)
    if suffix == ".xml":
        if b"<annotation" not in _read_without_null_bytes(label_file, MAX_LABEL_BYTES).lower():
            return False
        record = load_voc_annotations(Record(""), str(label_file))
        return bool(record.items) or record.threat
    content = read_json(label_file, MAX_LABEL_BYTES)
    objects = content.get("objects") if isinstance(content, dict) else None
    return isinstance(objects, list) and bool(objects)


def _index_coco_threats(image_directory: Path, label_directories: Iterable[Path]) -> dict[str, Path]:
    """Map the file names of annotated images to their COCO annotation file."""
    directories = {image_directory.parent, *label_directories}
    json_paths = [path for directory in directories for path in directory.glob("*.json", case_sensitive=False)]
    label_files_by_name: dict[str, Path] = {}
    for path in sorted(json_paths):
        if not path.is_file() or b'"annotations"' not in _read_without_null_bytes(path, MAX_TEXT_BYTES):
            continue
        content = read_json(path)
        with suppress(KeyError, TypeError, AttributeError):  # The file is not in the COCO format.
            annotated_ids = {annotation["image_id"] for annotation in content["annotations"]}
            file_names = [image["file_name"] for image in content["images"] if image["id"] in annotated_ids]
            label_files_by_name |= {name.replace("\\", "/").rpartition("/")[2]: path for name in file_names}
    return label_files_by_name


def _read_without_null_bytes(path: Path, max_bytes: int) -> bytes:
    """Read a text file so that a search for ASCII bytes also matches in UTF-16 and UTF-32."""
    return read_bytes(path, max_bytes).replace(b"\0", b"")
