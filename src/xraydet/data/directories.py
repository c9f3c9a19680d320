"""Case-insensitive file lookup, and directory traversal that skips hidden files."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from xraydet.errors import FileError
from xraydet.files import StrPath, read_lines

SPLIT_ALIASES = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
"""The split that each file or directory name denotes."""


def get_stem(path: str) -> str:
    """Return `Path(path).stem`, for either path separator, without the cost of constructing a `Path`."""
    name = path.replace("\\", "/").rpartition("/")[2]
    return name.rpartition(".")[0] or name


def find_path(directory: Path, *names: str) -> Path | None:
    """Return the path of the first of `names` that exists in `directory`, ignoring letter case, or None."""
    if not directory.is_dir():
        return None
    entries = {entry.casefold(): entry for entry in sorted(os.listdir(directory))}
    for name in names:
        if name.casefold() in entries:
            return directory / entries[name.casefold()]
    return None


def find_split_lists(directory: Path) -> dict[str, Path]:
    """Map split names to their list files in `directory`, such as `train.txt` and `valid.txt`.

    Raises:
        FileError: If two lists of one split, such as `val.txt` and `valid.txt`, have different lines.
    """
    list_paths: dict[str, Path] = {}
    for alias, split in SPLIT_ALIASES.items():
        if path := find_path(directory, f"{alias}.txt"):
            first_path = list_paths.setdefault(split, path)
            if first_path != path and _read_line_set(first_path) != _read_line_set(path):
                raise FileError(path, f"It differs from {first_path.name}, which also lists {split}. Remove one.")
    return list_paths


def _read_line_set(path: Path) -> set[str]:
    return {line for _, line in read_lines(path)}


def walk_files(directory: StrPath | None, suffixes: Collection[str]) -> Iterator[str]:
    """Yield the paths of the files in a directory tree, top-down and sorted by name.

    Symbolic links are followed. Hidden files, hidden directories and `__MACOSX` are skipped.

    Args:
        directory: The root of the tree. If None, nothing is yielded.
        suffixes: The lower-case suffixes to include, such as ".jpg". They match in any letter case.

    Raises:
        FileError: If a directory cannot be listed, so that it is not mistaken for an empty one.
    """
    if not directory:
        return
    visited_directories = set()
    for parent, subdirectories, file_names in os.walk(directory, followlinks=True, onerror=_raise_directory_error):
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith(".") and name != "__MACOSX")
        real_path = os.path.realpath(parent)
        if real_path in visited_directories:  # Reached again through a symbolic link, which may form a cycle.
            subdirectories.clear()
            continue
        visited_directories.add(real_path)
        prefix = os.path.join(parent, "")
        for name in sorted(file_names):
            if name[name.rfind(".") :].lower() in suffixes and not name.startswith("."):
                yield prefix + name


def _raise_directory_error(error: OSError) -> None:
    raise FileError(error.filename, f"The directory cannot be read: {error.strerror}.")


def infer_split_from_path(path: str, root_directory: Path) -> str | None:
    """Return the split of the first directory between `root_directory` and `path` that is named after one, or None."""
    directory_names = os.path.relpath(path, root_directory).casefold().split(os.sep)[:-1]
    return next((SPLIT_ALIASES[name] for name in directory_names if name in SPLIT_ALIASES), None)
