"""The index of a dataset: its classes, its images and their splits."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from xraydet.config.data import DataConfig
from xraydet.data.checks import find_crowd_problems
from xraydet.data.classes import build_dataset_classes, collect_class_names
from xraydet.data.record_table import RecordTable
from xraydet.data.records import Listing, Problem
from xraydet.data.split import Split
from xraydet.data.split_builder import build_split
from xraydet.data.split_layout import SplitLayout
from xraydet.data.split_overlap import find_overlaps
from xraydet.errors import UserError
from xraydet.registry import DATASETS

MAX_LISTED_PROBLEMS = 10

logger = logging.getLogger(__name__)


class DatasetIndex:
    """The labeled images of a dataset, grouped into splits.

    The constructor reads all annotations and opens no image. Splits that the dataset does not define are drawn on
    first use, which decodes their images if `data.group_duplicates` is set. `get_split` validates one split.

    Args:
        config: The reader's name and options, the root path, and the options for splitting.

    Attributes:
        root_directory: The directory to which image paths are relative.
        class_names: Class names in label order, after `data.class_map`.

    Raises:
        UserError: If the dataset is missing, cannot be parsed or has no labeled image.
    """

    def __init__(self, config: DataConfig) -> None:
        self.config = config
        root = Path(config.root)
        listing: Listing = DATASETS.build({"name": config.name, **(config.model_extra or {})}, root)
        self._table = RecordTable(listing, config)
        self._file_problems = listing.problems + self._table.describe_unlabeled_records()
        self._has_logged_problems = False
        self.root_directory = self._table.root_directory

        annotated_names = collect_class_names(annotation.label for annotation in self._table.iterate_annotations())
        if not len(self._table) or not (listing.classes or annotated_names):
            record_problems = [problem for record in self._table.records_by_row.values() for problem in record.problems]
            problems = sorted(record_problems + self._file_problems, key=lambda problem: not problem.blocking)
            raise UserError(format_problems(f"No labeled images were found in data.root={root}.", problems))
        self._classes = build_dataset_classes(listing.classes, annotated_names, config)
        self.class_names = self._classes.names
        self._crowd_problems = (
            [] if config.crowd else find_crowd_problems(self._table.iterate_annotations(), self._classes, str(root))
        )
        self._layout = SplitLayout(self._table, replace(listing, records=()), config)

    @property
    def split_names(self) -> list[str]:
        """The names of the splits that contain images."""
        return list(self._layout.rows_by_split)

    @property
    def problems(self) -> list[Problem]:
        """The errors and warnings that belong to no single split, including overlaps between splits."""
        overlaps = [problem._replace(blocking=not self.config.allow_overlap) for problem in self._overlaps]
        return [*self._crowd_problems, *overlaps, *self._file_problems]

    @cached_property
    def _overlaps(self) -> list[Problem]:
        return list(find_overlaps(self._table, self._layout.rows_by_split, self.config.views))

    def require_disjoint_splits(self) -> None:
        """Raise UserError if an image or a bag is in two splits, unless `data.allow_overlap` is set."""
        if not self.config.allow_overlap and self._overlaps:
            raise UserError(
                format_problems("The splits overlap, so their scores would be too high:", self._overlaps)
                + "\nSeparate them in the dataset or with data.lists. To train anyway, set data.allow_overlap=true."
            )

    def get_split(self, name: str) -> Split:
        """Validate the split `name`, log its problems, and return it for training or evaluation.

        Raises:
            UserError: If most of a class is crowd and `data.crowd` is not set, if the split has no valid image, or if
                it has a blocking problem and `data.skip_bad` is not set.
        """
        if self._crowd_problems:
            raise UserError(format_problems("The dataset needs a value for data.crowd:", self._crowd_problems))
        split = self.inspect_split(name)
        problems = [*self._file_problems, *split.problems]
        blocking_problems = [problem for problem in problems if problem.blocking]
        if blocking_problems and not self.config.skip_bad:
            raise UserError(
                format_problems(f"The {name} split has invalid files:", blocking_problems)
                + "\nFix them, or set data.skip_bad=true to skip their images. `xraydet audit` lists all problems."
            )
        if not len(split):
            raise UserError(format_problems(f"The {name} split has no valid image.", problems))
        if self._file_problems and not self._has_logged_problems:
            self._has_logged_problems = True
            logger.warning(format_problems("Problems in the dataset:", self._file_problems))
        if split.problems:
            skipped_note = ""
            if blocking_problems:
                skipped_note = f" ({len(self._get_rows(name)) - len(split)} images are skipped)"
            logger.warning(format_problems(f"Problems in the {name} split{skipped_note}:", split.problems))
        return split

    def inspect_split(self, name: str) -> Split:
        """Validate the split `name`, and return it without logging its problems or raising for them.

        Images with a blocking problem are excluded from the result, and are listed in its `problems`.

        Raises:
            UserError: If the dataset has no such split.
        """
        return build_split(name, self._table, self._get_rows(name), self._classes, self.config)

    def list_files(self) -> set[str]:
        """Return the paths of the images in all splits, relative to `root_directory`."""
        return self._layout.list_files()

    def write_split_lists(self, output_directory: Path) -> None:
        """Write `<split>.txt` for each split, in the format that `data.lists` reads."""
        self._layout.write_lists(output_directory)

    def _get_rows(self, name: str) -> np.ndarray:
        rows = self._layout.get_rows(name)
        if rows is None:
            raise UserError(
                f"The dataset in {self.root_directory} has no {name} split. "
                f"Its splits are: {', '.join(self.split_names)}."
            )
        return rows


def format_problems(heading: str, problems: Sequence[Problem]) -> str:
    """Return `heading`, followed by one indented line for each of the first `MAX_LISTED_PROBLEMS` problems."""
    lines = [heading, *(f"  {problem}" for problem in problems[:MAX_LISTED_PROBLEMS])]
    if len(problems) > MAX_LISTED_PROBLEMS:
        lines.append(f"  ... and {len(problems) - MAX_LISTED_PROBLEMS:,} more")
    return "\n".join(lines)
