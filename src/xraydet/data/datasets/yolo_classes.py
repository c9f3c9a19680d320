"""The class lists of a YOLO dataset, each of which applies to the directory that states it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from xraydet.data.classes import normalize_class_name
from xraydet.data.datasets.labels import MAX_LABEL_BYTES, may_contain_annotations
from xraydet.data.datasets.yolo_config import YAML_NAMES, YoloConfig, read_dataset_yaml
from xraydet.data.datasets.yolo_pairing import DirectoryCache
from xraydet.data.directories import walk_files
from xraydet.data.identity import format_candidates
from xraydet.data.records import Problem
from xraydet.errors import FileError, UserError
from xraydet.files import read_json, read_lines

CLASS_FILE_NAMES = ("classes.txt", "classes.names", "obj.names", "_darknet.labels")
LABEL_STUDIO_FILE_NAME = "notes.json"


class ClassList(NamedTuple):
    """The class name of each label, and the file or option that states them."""

    origin: str
    names: Mapping[int, str]


class ClassLists:
    """Finds the class list of each label directory.

    `data.classes` and the YAML's `names` apply to the whole dataset, and no other list may contradict them. Without
    them, a directory has its own class file, or that of its nearest parent.

    Args:
        config: States `names` and `nc`.
        root_directory: The directory of the dataset YAML, or the dataset directory.
        option_names: The value of `data.classes`.
        default_names: The class names if the dataset and `option_names` state none.
        cache: Lists the directories.

    Attributes:
        problems: The warnings about directories without a class list.

    Raises:
        UserError: If a list is invalid, or contradicts another.
    """

    def __init__(
        self,
        config: YoloConfig,
        root_directory: Path,
        option_names: Sequence[str] | None,
        default_names: Sequence[str] | None,
        cache: DirectoryCache,
    ) -> None:
        self._config = config
        self._root_directory = root_directory
        self._default_names = default_names
        self._cache = cache
        self._lists_by_directory: dict[str, ClassList | None] = {}
        self._fallback_list: ClassList | None = None
        self.problems: list[Problem] = []
        stated_names = {"data.classes": option_names, str(config.file): config.class_names}
        self._global_list = _merge_class_lists(
            [_build_class_list(origin, enumerate(names)) for origin, names in stated_names.items() if names]
        )
        if option_names and config.class_names and len(option_names) != len(config.class_names):
            raise UserError(
                f"data.classes has {len(option_names)} classes, but {config.file} has {len(config.class_names)}. "
                "Remove data.classes. To drop classes, use data.class_map."
            )
        self._read_directory(str(root_directory))

    def find_names(self, directories: Sequence[str]) -> Mapping[int, str]:
        """Return the class names for a label directory. `directories` are it and its parents, nearest first."""
        paths = (path for directory in directories for path in reversed(self._cache.list_image_directories(directory)))
        class_list = next(filter(None, map(self._read_directory, paths)), None)
        class_list = self._global_list or class_list or self._lists_by_directory[str(self._root_directory)]
        return (class_list or self._get_fallback_list(directories[0])).names

    def list_names(self) -> list[str]:
        """Return the distinct names of all lists that `find_names` has read, or [] if there are none."""
        class_lists = [self._global_list or self._fallback_list]
        if self._global_list is None:
            class_lists = [*self._lists_by_directory.values(), *class_lists]
        names: dict[str, str] = {}
        for class_list in filter(None, class_lists):
            for _, name in sorted(class_list.names.items()):
                names.setdefault(normalize_class_name(name), name)
        class_count = self._config.class_count
        if names and class_count and class_count != len(names):
            origins = format_candidates([class_list.origin for class_list in class_lists if class_list])
            message = f"`nc` is {class_count}, but there are {len(names)} classes in {origins}. Correct one of them."
            raise FileError(self._config.file, message)
        return list(names.values())

    def _get_fallback_list(self, directory: str) -> ClassList:
        """Return the list for a directory without one: that on which all class files agree, or else the default."""
        if self._fallback_list:
            return self._fallback_list
        suffixes = {os.path.splitext(name)[1] for name in CLASS_FILE_NAMES}
        paths = walk_files(self._root_directory, suffixes)
        directories = [os.path.dirname(path) for path in paths if os.path.basename(path).lower() in CLASS_FILE_NAMES]
        for class_directory in directories:
            self._read_directory(class_directory)
        class_lists = list(filter(None, self._lists_by_directory.values()))
        try:
            class_list = _merge_class_lists(class_lists)
        except UserError:
            origins = format_candidates([class_list.origin for class_list in class_lists])
            message = f"It has label files but no class list, and these differ: {origins}. Add a classes.txt to it."
            raise FileError(directory, message) from None
        if class_list:
            message = f"It has no class list, so {class_list.origin} is used."
            self.problems.append(Problem(directory, message, blocking=False))
        elif self._default_names:
            class_list = ClassList("the reader's defaults", dict(enumerate(self._default_names)))
        elif self._config.class_count:  # These are the names that Ultralytics assigns.
            class_list = ClassList("`nc`", {label: f"class_{label}" for label in range(self._config.class_count)})
        else:
            raise MissingClassNamesError
        self._fallback_list = class_list
        return class_list

    def _read_directory(self, directory: str) -> ClassList | None:
        """Return the class list that the files in `directory` state, or None."""
        if directory not in self._lists_by_directory:
            # The dataset YAML replaces any other YAML, whose classes it may rename.
            yaml_names = YAML_NAMES if self._config.file.is_dir() else ()
            file_names = {*CLASS_FILE_NAMES, LABEL_STUDIO_FILE_NAME, *yaml_names}
            names = sorted(name for name in self._cache.list_names(directory) if name.lower() in file_names)
            class_lists = list(filter(None, (self._read_file(Path(directory, name)) for name in names)))
            class_list = _merge_class_lists(_drop_label_studio_text_list(class_lists))
            if class_list and self._global_list:
                _merge_class_lists([self._global_list, class_list])
            self._lists_by_directory[directory] = class_list
        return self._lists_by_directory[directory]

    def _read_file(self, path: Path) -> ClassList | None:
        entries: Iterable[tuple[int, str]]
        if path.name.lower() in YAML_NAMES:
            entries = enumerate(read_dataset_yaml(path).class_names or ())
        elif path.name.lower() == LABEL_STUDIO_FILE_NAME:
            entries = _read_label_studio_categories(path)
        elif may_contain_annotations(str(path), if_unreadable=False):  # It is the label file of `classes.png`.
            return None
        else:
            entries = enumerate(_read_class_file(path, is_confirmed=self._global_list is not None))
        class_list = _build_class_list(str(path), entries)
        return class_list if class_list.names else None


class MissingClassNamesError(UserError):
    """Neither the dataset nor the options state class names."""


def _read_class_file(path: Path, *, is_confirmed: bool) -> list[str]:
    """Return one class name for each line.

    Tools differ in whether a blank or comment line takes a label. Such a line is skipped if `is_confirmed`, which
    means that the result is compared with another list, and otherwise raises FileError.
    """
    names: list[str] = []
    for line_number, line in read_lines(path, MAX_LABEL_BYTES):
        is_comment = line.startswith(("#", "//"))
        if not is_confirmed and (is_comment or line_number != len(names) + 1):
            kind = "comment" if line_number == len(names) + 1 else "blank"
            message = (
                f"A {kind} line makes the labels of the following classes ambiguous. "
                "Remove it if it has no label, or else replace it with a class name."
            )
            raise FileError(path, message, len(names) + 1)
        if not is_comment:
            names.append(line)
    return names


def _read_label_studio_categories(path: Path) -> list[tuple[int, str]]:
    """Return the label and name of each category in `notes.json`, or [] if the file is not Label Studio's."""
    content = read_json(path, MAX_LABEL_BYTES)
    if not isinstance(content, dict) or "categories" not in content:
        return []
    try:
        return [(int(str(category["id"])), category["name"].strip()) for category in content["categories"]]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise FileError(path, "`categories` must be a list of objects with an integer `id` and a `name`.") from None


def _drop_label_studio_text_list(class_lists: list[ClassList]) -> list[ClassList]:
    """Keep only `notes.json` if `classes.txt` repeats its names. Their order there need not be that of the labels."""
    notes = [class_list for class_list in class_lists if class_list.origin.lower().endswith(LABEL_STUDIO_FILE_NAME)]
    if not notes:
        return class_lists
    names = list(notes[0].names.values())
    return [*notes, *(class_list for class_list in class_lists if list(class_list.names.values()) != names)]


def _build_class_list(origin: str, entries: Iterable[tuple[int, str]]) -> ClassList:
    """Validate (label, name) pairs: no name may be empty, and no label or name may repeat."""
    names: dict[int, str] = {}
    labels_by_key: dict[str, int] = {}
    for label, name in entries:
        key = normalize_class_name(name)
        if not key:
            raise FileError(origin, f"The name of class {label} is empty.")
        if label in names:
            raise FileError(origin, f"The classes '{names[label]}' and '{name}' both have the label {label}.")
        if key in labels_by_key:
            message = (
                f"The classes {labels_by_key[key]} and {label} are both named '{name}', ignoring letter case. "
                "Rename one. data.class_map can then merge them."
            )
            raise FileError(origin, message)
        names[label] = name
        labels_by_key[key] = label
    return ClassList(origin, names)


def _merge_class_lists(class_lists: Sequence[ClassList]) -> ClassList | None:
    """Return the longest of `class_lists`, or None if there are none. Raise UserError if two disagree on a label."""
    longest = max(class_lists, key=lambda class_list: len(class_list.names), default=None)
    if longest is None:
        return None
    for class_list in class_lists:
        for label, name in class_list.names.items():
            other_name = longest.names.get(label, "")
            if normalize_class_name(name) != normalize_class_name(other_name):
                raise UserError(
                    f"Class {label} is '{other_name}' in {longest.origin}, but '{name}' in {class_list.origin}. "
                    "Correct or remove the list that does not match the label files. "
                    "To rename classes, use data.class_map."
                )
    return longest
