"""The record of a conversion: the origin of each image, and what differs from the source."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xraydet.data.checks import EDGE_TOLERANCE
from xraydet.data.directories import get_stem
from xraydet.data.split import Split
from xraydet.data.writers.images import IMAGE_DIRECTORY, WrittenImage
from xraydet.files import format_csv, write_text

MANIFEST_FILE = "files.csv"


def count_split_contents(split: Split, images: Sequence[WrittenImage]) -> dict[str, Any]:
    """Return the counts of `conversion.yaml` for the written `images` of `split`."""
    is_written = np.zeros(len(split), bool)
    is_written[[image.image_index for image in images]] = True
    image_indices = split.get_annotation_image_indices()
    is_box = is_written[image_indices] & ~split.annotations.crowd
    boxes = split.annotations.boxes
    overhangs = np.hstack([-boxes[:, :2], boxes[:, 2:] - split.image_sizes[image_indices, ::-1]]).max(1)
    is_unboxed_threat = split.has_threat.copy()
    is_unboxed_threat[split.get_annotated_indices()] = False
    return {
        "images": len(images),
        "benign": int((is_written & ~split.has_threat).sum()),
        "bags": len(np.unique(split.get_bag_indices()[is_written])),
        "boxes": split.count_annotations_per_class(is_written),
        "crowd_regions": int(split.annotations.crowd.sum()),
        "boxes_beyond_edge": int((is_box & (overhangs > EDGE_TOLERANCE)).sum()),
        "unboxed_threats": int((is_written & is_unboxed_threat).sum()),
        "renamed": sum(get_stem(image.file_name) != get_stem(split.files[image.image_index]) for image in images),
        "reencoded": sum(image.is_reencoded for image in images),
    }


def write_manifest(
    splits: Sequence[Split], images_by_split: Mapping[str, Sequence[WrittenImage]], output_directory: Path
) -> None:
    """Write `files.csv`, with a row for each image of `splits`. `file` is empty if the image was not written."""
    rows: list[list[object]] = [["split", "file", "source", "threat", "bag", "subsets"]]
    for split in splits:
        file_names = {image.image_index: image.file_name for image in images_by_split[split.name]}
        for index, source_file in enumerate(split.files):
            file = f"{IMAGE_DIRECTORY}/{split.name}/{file_names[index]}" if index in file_names else ""
            bag_id = split.views.bag_ids[split.views.bag_indices[index]] if split.views else ""
            subset_names = " ".join(name for name, mask in split.subsets.items() if mask[index])
            rows.append([split.name, file, source_file, int(split.has_threat[index]), bag_id, subset_names])
    write_text(output_directory / MANIFEST_FILE, format_csv(rows))
