"""Reading the split lists of `data.lists`."""

import os
import posixpath
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from xraydet.data.directories import find_split_lists
from xraydet.data.identity import ImageResolver, format_candidates, normalize_reference
from xraydet.data.record_table import RecordTable
from xraydet.errors import FileError, UserError
from xraydet.files import read_lines


def read_split_lists(directory: Path, table: RecordTable) -> dict[str, np.ndarray]:
    """Read the split lists in `directory`. Each line is a path, a file name, a stem or a bag id.

    Returns:
        The sorted rows of `table` for each split that has a list.

    Raises:
        UserError: If `directory` has no list, or a line is ambiguous or matches no image.
    """
    list_paths = find_split_lists(directory)
    if not list_paths:
        raise UserError(f"data.lists={directory} must be a directory that contains train.txt, val.txt or test.txt.")
    lookup = _RowLookup(table)
    rows_by_split = {}
    for split, path in list_paths.items():
        rows = (row for line_number, entry in read_lines(path) for row in lookup.find_rows(entry, path, line_number))
        rows_by_split[split] = np.unique(np.fromiter(rows, int))
    if not any(map(len, rows_by_split.values())):
        raise UserError(f"The lists in data.lists={directory} are empty. Add one image on each line.")
    return rows_by_split


class _RowLookup:
    """Resolves the entries of split lists to rows. An image that has several rows resolves to the last."""

    def __init__(self, table: RecordTable) -> None:
        self._table = table
        self._rows_by_file = {file: row for row, file in enumerate(table.files)}

    @cached_property
    def _files(self) -> list[str]:
        return list(self._rows_by_file)

    @cached_property
    def _resolver(self) -> ImageResolver:
        """Built on first use, because the lists that a run writes contain only exact paths."""
        return ImageResolver(self._files)

    @cached_property
    def _rows_by_bag_reference(self) -> dict[str, dict[str, set[int]]]:
        """For each bag id and each of its path suffixes, the rows of each bag that it may refer to."""
        rows_by_reference: dict[str, dict[str, set[int]]] = {}
        for row, bag_id in self._table.bag_ids_by_row.items():
            parts = bag_id.split("/")
            for start in range(len(parts)):
                rows_by_bag_id = rows_by_reference.setdefault("/".join(parts[start:]), {})
                rows_by_bag_id.setdefault(bag_id, set()).add(self._rows_by_file[self._table.files[row]])
        return rows_by_reference

    def find_rows(self, entry: str, list_path: Path, line_number: int) -> list[int]:
        """Match `entry` as an image, or else as a bag id. Raise FileError unless exactly one matches."""
        if entry in self._rows_by_file:
            return [self._rows_by_file[entry]]
        reference = normalize_reference(entry)
        files = [file for file in self._find_files(reference, strict=True) if self._is_same_image(reference, file)]
        if len(files) == 1:
            return [self._rows_by_file[files[0]]]
        rows_by_bag_id = self._rows_by_bag_reference.get(reference, {})
        if not files and (reference in rows_by_bag_id or len(rows_by_bag_id) == 1):
            return list(rows_by_bag_id.get(reference) or next(iter(rows_by_bag_id.values())))

        if candidates := files or list(rows_by_bag_id):
            message = (
                f"'{entry}' matches several {'images' if files else 'bags'}: {format_candidates(candidates)}. "
                "Use the path relative to the dataset's root directory."
            )
        elif similar_files := self._find_files(reference, strict=False):
            message = (
                f"The dataset has no labeled image '{entry}'. If the line means {format_candidates(similar_files)}, "
                "use that path."
            )
        else:
            message = f"The dataset has no labeled image '{entry}'. Restore the image, or remove this line."
        raise FileError(list_path, message, line_number)

    def _find_files(self, reference: str, *, strict: bool) -> Sequence[str]:
        return [self._files[index] for index in self._resolver.find_indices(reference, strict=strict)]

    def _is_same_image(self, reference: str, file: str) -> bool:
        """Return whether `reference` means `file`, given that one's directories are a suffix of the other's."""
        root_directory = self._table.root_directory
        directory = posixpath.dirname(reference)
        file_directory = posixpath.dirname(file)
        if not directory:
            return True
        if len(directory) <= len(file_directory):
            # The line may name a directory of its own, in which the image is absent or unlabeled.
            return directory == file_directory or not os.path.isdir(os.path.join(root_directory, directory))
        path = os.path.join(root_directory, directory)
        if os.path.isdir(path) and os.path.realpath(path) == os.path.realpath(Path(root_directory, file_directory)):
            return True
        # The leading directories are taken for another location of the root directory, unless they are inside it.
        prefix = directory.removesuffix(file_directory).rstrip("/")
        prefix_path = Path(os.path.normpath(Path(root_directory, prefix or "/")))
        if prefix_path.is_relative_to(root_directory) and prefix_path.is_dir():
            return False
        return bool(file_directory) or posixpath.basename(prefix) == os.path.basename(root_directory)
