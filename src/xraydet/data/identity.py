"""Resolution of references to images, as they occur in label files, split lists and predictions."""

import posixpath
from collections.abc import Iterable, Sequence
from functools import cached_property

from xraydet.data.directories import get_stem

MAX_LISTED_CANDIDATES = 5


def normalize_reference(reference: str) -> str:
    """Return `reference` with forward slashes, and without `./`, repeated slashes and inner `..` components."""
    return posixpath.normpath(reference.replace("\\", "/"))


def format_candidates(paths: Sequence[str]) -> str:
    """Return the first `MAX_LISTED_CANDIDATES` of `paths`, and the number of the others, for an error message."""
    omitted_count = len(paths) - MAX_LISTED_CANDIDATES
    return ", ".join(paths[:MAX_LISTED_CANDIDATES]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def _split_directories(path: str) -> tuple[str, ...]:
    return tuple(name for name in path.split("/")[:-1] if name != "..")


class _DirectoryIndex:
    """Images with one file name or stem, indexed by each suffix of their directory paths."""

    def __init__(self, files: Sequence[str], indices: Iterable[int]) -> None:
        self._indices_by_suffix: dict[tuple[str, ...], list[int]] = {}
        self._indices_by_directories: dict[tuple[str, ...], list[int]] = {}
        for index in indices:
            directories = _split_directories(files[index])
            self._indices_by_directories.setdefault(directories, []).append(index)
            for start in range(len(directories) + 1):
                self._indices_by_suffix.setdefault(directories[start:], []).append(index)

    def find_indices(self, directories: tuple[str, ...], *, strict: bool) -> list[int]:
        """Return the images that share the longest suffix with `directories`. A complete path wins a tie."""
        if not directories:
            return self._indices_by_suffix[()]
        for start in range(len(directories) + 1):
            suffix = directories[start:]
            if suffix in self._indices_by_directories:
                return self._indices_by_directories[suffix]
            if suffix in self._indices_by_suffix and (start == 0 or not strict):
                return self._indices_by_suffix[suffix]
        return []


class ImageResolver:
    """Finds the images that a path, a file name or a stem refers to. Each lookup table is built on first use.

    A caller treats no match as a missing image, and several matches as an ambiguous reference.

    Args:
        files: The path of each image relative to the dataset's root directory, with forward slashes.
    """

    def __init__(self, files: Sequence[str]) -> None:
        self._files = files
        self._directory_indices: dict[tuple[str, bool], _DirectoryIndex] = {}  # by key, and whether it is a stem

    def find_indices(self, reference: str, *, strict: bool = False) -> list[int]:
        """Return the sorted indices into `files` of the best matches for `reference`.

        These are the images with its exact path; or else those with its file name; or else those with its stem. In
        the last two cases, only the images that share the most trailing directories with it are returned.

        Args:
            reference: A relative or absolute path, with either separator. The file name may lack its suffix.
            strict: Whether to exclude an image unless one of the two directory paths is a suffix of the other, so
                that `day1/a.jpg` does not match `day2/a.jpg`.
        """
        if reference not in self._indices_by_path:
            reference = normalize_reference(reference)
        if reference in self._indices_by_path:
            return list(self._indices_by_path[reference])
        directories = _split_directories(reference)
        name = reference.rpartition("/")[2]
        # A stem may contain dots, so `name` is tried as a stem before its suffix is removed.
        keys = [(name, False), (name, True)]
        if not name.rpartition(".")[2][:1].isdecimal():  # `scan.002` is another stem, and not `scan` with a suffix.
            keys.append((get_stem(name), True))
        # `day1/a` or `day1/a.png` refers to `day1/a.jpg` rather than to `day2/a.png`.
        for requires_suffix in (True,) if strict else (True, False):
            for key, is_stem in keys:
                index = self._get_directory_index(key, is_stem=is_stem)
                if index and (indices := index.find_indices(directories, strict=requires_suffix)):
                    return list(indices)
        return []

    def _get_directory_index(self, key: str, *, is_stem: bool) -> _DirectoryIndex | None:
        """Return the index of the images whose file name or stem is `key`, or None if there are none."""
        if (key, is_stem) in self._directory_indices:
            return self._directory_indices[key, is_stem]
        indices = (self._indices_by_stem if is_stem else self._indices_by_name).get(key)
        if indices is None:
            return None
        index = _DirectoryIndex(self._files, indices)
        if len(indices) > 1:
            self._directory_indices[key, is_stem] = index
        return index

    @cached_property
    def _indices_by_path(self) -> dict[str, Sequence[int]]:
        return _group_indices(self._files)

    @cached_property
    def _indices_by_name(self) -> dict[str, Sequence[int]]:
        return _group_indices(file.rpartition("/")[2] for file in self._files)

    @cached_property
    def _indices_by_stem(self) -> dict[str, Sequence[int]]:
        return _group_indices(map(get_stem, self._files))


def _group_indices(keys: Iterable[str]) -> dict[str, Sequence[int]]:
    """Return the indices at which each of `keys` occurs."""
    # The garbage collector stops tracking a tuple of integers, but would traverse a million lists repeatedly.
    indices_by_key: dict[str, Sequence[int]] = {}
    indices_by_repeated_key: dict[str, list[int]] = {}
    for index, key in enumerate(keys):
        if key in indices_by_key:
            indices_by_repeated_key.setdefault(key, [*indices_by_key[key]]).append(index)
        else:
            indices_by_key[key] = (index,)
    indices_by_key.update(indices_by_repeated_key)
    return indices_by_key
