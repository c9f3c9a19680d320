"""Tables, and their Markdown and CSV forms. Text is escaped, so that it is neither markup nor a formula."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import groupby
from string import ascii_lowercase
from typing import NamedTuple

from xraydet.analysis.intervals import Difference
from xraydet.files import format_csv

TICK = "✓"


class Mean(NamedTuple):
    """A mean with its standard deviation, which is None for one sample. The field names are part of the CSV headers."""

    value: float
    deviation: float | None = None


Cell = str | int | bool | Decimal | Mean | Difference | None
"""A bool is a tick, a Decimal is a quoted value with the digits of its source, and None is a missing value."""


class Column(NamedTuple):
    """One column of a table.

    Attributes:
        header: Its title.
        select_best: `max` or `min`, to select the means that are bold. None selects none.
        digits: The number of decimals of a `Mean` or a `Difference`, except in CSV.
        is_key: Whether it identifies the row. Such columns are left-aligned, and repeated where a table is split.
    """

    header: str
    select_best: Callable[[list[float]], float] | None = None
    digits: int = 1
    is_key: bool = False


class Row(NamedTuple):
    """One row of a table.

    Attributes:
        cells: One for each column.
        group: The best values are selected among adjacent rows with the same group and source.
        source: The publication that the row is quoted from, or None if it was measured.
    """

    cells: Sequence[Cell]
    group: str = ""
    source: str | None = None


class FormattedCell(NamedTuple):
    """A cell as unescaped, single-line text. `mark` is the letter of a footnote."""

    text: str
    is_best: bool = False
    is_quoted: bool = False
    mark: str = ""


FormattedRow = list[FormattedCell]


@dataclass
class Table:
    """One table of a report.

    Attributes:
        name: The stem of its `.csv` and `.tex` files.
        title: Its heading.
        columns: At least one of them is a key.
        rows: The rows below the header.
        notes: Sentences below the table.
    """

    name: str
    title: str
    columns: Sequence[Column]
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def format_headers(self) -> list[str]:
        """Return the title of each column as unescaped, single-line text."""
        return [_collapse_whitespace(column.header) for column in self.columns]

    def format_sections(self) -> list[list[FormattedRow]]:
        """Return the rows in sections, each of which has one group and is either measured or quoted."""
        marks = self._assign_footnote_marks()
        marked_index = max(index for index, column in enumerate(self.columns) if column.is_key)
        sections = []
        for _, section in groupby(self.rows, lambda row: (row.group, row.source is None)):
            rows = list(section)
            formatted_columns = [_format_column(column, rows, index) for index, column in enumerate(self.columns)]
            formatted_rows = list(map(list, zip(*formatted_columns, strict=True)))
            for row, cells in zip(rows, formatted_rows, strict=True):
                if row.source:
                    cells[marked_index] = cells[marked_index]._replace(mark=marks[row.source])
            sections.append(formatted_rows)
        return sections

    def format_footnotes(self) -> list[tuple[str, str]]:
        """Return the mark and the text of each quoted source, and then each of `notes` with an empty mark."""
        footnotes = [(mark, f"Quoted from {source}.") for source, mark in self._assign_footnote_marks().items()]
        return [*footnotes, *(("", _collapse_whitespace(note)) for note in self.notes)]

    def format_rows(self) -> list[list[str]]:
        """Return the header row and all other rows as plain text."""
        rows = (row for section in self.format_sections() for row in section)
        texts = ([f"{cell.text} (quoted)" if cell.mark else cell.text for cell in row] for row in rows)
        return [self.format_headers(), *texts]

    def to_markdown(self) -> str:
        """Return the table and its footnotes. The best values are bold, and quoted rows are italic."""
        header = list(map(escape_markdown, self.format_headers()))
        separator = ["---" if column.is_key else "---:" for column in self.columns]
        rows = (list(map(_format_markdown_cell, row)) for section in self.format_sections() for row in section)
        lines = [f"| {' | '.join(row)} |\n" for row in (header, separator, *rows)]
        for mark, text in self.format_footnotes():
            lines.append(f"\n{f'<sup>{mark}</sup> ' if mark else ''}{escape_markdown(text)}\n")
        return "".join(lines)

    def to_csv(self) -> str:
        """Return unrounded values, with a separate column for each field of a `Mean` or a `Difference`."""
        columns: list[list[object]] = []
        for index, column in enumerate(self.columns):
            cells = [row.cells[index] for row in self.rows]
            values = (cell.value if isinstance(cell, Mean | Difference) else cell for cell in cells)
            columns.append([column.header, *values])
            extra_fields = next((cell._fields[1:] for cell in cells if isinstance(cell, Mean | Difference)), ())
            for field_name in extra_fields:
                columns.append([f"{column.header} {field_name}", *(getattr(cell, field_name, None) for cell in cells)])
        if any(row.source for row in self.rows):
            columns.append(["Quoted from", *(row.source for row in self.rows)])
        return format_csv(zip(*columns, strict=True))

    def _assign_footnote_marks(self) -> dict[str, str]:
        sources = dict.fromkeys(row.source for row in self.rows if row.source)
        return {source: ascii_lowercase[index] for index, source in enumerate(sources)}


def escape_markdown(text: str) -> str:
    """Collapse whitespace and escape markup. An underscore inside a word is not markup, and is not escaped."""
    return re.sub(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _collapse_whitespace(text))


def _format_column(column: Column, rows: Sequence[Row], index: int) -> list[FormattedCell]:
    """Format the cells at `index`. Means that are equal at `column.digits` tie, and a single mean is never the best."""
    cells = [row.cells[index] for row in rows]
    values = [round(cell.value, column.digits) if isinstance(cell, Mean) else None for cell in cells]
    candidates = [value for value in values if value is not None]
    best_value = column.select_best(candidates) if column.select_best and len(candidates) > 1 else None
    return [
        FormattedCell(_format_cell(cell, column.digits), value is not None and value == best_value, bool(row.source))
        for row, cell, value in zip(rows, cells, values, strict=True)
    ]


def _format_cell(cell: Cell, digits: int) -> str:
    if isinstance(cell, Difference):
        value, low, high = (f"{number:+z.{digits}f}" for number in (cell.value, cell.low, cell.high))
        footnote_mark = "" if cell.covers_seeds else " †"
        return f"{value} ({low} to {high}){footnote_mark}"
    if isinstance(cell, Mean):
        return " ± ".join(f"{number:.{digits}f}" for number in cell if number is not None)
    if isinstance(cell, bool):
        return TICK if cell else ""
    return "n/a" if cell is None else _collapse_whitespace(str(cell))


def _format_markdown_cell(cell: FormattedCell) -> str:
    emphasis = "**" if cell.is_best else "*" if cell.is_quoted and cell.text else ""
    return f"{emphasis}{escape_markdown(cell.text)}{emphasis}{f'<sup>{cell.mark}</sup>' if cell.mark else ''}"


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())
