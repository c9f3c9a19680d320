"""Building a `Split` from the rows of a record table, by validating each record against its image."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from xraydet.config.data import DataConfig
from xraydet.data.checks import validate_record
from xraydet.data.classes import DROPPED_LABEL, DatasetClasses, normalize_class_name
from xraydet.data.record_table import RecordTable
from xraydet.data.records import Problem, Record
from xraydet.data.split import BagGrouping, PackedStrings, Split
from xraydet.progress import track_progress
from xraydet.structures import GroundTruth

MAX_VALIDATED_BENIGN_IMAGES = 50_000
"""If a split has more benign images than this, they are opened on first use instead of when the split is built."""


def build_split(name: str, table: RecordTable, rows: np.ndarray, classes: DatasetClasses, config: DataConfig) -> Split:
    """Return the split of `rows`. Images with a blocking problem are excluded, and are listed in its `problems`."""
    image_sizes = np.zeros((len(rows), 2), np.int32)
    annotation_counts = np.zeros(len(rows), np.int64)
    is_valid = np.ones(len(rows), bool)
    annotations = []
    problems = []
    repeated_count = 0
    crowd_count = 0
    image_indices = _select_images_to_validate(table, rows)
    for index in track_progress(image_indices, f"Checking {name}", len(image_indices)):
        result = validate_record(table.get_record(rows[index]), classes, config)
        problems += result.problems
        is_valid[index] = not any(problem.blocking for problem in result.problems)
        if is_valid[index]:
            image_sizes[index] = result.image_size
            annotation_counts[index] = len(result.annotations)
            annotations += result.annotations
            repeated_count += result.repeated_count
            crowd_count += result.crowd_count

    summaries = []
    if crowd_count:
        treatment = "treated as objects" if config.crowd == "object" else "ignored in training and evaluation"
        summaries.append(
            f"{crowd_count:,} of {len(annotations):,} annotations in the {name} split are crowd regions, "
            f"which are {treatment}."
        )
    if repeated_count:
        summaries.append(f"Repeated annotations that are dropped from the {name} split: {repeated_count:,}.")

    rows = rows[is_valid]
    records_by_index = {
        index: table.records_by_row[row] for index, row in enumerate(rows.tolist()) if row in table.records_by_row
    }
    image_ids = [record.image_id for record in records_by_index.values() if record.image_id is not None]
    categories = _map_categories(records_by_index.values(), classes.labels_by_key)
    annotation_table = np.array(annotations, np.float64).reshape(-1, 7)
    return Split(
        name=name,
        class_names=classes.names,
        root_directory=table.root_directory,
        files=PackedStrings(table.files.select(rows)),
        image_sizes=image_sizes[is_valid],
        has_threat=table.has_threat[rows],
        annotation_offsets=np.append(0, annotation_counts[is_valid].cumsum()),
        annotations=_build_ground_truth(annotation_table),
        subsets=_build_subset_masks(records_by_index, len(rows)),
        views=_group_views(table, rows),
        image_ids=image_ids if len(image_ids) == len(rows) else None,
        categories=categories if len(categories) == len(rows) else None,
        problems=[*(Problem(table.root_directory, summary, blocking=False) for summary in summaries), *problems],
        class_map=classes.class_map,
        repeated_count=repeated_count,
        stated_areas=annotation_table[:, 6].copy(),
    )


def _select_images_to_validate(table: RecordTable, rows: np.ndarray) -> Sequence[int]:
    """Return indices into `rows`: all of them, or only those with a record if there are too many benign images."""
    benign_count = np.count_nonzero(~table.has_threat[rows])
    if benign_count <= MAX_VALIDATED_BENIGN_IMAGES:
        return range(len(rows))
    return [index for index, row in enumerate(rows.tolist()) if row in table.records_by_row]


def _group_views(table: RecordTable, rows: np.ndarray) -> BagGrouping | None:
    """Group the images at `rows` into bags. Return None if the dataset has no bag ids."""
    if not table.expected_view_counts:
        return None
    indices_by_bag_id: dict[str, int] = {}
    bag_indices = np.empty(len(rows), int)
    for index, row in enumerate(rows.tolist()):
        bag_id = table.bag_ids_by_row.get(row) or table.files[row]
        bag_indices[index] = indices_by_bag_id.setdefault(bag_id, len(indices_by_bag_id))
    expected_counts = [table.expected_view_counts[bag_id] for bag_id in indices_by_bag_id]
    return BagGrouping(bag_indices, PackedStrings(indices_by_bag_id), np.bincount(bag_indices) < expected_counts)


def _build_ground_truth(table: np.ndarray) -> GroundTruth:
    """Convert rows that start with x1, y1, x2, y2, label and crowd."""
    return GroundTruth(
        boxes=table[:, :4].astype(np.float32), labels=table[:, 4].astype(np.int64), crowd=table[:, 5].astype(bool)
    )


def _map_categories(records: Iterable[Record], labels_by_key: Mapping[str, int]) -> list[dict[int | str, int | None]]:
    """Return the label of each category id for each of `records` that has categories, with one mapping per file."""
    kept_labels = {key: label for key, label in labels_by_key.items() if label != DROPPED_LABEL}
    mappings_by_identity: dict[int, dict[int | str, int | None]] = {}
    mappings = []
    for record in records:
        if record.categories is None:
            continue
        if id(record.categories) not in mappings_by_identity:
            mappings_by_identity[id(record.categories)] = {
                category_id: kept_labels.get(normalize_class_name(name))
                for category_id, name in record.categories.items()
            }
        mappings.append(mappings_by_identity[id(record.categories)])
    return mappings


def _build_subset_masks(records_by_index: dict[int, Record], image_count: int) -> dict[str, np.ndarray]:
    """Return a bool [image_count] mask for each subset name, in alphabetical order."""
    subset_names = sorted({name for record in records_by_index.values() for name in record.subsets})
    masks = {name: np.zeros(image_count, bool) for name in subset_names}
    for index, record in records_by_index.items():
        for name in record.subsets:
            masks[name][index] = True
    return masks
