"""Writers for small COCO datasets, in which a test controls every id and `file_name`."""

import json
from pathlib import Path

import cv2
import numpy as np

from tests.helpers import write_file

PNG_CONTENT = cv2.imencode(".png", np.full((48, 64, 3), 200, np.uint8))[1].tobytes()
CATEGORIES = {1: "knife", 2: "gun"}


def write_images(*paths):
    """Write a 64 x 48 PNG image at each of `paths`, whatever its suffix."""
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(PNG_CONTENT)


def build_annotation(image_id, category_id=1, bbox=(4, 4, 16, 12), **fields):
    return {"image_id": image_id, "category_id": category_id, "bbox": bbox, **fields}


def write_annotation_file(path, file_names, annotations=(), categories=CATEGORIES, size=(48, 64)):
    """Write a COCO file. `file_names` and `categories` are dicts by id, or lists of (id, value) pairs."""
    image_pairs, category_pairs = (
        pairs.items() if isinstance(pairs, dict) else pairs for pairs in (file_names, categories)
    )
    content = {
        "images": [
            {"id": image_id, "file_name": name, "height": size[0], "width": size[1]} for image_id, name in image_pairs
        ],
        "annotations": [{"id": index + 1, **annotation} for index, annotation in enumerate(annotations)],
        "categories": [{"id": category_id, "name": name} for category_id, name in category_pairs],
    }
    return write_file(path, json.dumps(content))
