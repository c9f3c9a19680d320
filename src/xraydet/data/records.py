"""The types that a dataset reader returns.

A reader is a function `read_my_dataset(root: Path, *, options) -> Listing`, registered in `DATASETS`. It only parses
the annotation files. `DatasetIndex` then assigns splits, matches class names and validates boxes against images, in the
same way for every reader.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from xraydet.errors import FileError

SPLIT_NAMES = ("train", "val", "test")


class Problem(NamedTuple):
    """An error or a warning about one file of a dataset.

    Attributes:
        file: Path of the image, label file or directory.
        message: The cause and, if there is one, the remedy.
        line: Line number in `file`, starting at 1.
        blocking: True for an error, which aborts training and evaluation unless `data.skip_bad` is set. False for a
            warning.
    """

    file: str
    message: str
    line: int | None = None
    blocking: bool = True

    @classmethod
    def from_error(cls, error: FileError) -> Problem:
        """Convert `error` to a blocking problem."""
        return cls(error.file, error.message, error.line)

    def __str__(self) -> str:
        return str(FileError(self.file, self.message, self.line))


class Item(NamedTuple):
    """One object annotation.

    Attributes:
        label: Class name. Letter case and surrounding whitespace are ignored.
        box: (x1, y1, x2, y2) in pixels, or normalized to [0, 1] if `Record.relative` is set.
        line: Line number in the label file, for error messages.
        crowd: Whether this is a COCO crowd region, which is ignored in training and evaluation.
        area: The object's area in square pixels, if the label file states one, such as that of a mask.
    """

    label: str
    box: tuple[float, ...]
    line: int | None = None
    crowd: bool = False
    area: float | None = None


class Record(NamedTuple):
    """One image and its annotations.

    Attributes:
        image: Path of the image file.
        items: The annotations. An empty sequence marks a benign image. None marks an unlabeled image, which is
            excluded from all splits.
        split: "train", "val" or "test". If None, a split is assigned according to `Listing.shares`.
        label_file: Path of the file that the annotations were read from, for error messages.
        bag: Id that the views of one bag have in common. They are assigned to the same split and get one screening
            decision. If None, the id is derived from the DICOS bag ID, or from the file name and `data.views`.
        subsets: Names of the evaluation subsets that contain the image, such as "OL1".
        threat: Whether the bag contains a threat even if this image has no annotation.
        relative: Whether the boxes are normalized by the image's width and height.
        labelled_size: (height, width) in pixels according to the label file.
        image_id: Id of the image in COCO results.
        problems: The errors and warnings from parsing this record.
        categories: The class name of each category id in the COCO file that lists the image. The records of one file
            share one object.
    """

    image: str
    items: Sequence[Item] | None = ()
    split: str | None = None
    label_file: str | None = None
    bag: str | None = None
    subsets: tuple[str, ...] = ()
    threat: bool = False
    relative: bool = False
    labelled_size: tuple[float, float] | None = None
    image_id: int | str | None = None
    problems: Sequence[Problem] = ()
    categories: Mapping[int | str, str] | None = None


@dataclass
class Listing:
    """The records and metadata of a dataset.

    Attributes:
        folder: The root directory. Images are identified by their paths relative to it.
        records: Iterated once. It may be a generator, and may append to `problems` while it runs.
        classes: Class names in label order. If None, the names that occur in `records`, in alphabetical order.
        shares: Fractions of train, val and test, for the records that have no split.
        val_share: Fraction of the train records that is moved to val if no record is in val.
        problems: The errors and warnings that belong to no record.
    """

    folder: Path
    records: Iterable[Record]
    classes: Sequence[str] | None = None
    shares: tuple[float, float, float] = (0.7, 0.2, 0.1)
    val_share: float = 0.1
    problems: list[Problem] = field(default_factory=list)
