"""Reader for DvXray, which has a top view (OL) and a side view (SD) of each bag."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from xraydet.data.datasets.labels import MAX_LABEL_BYTES, build_missing_dataset_error, parse_floats
from xraydet.data.datasets.samples import match_samples
from xraydet.data.directories import get_stem, walk_files
from xraydet.data.images import IMAGE_SUFFIXES
from xraydet.data.records import Item, Listing, Problem, Record
from xraydet.errors import FileError
from xraydet.files import read_bytes
from xraydet.registry import DATASETS

DVXRAY_CLASSES = (
    "Gun",
    "Knife",
    "Wrench",
    "Pliers",
    "Scissors",
    "Lighter",
    "Battery",
    "Bat",
    "Razor_blade",
    "Saw_blade",
    "Fireworks",
    "Hammer",
    "Screwdriver",
    "Dart",
    "Pressure_vessel",
)
VIEW_NAMES = ("OL", "SD")
LAYOUT = """\
  <id>_OL.png  <id>_SD.png  <id>.json
  in one directory, or in DvXray_Positive_Samples/ and DvXray_Negative_Samples/"""


@DATASETS.register("dvxray", classes=len(DVXRAY_CLASSES))
def read_dvxray(root: Path) -> Listing:
    """Read DvXray. Bags are split 7:1:2, and each view name is an evaluation subset."""
    paths = list(walk_files(root, {".json", *IMAGE_SUFFIXES})) if root.is_dir() else []
    label_files = []
    images_by_view: dict[str, list[str]] = {view_name: [] for view_name in VIEW_NAMES}
    problems = []
    for path in paths:
        _, separator, view_name = get_stem(path).upper().rpartition("_")
        if path.lower().endswith(".json"):
            label_files.append(path)
        elif separator and view_name in images_by_view:
            images_by_view[view_name].append(path)
        else:
            message = "The image is skipped, because its stem ends with neither _OL nor _SD."
            problems.append(Problem(path, message, blocking=False))
    if not any(images_by_view.values()):
        raise build_missing_dataset_error("DvXray", root, LAYOUT, "https://github.com/Mbwslib/DvXray")
    records = _iterate_records(root, images_by_view, label_files)
    return Listing(root, records, DVXRAY_CLASSES, shares=(0.7, 0.1, 0.2), problems=problems)


def _iterate_records(root: Path, images_by_view: dict[str, list[str]], label_files: Sequence[str]) -> Iterator[Record]:
    """Yield both views of each labeled bag, even if an image is missing, and the existing views of unlabeled bags."""
    bag_ids = _assign_bag_ids(root, label_files)
    for view_name, image_paths in images_by_view.items():
        samples = match_samples(root, image_paths, label_files, lambda path: get_stem(path).rpartition("_")[0])
        for sample in samples:
            if sample.label_file is None:
                yield Record(sample.path, items=None)
                continue
            image_path = sample.image_path or f"{sample.label_file[: -len('.json')]}_{view_name}.png"
            record = Record(
                image_path, label_file=sample.label_file, bag=bag_ids[sample.label_file], subsets=(view_name,)
            )
            if sample.problems:
                yield record._replace(problems=sample.problems, threat=True)
            else:
                yield _load_view_annotations(record, sample.label_file, view_name)


def _assign_bag_ids(root: Path, label_files: Sequence[str]) -> dict[str, str]:
    """Map each label file to its stem, or to its relative path without the suffix if another file has that stem."""
    stem_counts = Counter(map(get_stem, label_files))
    bag_ids = {}
    for label_file in label_files:
        stem = get_stem(label_file)
        is_unique = stem_counts[stem] == 1
        bag_ids[label_file] = stem if is_unique else Path(os.path.relpath(label_file, root)).with_suffix("").as_posix()
    return bag_ids


def _load_view_annotations(record: Record, label_file: str, view_name: str) -> Record:
    """Return `record` with the annotations of one view, or with a blocking problem if `label_file` is invalid."""
    try:
        objects = _read_annotation_objects(label_file)
        annotations = [_parse_object(entry, view_name) for entry in objects]
    except FileError as error:
        return record._replace(problems=[Problem.from_error(error)], threat=True)
    except ValueError as error:
        return record._replace(problems=[Problem(label_file, str(error))], threat=True)
    visible_annotations = [annotation for annotation in annotations if annotation is not None]
    return record._replace(items=visible_annotations, threat=bool(objects))


def _read_annotation_objects(label_file: str) -> list[Any]:
    try:
        content = json.loads(read_bytes(label_file, MAX_LABEL_BYTES), object_pairs_hook=_build_json_object)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"It is not valid JSON: {error}.") from None
    objects = content.get("objects") if isinstance(content, dict) else None
    if _matches_keyword(objects, "none"):
        return []
    if not isinstance(objects, list):
        raise ValueError('The key "objects" must be a list, or "None" for a benign bag.')
    return objects


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Raise ValueError for a repeated key, of which `json` would keep the last value."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f'the key "{key}" is repeated')
    return dict(pairs)


def _parse_object(entry: Any, view_name: str) -> Item | None:
    """Return the object's annotation in one view, or None if the object is not visible in that view."""
    box_key = f"{view_name.lower()}_bb"
    box = entry.get(box_key) if isinstance(entry, dict) and "label" in entry else None
    if _matches_keyword(box, "difficult"):
        return None
    if not isinstance(box, list) or len(box) != 4:
        raise ValueError(f'Each object requires a "label", and a "{box_key}" that is [x1, y1, x2, y2] or "difficult".')
    return Item(str(entry["label"]), parse_floats(box))


def _matches_keyword(value: Any, keyword: str) -> bool:
    return isinstance(value, str) and value.strip().casefold() == keyword
