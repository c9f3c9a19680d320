"""Parsing and error reporting that several readers share."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from xraydet.data.records import Item, Problem, Record
from xraydet.errors import FileError, UserError
from xraydet.files import MIB, read_lines

MAX_LABEL_BYTES = 4 * MIB
"""The size limit of the label file of one image."""
ANNOTATION_LINE_PATTERN = re.compile(r"\S([\s,;]+[-+.\d][-+.\deE]*){4}$")
"""Matches the end of a line of a YOLO or OPIXray label file: a class and at least four numbers."""
MAX_SEARCHED_CHARACTERS = 500
"""Only this many characters at the end of a line are searched, which bounds the pattern's backtracking."""


def build_missing_dataset_error(dataset_name: str, root: Path, layout: str, source: str | None = None) -> UserError:
    """Return the error for a `data.root` that does not contain the dataset.

    Args:
        dataset_name: The name of the dataset or format.
        root: The value of `data.root`.
        layout: An indented description of the expected files.
        source: Where the dataset can be requested. None for a generic format.
    """
    lines = [f"There is no {dataset_name} data in {root}."]
    if source:
        lines.append(f"xraydet does not include this dataset. Request it from {source}.")
    lines.append("data.root, which defaults to a directory under $XRAYDET_DATA, must have this layout:")
    lines.append(layout)
    return UserError("\n".join(lines))


def parse_floats(values: Sequence[object]) -> tuple[float, ...]:
    """Convert `values` to floats.

    Raises:
        ValueError: If a value is not a number. The message is meant for the user.
    """
    try:
        return tuple(map(float, values))  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        excerpt = " ".join(map(str, values))[:80]
        raise ValueError(f"Expected numbers, got '{excerpt}'. Use '.' as the decimal separator.") from None


def is_annotation_line(line: str) -> bool:
    """Return whether a stripped, non-blank line ends like a line of a YOLO or OPIXray label file."""
    return not line[-1].isalpha() and ANNOTATION_LINE_PATTERN.search(line[-MAX_SEARCHED_CHARACTERS:]) is not None


def may_contain_annotations(path: str, *, if_empty: bool = False, if_unreadable: bool = True) -> bool:
    """Return whether a text file has an annotation line, unlike an image list or a class file.

    Args:
        path: Path of the file.
        if_empty: The result for a file that has only blank lines.
        if_unreadable: The result for a file that cannot be read, or exceeds `MAX_LABEL_BYTES`.
    """
    try:
        lines = [line for _, line in read_lines(path, MAX_LABEL_BYTES)]
    except FileError:
        return if_unreadable
    return any(map(is_annotation_line, lines)) if lines else if_empty


def load_text_annotations(record: Record, label_file: str, parse_line: Callable[[list[str], int], Item]) -> Record:
    """Return `record` with the annotations of a text file that has one per line.

    Errors are stored in `problems`. They also set `threat`, so that a malformed file never makes an image benign.

    Args:
        record: The record of the image.
        label_file: Path of the text file.
        parse_line: Takes the whitespace-separated fields and the number of a line. Raises ValueError if it is invalid.
    """
    annotations = []
    problems = []
    try:
        for line_number, line in read_lines(label_file, MAX_LABEL_BYTES):
            try:
                annotations.append(parse_line(line.split(), line_number))
            except ValueError as error:
                problems.append(Problem(label_file, str(error), line_number))
    except FileError as error:
        problems.append(Problem.from_error(error))
    has_threat = record.threat or bool(problems)
    return record._replace(items=annotations, label_file=label_file, problems=problems, threat=has_threat)


def build_missing_image_record(label_file: str, split: str | None = None) -> Record:
    """Return a record for a label file that has no image.

    The record takes part in split assignment, so the other images keep their splits. Validation then reports it.
    """
    image_path = str(Path(label_file).with_suffix(".jpg"))
    return Record(image_path, split=split, label_file=label_file, threat=True)
