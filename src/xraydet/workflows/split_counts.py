"""The table of a dataset's contents that `audit` and `convert` log."""

from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate


def format_split_counts(counts_by_split: Mapping[str, Mapping[str, Any]], class_names: Sequence[str]) -> str:
    """Return a table with a column for each split, from its counts `images`, `benign` and `boxes` by class name."""
    split_counts = counts_by_split.values()
    rows = [[key, *(counts[key] for counts in split_counts)] for key in ("images", "benign")]
    rows += [[f"- {name}", *(counts["boxes"][name] for counts in split_counts)] for name in class_names]
    return tabulate(rows, ["", *counts_by_split])
