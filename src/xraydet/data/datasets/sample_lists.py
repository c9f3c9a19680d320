"""Resolution of the image lists that come with VOC, OPIXray and HiXray datasets."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from xraydet.data.datasets.samples import Sample, remove_layout_directories
from xraydet.data.identity import ImageResolver, format_candidates, normalize_reference
from xraydet.data.images import IMAGE_SUFFIXES
from xraydet.data.records import Problem
from xraydet.files import read_lines

ENTRY_SUFFIXES = frozenset({".xml", ".txt", *IMAGE_SUFFIXES})
"""The suffixes that a list entry may have. Any other dot in an entry is part of its stem."""
CLASS_FLAG_PATTERN = re.compile(r"\s+(-1|0|1)$")
"""Matches the second column of a VOC list for one class: absent, difficult or present."""
LABEL_COLUMN_PATTERN = re.compile(r"(?<=\.\w{3})\s+\S+\.xml$|(?<=\.\w{4})\s+\S+\.xml$", re.IGNORECASE)
"""Matches the second column of a list that has the path of an image and that of its XML file on each line."""
EMPTY_LIST_MESSAGE = "The list selects no image. Restore its lines, or remove the file."


class SampleLists:
    """Reads lists whose lines are ids, or the names or paths of images or label files.

    An id is a path relative to the image directory, without the suffix.

    Args:
        directory: The directory that contains the image directory and the label directory.
        samples: The samples in `directory`.
        image_directory: The directory in which a listed image that does not exist is reported as missing.
        problems: Receives a blocking problem for each ambiguous entry.
    """

    def __init__(
        self, directory: Path, samples: Sequence[Sample], image_directory: Path, problems: list[Problem]
    ) -> None:
        self._samples = samples
        self._image_directory = image_directory
        self._problems = problems
        self._files = [_normalize_entry(os.path.relpath(sample.path, directory)) for sample in samples]
        self._resolver = ImageResolver(self._files)
        self._indices_by_id = defaultdict(list)
        for index, file in enumerate(self._files):
            self._indices_by_id[_remove_suffix(file)].append(index)

    def has_class_flags(self, list_path: Path) -> bool:
        """Return whether each line of a list ends with a VOC class flag that is not part of an image's name."""
        return all(
            CLASS_FLAG_PATTERN.search(line) and line not in self._indices_by_id for _, line in read_lines(list_path)
        )

    def read_lists(self, list_paths: Iterable[Path]) -> dict[Path, list[Sample]]:
        """Return the samples of each list, in order and without repeats.

        An entry that matches no file gets a sample with a nonexistent `image_path` and a blocking problem.
        """
        entries_by_list = {list_path: self._read_entries(list_path) for list_path in list_paths}
        listed_ids = {_remove_suffix(entry) for entries in entries_by_list.values() for entry in entries}
        samples_by_list = {}
        for list_path, entries in entries_by_list.items():
            samples = []
            for entry, line_number in entries.items():
                candidates = [self._samples[index] for index in self._find_indices(entry, listed_ids)]
                if len(candidates) > 1:
                    paths = format_candidates([sample.path for sample in candidates])
                    message = f"'{entry}' matches several images: {paths}. List the path of one, with its suffix."
                    self._problems.append(Problem(str(list_path), message, line_number))
                else:
                    samples += candidates or [self._build_missing_sample(entry, list_path, line_number)]
            samples_by_list[list_path] = list({sample.path: sample for sample in samples}.values())
        return samples_by_list

    def _read_entries(self, list_path: Path) -> dict[str, int]:
        """Map the normalized entries of a list to their line numbers."""
        pattern = CLASS_FLAG_PATTERN if self.has_class_flags(list_path) else LABEL_COLUMN_PATTERN
        return {_normalize_entry(pattern.sub("", line).strip('"')): number for number, line in read_lines(list_path)}

    def _find_indices(self, entry: str, listed_ids: set[str]) -> list[int]:
        sample_id = _remove_suffix(entry)
        if indices := self._indices_by_id.get(sample_id):
            return [index for index in indices if self._files[index] == entry] or indices
        # With a suffix appended, the resolver does not mistake the id `a.01` for the stem `a`.
        indices = self._resolver.find_indices(entry if entry != sample_id else f"{entry}.xml", strict=True)
        # If `a` is missing, it must not resolve to an image that is listed as `day1/a`.
        return [index for index in indices if _remove_suffix(self._files[index]) not in listed_ids]

    def _build_missing_sample(self, entry: str, list_path: Path, line_number: int) -> Sample:
        # An absolute entry or `..` could otherwise name an existing image outside the dataset.
        names = [name for name in _remove_suffix(entry).split("/") if name not in ("", "..")]
        message = f"No image matches '{entry}'. Restore the image, or remove this line."
        problem = Problem(str(list_path), message, line_number)
        return Sample(f"{self._image_directory.joinpath(*names)}.jpg", None, (problem,))


def _normalize_entry(entry: str) -> str:
    *directory_names, name = normalize_reference(entry).split("/")
    return "/".join((*remove_layout_directories(directory_names), name))


def _remove_suffix(entry: str) -> str:
    base, suffix = posixpath.splitext(entry)
    return base if suffix.lower() in ENTRY_SUFFIXES else entry
