"""Writing and reading detections, in the format of `predictions.json` and as COCO results."""

import json
import logging
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NotRequired, TypedDict

import numpy as np
from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from xraydet.data.classes import DROPPED_LABEL, map_class_indices
from xraydet.data.split import Split
from xraydet.errors import FileError
from xraydet.evaluation.decision import BagDecision, Decision, Status
from xraydet.evaluation.image_lookup import ImageId, ImageIdKind, ImageLookup
from xraydet.evaluation.relabeling import relabel_detections
from xraydet.faults import Cause, Fault
from xraydet.files import open_atomic, read_json
from xraydet.structures import Detections

Box = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
Score = Annotated[float, Field(ge=0, le=1)]
CategoryId = int | str
DetectionRow = tuple[float, ...]  # image index, score, x1, y1, x2, y2

MAX_NORMALIZED_COORDINATE = 1.5
"""If no coordinate in a file exceeds this, its boxes are fractions of the image size, which may overshoot 1."""

log = logging.getLogger(__name__)


class _DetectionEntry(TypedDict):
    label: str
    score: Score
    box: Box  # xyxy


class _ImageEntry(TypedDict):
    file: str
    status: NotRequired[Status]
    cause: NotRequired[Cause]
    detections: list[_DetectionEntry]


class _CocoEntry(TypedDict):
    image_id: ImageId
    category_id: CategoryId
    score: Score
    bbox: Box  # xywh
    file_name: NotRequired[str | None]
    category_name: NotRequired[Annotated[str, Field(coerce_numbers_to_str=True)] | None]


class _ClassAssignment(NamedTuple):
    """The classes of the D detections in a file, which has K distinct ones.

    Attributes:
        source_labels: int64 [D], from 0 to K - 1.
        dataset_labels: int64 [K], the split's label for each source label, or `DROPPED_LABEL`.
    """

    source_labels: np.ndarray
    dataset_labels: np.ndarray


def build_bag_entries(
    bag_name: str | None, files: Iterable[str], decision: Decision, class_names: Sequence[str]
) -> list[dict[str, Any]]:
    """Return the `predictions.json` entry of each view of a bag, with its own detections and the bag's status.

    Args:
        bag_name: None if the bag is a single image.
        files: The path of each view, in the order of `decision.detections`.
        decision: The verdict on the bag.
        class_names: The name of each label.
    """
    entries = []
    for file, detections in zip(files, decision.detections, strict=True):
        rows = zip(detections.labels.tolist(), detections.scores.tolist(), detections.boxes.tolist(), strict=True)
        entry = {
            "file": file,
            "bag": bag_name,
            "status": decision.status,
            "detections": [{"label": class_names[label], "score": score, "box": box} for label, score, box in rows],
            "cause": decision.cause,
            "error": decision.error,
        }
        entries.append({key: value for key, value in entry.items() if value is not None})
    return entries


def build_split_entries(
    split: Split, bag_decisions: Iterable[BagDecision], min_score: float = 0
) -> Iterator[dict[str, Any]]:
    """Yield the `predictions.json` entries of a split, bag by bag. Detections below `min_score` are not listed."""
    for bag_name, image_indices, decision in bag_decisions:
        files = [split.files[index] for index in image_indices]
        detections = [view.select(view.scores >= min_score) for view in decision.detections]
        yield from build_bag_entries(bag_name, files, decision._replace(detections=detections), split.class_names)


def build_coco_entry(
    image_id: ImageId, file: str, category_id: CategoryId, class_name: str, score: float, box: Sequence[float]
) -> dict[str, Any]:
    """Return one COCO result. `box` is xyxy, and is converted to xywh.

    `file` and `class_name` identify the image and the class where ids do not. pycocotools ignores both.
    """
    x1, y1, x2, y2 = box
    return {
        "image_id": image_id,
        "category_id": category_id,
        "bbox": [x1, y1, x2 - x1, y2 - y1],
        "score": score,
        "file_name": file,
        "category_name": class_name,
    }


def build_coco_entries(split: Split, detections: Sequence[Detections]) -> Iterator[dict[str, Any]]:
    """Yield COCO results with the ids of each image's annotation file. `split` must come from a COCO dataset."""
    assert split.image_ids is not None
    assert split.categories is not None
    distinct_categories = {id(categories): categories for categories in split.categories}
    category_ids = {
        key: _list_category_ids(categories, len(split.class_names)) for key, categories in distinct_categories.items()
    }
    for image_index, image_detections in enumerate(detections):
        image_id = split.image_ids[image_index]
        file = split.files[image_index]
        file_category_ids = category_ids[id(split.categories[image_index])]
        scores = image_detections.scores.tolist()
        boxes = image_detections.boxes.tolist()
        for label, score, box in zip(image_detections.labels, scores, boxes, strict=True):
            yield build_coco_entry(image_id, file, file_category_ids[label], split.class_names[label], score, box)


def _list_category_ids(categories: Mapping[CategoryId, int | None], class_count: int) -> list[CategoryId]:
    """Return the first id in `categories` for each label. A class that the annotation file lacks gets an unused id."""
    id_by_label = {label: category_id for category_id, label in reversed(list(categories.items()))}
    first_unused_id = 1 + max((int(key) for key in categories if str(key).isdecimal()), default=0)
    return [id_by_label.get(label, first_unused_id + label) for label in range(class_count)]


def encode_json_line(entry: dict[str, Any]) -> bytes:
    """Encode `entry` as UTF-8 JSON without a newline. Undecodable bytes in file names are escaped."""
    return json.dumps(entry, ensure_ascii=False).encode(errors="backslashreplace")


def write_json_list(path: Path, lines: Iterable[bytes]) -> None:
    """Write encoded JSON values as a list with one element per line, in constant memory."""
    with open_atomic(path) as file:
        file.write(b"[")
        for index, line in enumerate(lines):
            separator = b",\n" if index else b"\n"
            file.write(separator + line.rstrip())
        file.write(b"\n]\n")


def read_predictions(
    path: Path,
    split: Split,
    *,
    first_category_id: int | None = None,
    classes: Sequence[str] | None = None,
    image_ids: ImageIdKind = "auto",
) -> tuple[list[Detections], dict[int, Fault]]:
    """Read a `predictions.json` file or a list of COCO results, and apply `split.class_map` to its classes.

    Args:
        path: The file. Its format is recognized from its content.
        split: The split that the predictions are for.
        first_category_id: For COCO results, the id of the first of `classes`; the others follow consecutively. None
            selects the dataset's own category ids, which only COCO datasets have.
        classes: For COCO results, the class names in the order of their ids. By default, the `category_name` of each
            result if all have one, and otherwise the classes of `split`.
        image_ids: For COCO results without `file_name`, whether `image_id` is the dataset's id or a file stem.

    Returns:
        The detections of each image of `split`, sorted by descending score, and by image index the faults of the images
        that have the status `error` in the file.

    Raises:
        UserError: If the file is malformed, or an entry does not match exactly one image and one class of `split`.
    """
    content = read_json(path)
    first_entry = content[0] if isinstance(content, list) and content else None
    faults: dict[int, Fault] = {}
    if isinstance(first_entry, dict) and "detections" in first_entry:
        rows, assignment, faults = _parse_image_entries(
            _validate_entries(content, list[_ImageEntry], path), path, split
        )
    elif entries := _validate_entries(content, list[_CocoEntry], path):
        rows, assignment = _parse_coco_entries(entries, path, split, first_category_id, classes, image_ids)
    else:
        log.warning("%s has no results, so every annotation is missed.", path)
        rows, assignment = [], _assign_classes_by_name([], path, split)
    table = np.array(rows, np.float64).reshape(-1, 6)
    _require_pixel_coordinates(table[:, 2:], path)
    if dropped_count := np.count_nonzero(assignment.dataset_labels[assignment.source_labels] == DROPPED_LABEL):
        log.info("%d detections are not scored, because data.class_map drops their classes.", dropped_count)
    return _group_rows_by_image(table, assignment, len(split)), faults


def _validate_entries[Entries](content: Any, schema: type[Entries], path: Path) -> Entries:
    try:
        return TypeAdapter(schema).validate_python(content)
    except ValidationError as validation_error:
        error = validation_error.errors()[0]
        location = ".".join(map(str, error["loc"])) or "the top level"
        message = f"The file is neither a predictions.json nor COCO results. At {location}: {error['msg']}."
        raise FileError(path, message) from None


def _require_pixel_coordinates(boxes: np.ndarray, path: Path) -> None:
    if boxes.size and boxes.max() <= MAX_NORMALIZED_COORDINATE and (boxes % 1).any():
        message = f"Its boxes look normalized: the largest coordinate is {boxes.max():g}. Convert them to pixels."
        raise FileError(path, message)


def _group_rows_by_image(table: np.ndarray, assignment: _ClassAssignment, image_count: int) -> list[Detections]:
    """Return the detections of each image, with the split's labels. `table` is [D, 6], with `DetectionRow`s."""
    order = np.lexsort((-table[:, 1], table[:, 0]))
    table = table[order]
    offsets = np.searchsorted(table[:, 0], np.arange(1, image_count))
    parts = zip(np.split(table, offsets), np.split(assignment.source_labels[order], offsets), strict=True)
    detections = (Detections(rows[:, 2:], rows[:, 1], labels) for rows, labels in parts)
    return [relabel_detections(part, assignment.dataset_labels) if len(part) else part for part in detections]


def _parse_image_entries(
    entries: list[_ImageEntry], path: Path, split: Split
) -> tuple[list[DetectionRow], _ClassAssignment, dict[int, Fault]]:
    class_names = [detection["label"] for entry in entries for detection in entry["detections"]]
    assignment = _assign_classes_by_name(class_names, path, split)

    lookup = ImageLookup(split, path)
    entry_by_index: dict[int, _ImageEntry] = {}
    for entry in entries:
        index = lookup.resolve_file(entry["file"])
        if index in entry_by_index:
            files = f"'{entry_by_index[index]['file']}' and '{entry['file']}'"
            raise FileError(path, f"It has several entries for the scan {split.files[index]}: {files}. Keep only one.")
        entry_by_index[index] = entry
    missing_files = [file for index, file in enumerate(split.files) if index not in entry_by_index]
    if missing_files:
        raise FileError(
            path, f"It lacks {len(missing_files)} scans of the {split.name} split, such as {missing_files[0]}."
        )

    rows: list[DetectionRow] = [
        (index, detection["score"], *detection["box"])
        for index, entry in entry_by_index.items()
        for detection in entry["detections"]
    ]
    faults = {
        index: Fault(entry.get("cause", "unreadable"), f"{path.name} marks {entry['file']} as an error.")
        for index, entry in entry_by_index.items()
        if entry.get("status") == "error"
    }
    return rows, assignment, faults


def _parse_coco_entries(
    entries: list[_CocoEntry],
    path: Path,
    split: Split,
    first_category_id: int | None,
    class_names: Sequence[str] | None,
    id_kind: ImageIdKind,
) -> tuple[list[DetectionRow], _ClassAssignment]:
    references = [(entry["image_id"], entry.get("file_name") or None) for entry in entries]
    index_by_reference = ImageLookup(split, path).resolve_references(dict.fromkeys(references), id_kind)
    image_indices = [index_by_reference[reference] for reference in references]
    category_ids = [str(entry["category_id"]) for entry in entries]
    category_names = [name for entry in entries if (name := entry.get("category_name"))]

    if class_names is None and len(category_names) == len(entries):
        log.info("Classes are matched by category_name.")
        assignment = _assign_classes_by_name(category_names, path, split)
    elif first_category_id is not None:
        assignment = _assign_classes_by_order(category_ids, path, split, first_category_id, class_names)
    elif class_names is None and split.categories is not None and split.image_ids is not None:
        assignment = _assign_classes_by_dataset_id(category_ids, image_indices, path, split)
        # A tool that names images by their stems has not read the annotation file, and may count from 1 regardless.
        has_stems = any(str(key) != str(split.image_ids[index]) for (key, _), index in index_by_reference.items())
        if has_stems and "0" not in category_ids and "0" in map(str, split.categories[0]):
            raise _build_first_id_error(path)
    else:
        raise _build_first_id_error(path)

    rows: list[DetectionRow] = []
    for image_index, entry in zip(image_indices, entries, strict=True):
        x, y, width, height = entry["bbox"]
        rows.append((image_index, entry["score"], x, y, x + width, y + height))
    return rows, assignment


def _build_first_id_error(path: Path) -> FileError:
    return FileError(
        path,
        "Its category ids may count from 0 or from 1. Add first_category_id=0 or first_category_id=1; "
        "Ultralytics counts from 1.",
    )


def _enumerate_distinct[Key: Hashable](keys: Iterable[Key]) -> tuple[list[Key], np.ndarray]:
    """Return the distinct `keys` in order of first occurrence, and int64 [len(keys)], each key's index among them."""
    indices: dict[Key, int] = {}
    key_indices = np.array([indices.setdefault(key, len(indices)) for key in keys], np.int64)
    return list(indices), key_indices


def _assign_classes_by_name(class_names: Sequence[str], path: Path, split: Split) -> _ClassAssignment:
    names, source_labels = _enumerate_distinct(class_names)
    labels = map_class_indices(names, path.name, split.class_names, partial=True, class_map=split.class_map)
    return _ClassAssignment(source_labels, labels)


def _assign_classes_by_order(
    category_ids: Sequence[str], path: Path, split: Split, first_category_id: int, class_names: Sequence[str] | None
) -> _ClassAssignment:
    """Assign classes to `category_ids` that count through `class_names`, by default those of `split`."""
    if class_names is None and split.class_map:
        raise FileError(
            path,
            "Its category ids may count the classes before or after data.class_map. "
            "Add classes=[NAME,...] with the names in the order of the ids.",
        )
    class_names = class_names or split.class_names
    labels = map_class_indices(class_names, "`classes`", split.class_names, class_map=split.class_map)
    index_by_id = {str(first_category_id + index): index for index in range(len(class_names))}
    label_by_id = dict(zip(index_by_id, labels.tolist(), strict=True))
    _require_known_category_ids(set(category_ids), label_by_id, path, split)
    return _ClassAssignment(np.array([index_by_id[key] for key in category_ids], np.int64), labels)


def _assign_classes_by_dataset_id(
    category_ids: Sequence[str], image_indices: Sequence[int], path: Path, split: Split
) -> _ClassAssignment:
    """Assign to each of `category_ids` the class that it has in the annotation file of its image."""
    assert split.categories is not None
    categories_by_file = {id(categories): categories for categories in split.categories}
    file_keys = [id(split.categories[index]) for index in image_indices]
    pairs, source_labels = _enumerate_distinct(zip(file_keys, category_ids, strict=True))
    labels_by_file = {}
    for file_key in dict.fromkeys(file_key for file_key, _ in pairs):
        labels_by_file[file_key] = {
            str(key): DROPPED_LABEL if label is None else label for key, label in categories_by_file[file_key].items()
        }
        used_ids = {category_id for key, category_id in pairs if key == file_key}
        _require_known_category_ids(used_ids, labels_by_file[file_key], path, split)
    labels = [labels_by_file[file_key][category_id] for file_key, category_id in pairs]
    return _ClassAssignment(source_labels, np.array(labels, np.int64))


def _require_known_category_ids(used_ids: set[str], label_by_id: Mapping[str, int], path: Path, split: Split) -> None:
    """Log the class of each category id, or raise FileError if one of `used_ids` has none."""
    mapping_text = ", ".join(
        f"{category_id} is {'dropped' if label == DROPPED_LABEL else split.class_names[label]}"
        for category_id, label in label_by_id.items()
    )
    if unknown_ids := sorted(used_ids - label_by_id.keys(), key=lambda key: (len(key), key)):
        raise FileError(
            path,
            f"It has the category ids [{', '.join(unknown_ids)}], but {mapping_text}. "
            "Check first_category_id and classes.",
        )
    log.info("Category ids: %s", mapping_text)
