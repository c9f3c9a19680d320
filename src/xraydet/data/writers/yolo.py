"""The YOLO format, in the layout of Ultralytics."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import yaml

from xraydet.data.directories import get_stem
from xraydet.data.split import Split
from xraydet.data.writers.images import IMAGE_DIRECTORY, WrittenImage
from xraydet.files import write_text

LABEL_DIRECTORY = "labels"
DATASET_YAML = "data.yaml"


def write_yolo_labels(split: Split, images: Sequence[WrittenImage], output_directory: Path) -> None:
    """Write a label file for each image, which is empty if it has no box.

    The format has no crowd regions, so they are omitted. Boxes are clipped, since Ultralytics discards an image with a
    coordinate beyond its edge.
    """
    directory = output_directory / LABEL_DIRECTORY / split.name
    directory.mkdir(parents=True)
    for image in images:
        ground_truth = split.get_ground_truth(image.image_index)
        height, width = image.size
        is_box = ~ground_truth.crowd
        corners = (ground_truth.boxes[is_box] / np.array([width, height, width, height], float)).clip(0, 1)
        lines = [
            f"{label} {(x1 + x2) / 2:.10f} {(y1 + y2) / 2:.10f} {x2 - x1:.10f} {y2 - y1:.10f}\n"
            for label, (x1, y1, x2, y2) in zip(ground_truth.labels[is_box].tolist(), corners.tolist(), strict=True)
        ]
        (directory / f"{get_stem(image.file_name)}.txt").write_bytes("".join(lines).encode())


def write_dataset_yaml(splits: Sequence[Split], output_directory: Path) -> None:
    """Write `data.yaml`. It has no `path`, so its directories are relative to the file, wherever that is moved."""
    class_names = list(splits[0].class_names)
    sources = "".join(f"{split.name}: {IMAGE_DIRECTORY}/{split.name}\n" for split in splits)
    # All names are quoted, because YAML 1.1 and 1.2 disagree on which plain scalars are strings.
    names = yaml.safe_dump(class_names, default_style='"', allow_unicode=True)
    write_text(output_directory / DATASET_YAML, f"{sources}nc: {len(class_names)}\nnames:\n{names}")
