"""The results that the papers print, which a report quotes beside its own."""

from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from xraydet.data.classes import normalize_class_name
from xraydet.files import read_yaml

PUBLISHED_RESULTS_PATH = Path(__file__).with_name("published.yaml")
CLASS_COLUMN_PREFIX = "ap50 "


class PublishedResult(NamedTuple):
    """One row of a paper's table.

    Attributes:
        source: The paper and the table.
        dataset: The `data.name` of the dataset.
        model: The model's name.
        subset: The name of the subset, or None for the whole test split.
        device: The GPU on which the speed was measured, if the row has one.
        values: By key of `metrics.json` or `profile.json`, in the units of a report's tables.
        class_ap50: By normalized class name, in percent.
    """

    source: str
    dataset: str
    model: str
    subset: str | None
    device: str | None
    values: dict[str, Decimal]
    class_ap50: dict[str, Decimal]

    def get_cells(self, keys: Iterable[str]) -> list[Decimal | str]:
        """Return the value of each of `keys`, or an empty string if the paper does not give it."""
        return [self.values.get(key, "") for key in keys]


def load_published_results() -> list[PublishedResult]:
    """Return the rows of all tables."""
    results = []
    for table in read_yaml(PUBLISHED_RESULTS_PATH, convert_scalars=False):
        for subset, rows in (table.get("subsets") or {None: table["rows"]}).items():
            for model, texts in rows.items():
                result = PublishedResult(table["source"], table["dataset"], model, subset, table.get("device"), {}, {})
                for key, text in zip(table["columns"], texts, strict=True):
                    if key.startswith(CLASS_COLUMN_PREFIX):
                        result.class_ap50[normalize_class_name(key.removeprefix(CLASS_COLUMN_PREFIX))] = Decimal(text)
                    elif text:
                        result.values[key] = Decimal(text)
                results.append(result)
    return results
