"""The rows of each split: as the reader or `data.lists` states them, or as they are drawn."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from xraydet.config.data import SPLITTING_OPTIONS, DataConfig
from xraydet.data.record_table import RecordTable
from xraydet.data.records import SPLIT_NAMES, Listing
from xraydet.data.split_assignment import TRAIN_INDEX, UNASSIGNED, assign_folds, assign_splits
from xraydet.data.split_groups import ImageGroups, group_images
from xraydet.data.split_lists import read_split_lists
from xraydet.errors import UserError
from xraydet.files import read_json, write_json, write_text

FOLD_FILE = "fold.json"
"""Beside split lists, the options of the fold that they hold. With the same options, they are not partitioned again."""

logger = logging.getLogger(__name__)


class SplitLayout:
    """The partition of a dataset's rows into splits. Splits are drawn on first use, since that may decode images.

    Args:
        table: The dataset's records.
        listing: Provides the split fractions.
        config: The options for splitting, and `limit`.

    Raises:
        UserError: If `config.lists` cannot be read.
    """

    def __init__(self, table: RecordTable, listing: Listing, config: DataConfig) -> None:
        self._table = table
        self._listing = listing
        self._config = config
        self._needs_folds = config.folds is not None
        self._is_drawn = np.zeros(len(table), bool)
        if config.lists:
            self._given_rows = read_split_lists(Path(config.lists), table)
            fold_path = Path(config.lists, FOLD_FILE)
            self._needs_folds &= not (fold_path.is_file() and read_json(fold_path) == self._describe_fold())
        else:
            self._given_rows = _group_rows_by_split(table.assigned_splits)
            self._is_drawn = table.assigned_splits == UNASSIGNED
            if not len(self._given_rows["val"]):
                self._is_drawn |= table.assigned_splits == TRAIN_INDEX
            if config.group_by and not (self._needs_folds or self._is_drawn.any()):
                logger.warning("data.group_by has no effect, because the dataset defines all its splits.")

    @cached_property
    def rows_by_split(self) -> dict[str, np.ndarray]:
        """The ordered rows of each split that has images."""
        rows_by_split = self._draw_splits()
        return {name: self._order_rows(rows_by_split[name]) for name in SPLIT_NAMES if len(rows_by_split.get(name, ()))}

    def get_rows(self, name: str) -> np.ndarray | None:
        """Return the ordered rows of a split, or None if it has none. A given test split needs no drawing."""
        has_drawn_test_rows = (self._table.assigned_splits[self._is_drawn] == UNASSIGNED).any()
        if name == "test" and not has_drawn_test_rows and len(self._given_rows.get(name, ())):
            return self._order_rows(self._given_rows[name])
        return self.rows_by_split.get(name)

    def list_files(self) -> set[str]:
        """Return the relative paths of the images in all splits. Without `limit`, that needs no drawing."""
        if self._config.limit:
            rows = np.concatenate([np.zeros(0, int), *self.rows_by_split.values()])
        else:
            rows = np.concatenate([np.flatnonzero(self._is_drawn), *self._given_rows.values()])
        return set(self._table.files.select(rows))

    def write_lists(self, output_directory: Path) -> None:
        """Write `<split>.txt` for each split, and `FOLD_FILE` if they hold a fold."""
        for name, rows in self.rows_by_split.items():
            write_text(
                output_directory / f"{name}.txt", "".join(f"{file}\n" for file in self._table.files.select(rows))
            )
        if self._config.folds:
            write_json(output_directory / FOLD_FILE, self._describe_fold())
        else:
            (output_directory / FOLD_FILE).unlink(missing_ok=True)

    def _describe_fold(self) -> dict[str, Any]:
        return {option: getattr(self._config, option) for option in SPLITTING_OPTIONS}

    def _draw_splits(self) -> dict[str, np.ndarray]:
        table = self._table
        is_grouped = self._is_drawn.copy()
        if self._needs_folds:
            is_grouped[_concatenate_train_and_val(self._given_rows)] = True
        if not is_grouped.any():
            return self._given_rows
        groups = ImageGroups(table.bag_hashes.copy(), np.ones(len(table), np.int32))
        groups.hashes[is_grouped], groups.sizes[is_grouped] = group_images(
            table, np.flatnonzero(is_grouped), self._config
        )
        rows_by_split = self._given_rows
        if self._is_drawn.any():
            split_indices = assign_splits(
                table.assigned_splits, groups.hashes, table.has_threat, self._listing, groups.sizes
            )
            rows_by_split = _group_rows_by_split(split_indices)
        if self._needs_folds:
            return rows_by_split | self._draw_fold(_concatenate_train_and_val(rows_by_split), groups)
        return rows_by_split

    def _draw_fold(self, rows: np.ndarray, groups: ImageGroups) -> dict[str, np.ndarray]:
        """Partition `rows` into the train and val splits of `data.fold`. An image with several rows keeps one."""
        fold_count = self._config.folds
        assert fold_count is not None
        rows = np.array(list(dict(zip(self._table.files.select(rows), rows.tolist(), strict=True)).values()), int)
        if (group_count := len(np.unique(groups.hashes[rows]))) < fold_count:
            raise UserError(
                f"data.folds={fold_count} exceeds the {group_count} bags or groups in train and val. Reduce it."
            )
        folds = assign_folds(groups.hashes[rows], groups.sizes[rows], self._table.has_threat[rows], fold_count)
        is_val = folds == self._config.fold
        return {"train": rows[~is_val], "val": rows[is_val]}

    def _order_rows(self, rows: np.ndarray) -> np.ndarray:
        """Keep the `data.limit` rows with the lowest bag hashes, and sort by path.

        COCO data is sorted by image id, because pycocotools breaks score ties in that order.
        """
        table = self._table
        if self._config.limit:
            rows = rows[np.argsort(table.bag_hashes[rows], kind="stable")[: self._config.limit]]
        files = table.files.select(rows)
        rows = rows[sorted(range(len(rows)), key=files.__getitem__)]
        image_ids = {
            row: record.image_id for row, record in table.records_by_row.items() if isinstance(record.image_id, int)
        }
        return np.array(sorted(rows.tolist(), key=lambda row: image_ids.get(row, 0))) if image_ids else rows


def _group_rows_by_split(split_indices: np.ndarray) -> dict[str, np.ndarray]:
    return {name: np.flatnonzero(split_indices == index) for index, name in enumerate(SPLIT_NAMES)}


def _concatenate_train_and_val(rows_by_split: dict[str, np.ndarray]) -> np.ndarray:
    return np.concatenate([rows_by_split.get(name, np.zeros(0, int)) for name in ("train", "val")])
