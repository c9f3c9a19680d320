"""The records of a reader's listing, stored compactly by row."""

import os
import posixpath
from array import array
from collections import Counter
from collections.abc import Iterator

import numpy as np

from xraydet.config.data import DataConfig
from xraydet.data.dicos.bags import format_bag_name, get_bag_id, read_candidate_header
from xraydet.data.directories import get_stem
from xraydet.data.records import SPLIT_NAMES, Item, Listing, Problem, Record
from xraydet.data.split import PackedStrings
from xraydet.data.split_assignment import UNASSIGNED, hash_bag_id
from xraydet.data.views import parse_bag_and_view
from xraydet.progress import track_progress

_METADATA_FIELDS = slice(Record._fields.index("label_file"), None)  # all but image, items and split
_DEFAULT_METADATA = Record("")[_METADATA_FIELDS]


class RecordTable:
    """The N labeled records of a dataset. A row is an index into them. An image has a row for each of its splits.

    Args:
        listing: The result of a reader. Its `records` are consumed.
        config: Provides `views` and `split_seed`.

    Attributes:
        root_directory: The directory to which `files` are relative.
        files: The image path of each row.
        assigned_splits: int [N], the reader's assignment: an index into `SPLIT_NAMES`, or `UNASSIGNED`.
        bag_hashes: uint64 [N], the result of `hash_bag_id` for the bag id or the stem.
        has_threat: bool [N], whether the image, or another view of its bag, has a threat.
        records_by_row: The records, without those of benign images that have no metadata, to save memory.
        bag_ids_by_row: The bag id of each row that has one.
        dicos_bag_ids: The bag ids that come from DICOS headers.
        expected_view_counts: The number of views of each bag id.
        unlabeled_records: The records that have no row, because their images are unlabeled.
    """

    def __init__(self, listing: Listing, config: DataConfig) -> None:
        self.root_directory = str(listing.folder)
        self.records_by_row: dict[int, Record] = {}
        self.dicos_bag_ids: set[str] = set()
        self.expected_view_counts: Counter[str] = Counter()
        self.unlabeled_records: list[Record] = []

        files: list[str] = []
        assigned_splits = array("b")
        bag_hashes = array("Q")
        root_prefix = os.path.join(self.root_directory, "")
        for record in track_progress(listing.records, "Reading labels", None):
            file = os.fspath(record.image).removeprefix(root_prefix).replace(os.sep, "/")
            if record.bag:
                split_key = record.bag
                self.expected_view_counts[record.bag] += 1
            elif config.views and (dicos_id := get_bag_id(read_candidate_header(os.fspath(record.image)))):
                split_key = format_bag_name(dicos_id)
                bag_id = posixpath.join(posixpath.dirname(file), split_key)
                record = record._replace(bag=bag_id)
                self.dicos_bag_ids.add(bag_id)
                if match := parse_bag_and_view(file, config.views):
                    record = record._replace(subsets=(*record.subsets, match[1]))
                    self.expected_view_counts[bag_id] = len(config.views)
                else:
                    self.expected_view_counts[bag_id] += 1
            elif match := parse_bag_and_view(file, config.views):
                bag_id, view_name = match
                record = record._replace(bag=bag_id, subsets=(*record.subsets, view_name))
                split_key = os.path.basename(bag_id)
                self.expected_view_counts[bag_id] = len(config.views)
            else:
                # Roboflow names its augmented copies of `x.jpg` as `x_jpg.rf.<hash>.jpg`. They must share a split.
                split_key = get_stem(file).partition(".rf.")[0]
            if record.items is None:
                self.unlabeled_records.append(record)
                continue
            if record.items or record[_METADATA_FIELDS] != _DEFAULT_METADATA:
                self.records_by_row[len(files)] = record
            files.append(file)
            assigned_splits.append(UNASSIGNED if record.split is None else SPLIT_NAMES.index(record.split))
            bag_hashes.append(hash_bag_id(split_key, config.split_seed))

        self.files = PackedStrings(files)
        self.assigned_splits = np.array(assigned_splits)
        self.bag_hashes = np.array(bag_hashes)
        self.bag_ids_by_row = {row: record.bag for row, record in self.records_by_row.items() if record.bag}
        self.has_threat = self._compute_threat_mask()

    def __len__(self) -> int:
        return len(self.files)

    def get_image_path(self, row: int) -> str:
        """Return `files[row]` joined to `root_directory`."""
        return os.path.join(self.root_directory, self.files[row])

    def get_record(self, row: int) -> Record:
        """Return the record at `row`, which is built on demand for a benign image without metadata."""
        return self.records_by_row.get(row) or Record(self.get_image_path(row))

    def iterate_annotations(self) -> Iterator[Item]:
        """Yield the annotations of all images. An image that has several rows counts once."""
        records_by_image = {record.image: record for record in self.records_by_row.values()}
        for record in records_by_image.values():
            yield from record.items or ()

    def describe_unlabeled_records(self) -> list[Problem]:
        """Return a summary of the annotation coverage, followed by the problems of each unlabeled image."""
        if not self.unlabeled_records:
            return []
        annotated_count = sum(bool(record.items) for record in self.records_by_row.values())
        unlabeled_count = len(self.unlabeled_records)
        total_count = annotated_count + unlabeled_count
        summary = (
            f"Annotations cover {annotated_count:,} of the {total_count:,} images that may contain a threat "
            f"({annotated_count / total_count:.0%}). The other {unlabeled_count:,} are skipped, not treated as benign."
        )
        problems = [Problem(self.root_directory, summary, blocking=False)]
        for record in self.unlabeled_records:
            problems += record.problems or [Problem(record.image, "The image is unlabeled.", blocking=False)]
        return problems

    def _compute_threat_mask(self) -> np.ndarray:
        has_threat = np.zeros(len(self), bool)
        has_threat[[row for row, record in self.records_by_row.items() if record.items or record.threat]] = True
        threat_bag_ids = {bag_id for row, bag_id in self.bag_ids_by_row.items() if has_threat[row]}
        has_threat[[row for row, bag_id in self.bag_ids_by_row.items() if bag_id in threat_bag_ids]] = True
        return has_threat
