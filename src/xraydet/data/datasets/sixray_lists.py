"""SIXray's official split lists, `ImageSet/<number>/train.csv` and `test.csv`."""

import csv
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

from xraydet.data.directories import find_path, get_stem
from xraydet.data.identity import format_candidates
from xraydet.data.records import Problem, Record
from xraydet.errors import FileError, UserError
from xraydet.files import read_lines

NAME_PATTERN = re.compile(r"\s*(?:.*[/\\])?([PN]\d+)(?:\.[a-z]+)?\s*", re.IGNORECASE)
"""Matches the stem, the file name or the path of an image, and captures the stem."""
DELIMITERS = ",;\t"


class OfficialSplits:
    """The images that one of SIXray's image sets lists for train and for test.

    Args:
        root: The directory that contains `ImageSet`.
        image_set: The name of a subdirectory of `ImageSet`, such as 10.
        include_benign: Whether benign images are read. If not, their rows are ignored.

    Raises:
        UserError: If a list is missing or empty, or has a row without an image name.
    """

    def __init__(self, root: Path, image_set: int, *, include_benign: bool) -> None:
        self._root = root
        self._include_benign = include_benign
        self._list_paths: dict[str, Path] = {}
        # The value becomes () once an image has that stem. The tuples are shared, so an entry costs only its key.
        self._splits_by_stem: dict[str, tuple[str, ...]] = {}
        list_directory = (find_path(root, "ImageSet", "ImageSets") or root / "ImageSet") / str(image_set)
        for split in ("train", "test"):
            list_path = find_path(list_directory, f"{split}.csv")
            if not list_path:
                raise UserError(
                    f"data.image_set={image_set} requires {list_directory / split}.csv, which does not exist."
                )
            self._list_paths[split] = list_path
            splits = (split,)
            for stem in _iterate_stems(list_path):
                if self._splits_by_stem.setdefault(stem, splits) is not splits:
                    self._splits_by_stem[stem] = ("train", "test")  # `DatasetIndex` reports the overlap.

    def assign_splits(
        self, records: Iterator[Record], walk_images: Callable[[], Iterator[str]], problems: list[Problem]
    ) -> Iterator[Record]:
        """Yield each listed record once for each of its splits, and a record for each listed positive that is missing.

        Args:
            records: The records of all images.
            walk_images: Returns the paths of all images. It is called only if a listed stem is ambiguous.
            problems: Receives the ambiguous stems, the missing benign images and the unlisted positive images.
        """
        repeated_stems = set()
        unlisted_positives = []
        for record in records:
            stem = get_stem(record.image)
            splits = self._splits_by_stem.get(stem)
            if splits:
                self._splits_by_stem[stem] = ()
                for split in splits:
                    yield record._replace(split=split)
            elif splits is not None:
                repeated_stems.add(stem)
            elif record.threat or record.items is None:
                unlisted_positives.append(stem)

        list_directory = str(self._list_paths["train"].parent)
        if unlisted_positives:
            message = (
                f"{len(unlisted_positives):,} positive images are in neither list, and are skipped: "
                f"{format_candidates(unlisted_positives)}."
            )
            problems.append(Problem(list_directory, message, blocking=False))
        paths_by_stem = defaultdict(list)
        for path in walk_images() if repeated_stems else ():
            if (stem := get_stem(path)) in repeated_stems:
                paths_by_stem[stem].append(path)
        for stem, paths in paths_by_stem.items():
            message = f"'{stem}' matches several images: {format_candidates(paths)}. Keep one of them."
            problems.append(Problem(list_directory, message))
        yield from self._report_missing_images(problems)

    def _report_missing_images(self, problems: list[Problem]) -> Iterator[Record]:
        """Yield a record for each missing positive. Benign images may be a million, so they share one problem."""
        for split, list_path in self._list_paths.items():
            benign_stems = []
            for stem in (stem for stem, splits in self._splits_by_stem.items() if split in splits):
                if stem[0] not in "Nn":
                    image_path = str(self._root / "JPEGImage" / f"{stem}.jpg")
                    yield Record(image_path, split=split, label_file=str(list_path), threat=True)
                elif self._include_benign:
                    benign_stems.append(stem)
            if benign_stems:
                message = (
                    f"{len(benign_stems):,} listed benign images are missing: {format_candidates(benign_stems)}. "
                    "Restore them, or set data.benign=false."
                )
                problems.append(Problem(str(list_path), message))


def _iterate_stems(list_path: Path) -> Iterator[str]:
    """Yield the stem in each row. The first row may be a header, and the names may be in any one column."""
    lines = read_lines(list_path)
    line_number, first_line = next(lines, (1, ""))

    def iterate_lines() -> Iterator[str]:
        nonlocal line_number
        for line_number, line in lines:  # noqa: B007
            yield line

    delimiter = max(DELIMITERS, key=first_line.count)
    rows = csv.reader(chain([first_line], iterate_lines()), delimiter=delimiter, skipinitialspace=True, strict=True)
    column = None
    try:
        for row_index, row in enumerate(filter(any, rows)):
            if column is None:
                column = next((index for index, cell in enumerate(row) if NAME_PATTERN.fullmatch(cell)), None)
                if column is None and row_index == 0 and not re.search(r"[PN]\d{5}", first_line):
                    continue
            match = NAME_PATTERN.fullmatch(row[column]) if column is not None and column < len(row) else None
            if match is None:
                message = (
                    f"Expected an image name such as P00001 or N0000001, got the row '{delimiter.join(row):.80}'. "
                    "The file must have at most one header row, and commas, semicolons or tabs between its columns."
                )
                raise FileError(list_path, message, line_number)
            yield match[1]
    except csv.Error as error:
        raise FileError(list_path, f"It is not valid CSV: {error}.", line_number) from None
    if column is None:
        raise FileError(list_path, "It lists no image. Each row must have an image name such as P00001 or N0000001.")
