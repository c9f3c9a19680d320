"""The COCO format, with ids under which a tool's results cannot be attributed to the wrong scan of the source."""

import json
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from xraydet.data.directories import get_stem
from xraydet.data.split import Split
from xraydet.data.writers.images import WrittenImage
from xraydet.files import write_text

ANNOTATION_DIRECTORY = "annotations"
MAX_NUMERIC_ID = 2**52
"""Larger numbers are not used as image ids, since some tools store ids as float64."""


def select_category_ids(splits: Sequence[Split]) -> list[int | str]:
    """Return each class's category id: the source's if all its files agree on one id per class, and else 1, 2, ..."""
    labels = range(len(splits[0].class_names))
    mappings = {id(mapping): mapping for split in splits for mapping in split.categories or ()}
    pairs = {pair for mapping in mappings.values() for pair in (mapping or {}).items() if pair[1] is not None}
    id_by_label = {label: category_id for category_id, label in pairs}
    if len(pairs) == len(labels) == len(id_by_label) == len(set(id_by_label.values())):
        return [id_by_label[label] for label in labels]
    return [label + 1 for label in labels]


def write_coco_annotations(
    split: Split, images: Sequence[WrittenImage], category_ids: Sequence[int | str], output_directory: Path
) -> None:
    """Write `annotations/instances_<split>.json`, with crowd regions and unclipped boxes, as `eval` scores them."""
    areas = split.compute_annotation_areas()
    image_entries = []
    annotation_entries: list[dict[str, Any]] = []
    for image, image_id in zip(images, _assign_image_ids(split, images), strict=True):
        height, width = image.size
        image_entries.append({"id": image_id, "file_name": image.file_name, "height": height, "width": width})
        ground_truth = split.get_ground_truth(image.image_index)
        rows = zip(ground_truth.boxes.tolist(), ground_truth.labels.tolist(), ground_truth.crowd.tolist(), strict=True)
        for index, ((x1, y1, x2, y2), label, is_crowd) in enumerate(rows, split.annotation_offsets[image.image_index]):
            entry = {
                "id": len(annotation_entries) + 1,  # pycocotools takes a match with the id 0 for no match.
                "image_id": image_id,
                "category_id": category_ids[label],
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": float(areas[index]),
                "iscrowd": int(is_crowd),
            }
            annotation_entries.append(entry)
    content = {
        "info": {"description": f"The {split.name} split, converted by xraydet"},  # `COCO.loadRes` may require it.
        "licenses": [],
        "categories": [
            {"id": category_id, "name": name} for category_id, name in zip(category_ids, split.class_names, strict=True)
        ],
        "images": image_entries,
        "annotations": annotation_entries,
    }
    # The file is ASCII, because pycocotools opens it in the locale's encoding.
    write_text(output_directory / ANNOTATION_DIRECTORY / f"instances_{split.name}.json", json.dumps(content) + "\n")


def _assign_image_ids(split: Split, images: Sequence[WrittenImage]) -> Sequence[int | str]:
    """Return the source's ids if they are unique, and otherwise integers, which most trainers require.

    An image of a source without ids gets its stem if that is a number. The other images get numbers that are neither an
    id nor a stem in the source.
    """
    if split.image_ids is not None and len({str(image_id) for image_id in split.image_ids}) == len(split):
        return [split.image_ids[image.image_index] for image in images]
    source_names = [*map(get_stem, split.files), *map(str, split.image_ids or ())]
    source_numbers = {int(name) for name in source_names if name.isdecimal()}
    unused_numbers = (number for number in count(1) if number not in source_numbers)
    stems = (get_stem(image.file_name) for image in images)
    return [
        int(stem)
        if split.image_ids is None and stem.isdecimal() and int(stem) <= MAX_NUMERIC_ID
        else next(unused_numbers)
        for stem in stems
    ]
