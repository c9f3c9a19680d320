"""Round trips of random datasets through the layout of each tool that writes the YOLO format."""

import json
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import yaml

from tests.data.formats import CLASS_NAMES, IMAGE_HEIGHT, IMAGE_WIDTH
from tests.helpers import write_file
from xraydet.data.datasets.threat_labels import find_threat_labels
from xraydet.data.datasets.yolo import read_yolo
from xraydet.data.views import ViewLayout, group_into_bags

STEMS = ["1", "01", "a.b", "test", "train.01", "readme", "images", "scan 2"]
SPLITS = ["train", "val", "test"]
BOX_SCALE = np.array([IMAGE_WIDTH, IMAGE_HEIGHT] * 2)


class Scan(NamedTuple):
    split: str
    name: str
    annotations: list


def generate_scans(rng):
    """Return scans whose stems collide between splits and subdirectories. The first of each split has a threat."""
    scans = []
    for split in SPLITS:
        names = [prefix + stem for prefix in ("", "lane2/") for stem in STEMS]
        for index, name in enumerate(rng.sample(names, 6)):
            annotations = []
            for _ in range(rng.randint(index == 0, 2)):
                x1 = rng.randrange(40)
                y1 = rng.randrange(30)
                annotations.append((rng.choice(CLASS_NAMES), x1, y1, x1 + rng.randint(2, 30), y1 + rng.randint(2, 30)))
            scans.append(Scan(split, name, annotations))
    return scans


def format_box(x1, y1, x2, y2):
    return f"{(x1 + x2) / 2:.6f} {(y1 + y2) / 2:.6f} {x2 - x1:.6f} {y2 - y1:.6f}"


def format_diamond(x1, y1, x2, y2):
    center_x = (x1 + x2) / 2
    center_y = (y1 + y2) / 2
    return " ".join(f"{value:.6f}" for value in (x1, center_y, center_x, y1, x2, center_y, center_x, y2))


def write_scans(root, scans, image_template, label_template, labels, format_geometry=format_box, skip_empty=False):
    """Write the files, and return the (split, annotations) of each image path. `labels` maps names to labels."""
    expected = {}
    for scan in scans:
        image_file = image_template.format(**scan._asdict())
        write_file(root / image_file, image_file)  # The reader decodes no image.
        rows = [f"{labels[name]} {format_geometry(*(box / BOX_SCALE))}" for name, *box in scan.annotations]
        if rows or not skip_empty:
            write_file(root / label_template.format(**scan._asdict()), "\n".join(rows))
        expected[image_file] = (scan.split, scan.annotations)
    return expected


def shuffle_labels(rng):
    return {name: label for label, name in enumerate(rng.sample(CLASS_NAMES, len(CLASS_NAMES)))}


def invert_labels(labels):
    return {label: name for name, label in labels.items()}


def write_lists(root, expected, prefix):
    for split in SPLITS:
        lines = [f"{prefix}{file}\n" for file, (file_split, _) in expected.items() if file_split == split]
        write_file(root / f"{split}.txt", "".join(lines))


def remove_splits(expected):
    return {file: (None, annotations) for file, (_, annotations) in expected.items()}


def write_ultralytics(root, scans, rng, format_geometry=format_box, **keys):
    labels = shuffle_labels(rng)
    templates = ("images/{split}/{name}.png", "labels/{split}/{name}.txt")
    expected = write_scans(root, scans, *templates, labels, format_geometry, skip_empty=True)
    content = {"path": "../datasets/x", "names": invert_labels(labels)} | {split: f"images/{split}" for split in SPLITS}
    write_file(root / "data.yaml", yaml.safe_dump(content | keys))
    return expected


def write_ultralytics_pose(root, scans, rng):
    return write_ultralytics(root, scans, rng, lambda *box: f"{format_box(*box)} 0.1 0.2 0.9 0.8", kpt_shape=[2, 2])


def write_ultralytics_obb(root, scans, rng):
    return write_ultralytics(root, scans, rng, format_diamond)


def write_roboflow(root, scans, rng):
    labels = shuffle_labels(rng)
    expected = write_scans(root, scans, "{split}/images/{name}.jpg", "{split}/labels/{name}.txt", labels)
    content = {"nc": 5, "names": list(labels), "roboflow": {}} | {split: f"../{split}/images" for split in SPLITS}
    write_file(root / "data.yaml", yaml.safe_dump(content))
    write_file(root / "README.roboflow.txt", "The dataset includes 18 images.")
    return expected


def write_roboflow_darknet(root, scans, rng):
    labels = shuffle_labels(rng)
    for split in SPLITS:
        write_file(root / split / "_darknet.labels", "\n".join(labels))
    return write_scans(root, scans, "{split}/{name}.jpg", "{split}/{name}.txt", labels)


def write_cvat(root, scans, rng):
    labels = shuffle_labels(rng)
    expected = write_scans(root, scans, "obj_{split}_data/{name}.PNG", "obj_{split}_data/{name}.txt", labels)
    write_lists(root, expected, "data/")
    write_file(root / "obj.names", "\n".join(labels) + "\n")
    return expected


def write_cvat_ultralytics(root, scans, rng):
    lists = {split.capitalize(): f"{split}.txt" for split in SPLITS}
    expected = write_ultralytics(
        root, scans, rng, lambda *box: format_box(*box) + rng.choice(["", " 0", " 12"]), path=".", **lists
    )
    content = yaml.safe_load((root / "data.yaml").read_text())
    write_file(root / "data.yaml", yaml.safe_dump({key: content[key] for key in content.keys() - set(SPLITS)}))
    write_lists(root, expected, "data/")
    return expected


def write_label_studio(root, scans, rng):
    """With `category` attributes, the labels are not the line numbers of classes.txt."""
    labels = dict(zip(CLASS_NAMES, rng.sample(range(9), 5), strict=True))
    write_file(root / "classes.txt", "\n".join(labels) + "\n")
    categories = [{"id": rng.choice([int, str])(label), "name": name} for name, label in labels.items()]
    write_file(root / "notes.json", json.dumps({"categories": categories}))
    return remove_splits(write_scans(root, scans, "images/{split}-{name}.png", "labels/{split}-{name}.txt", labels))


def write_fiftyone_v4(root, scans, rng):
    labels = shuffle_labels(rng)
    expected = write_scans(root, scans, "data/{split}-{name}.png", "data/{split}-{name}.txt", labels, skip_empty=True)
    write_file(root / "obj.names", "\n".join(labels))
    write_file(root / "images.txt", "\n".join(expected))
    return remove_splits(expected)


def write_fiftyone_v5(root, scans, rng):
    sources = {split: f"./images/{split}/" for split in SPLITS}
    expected = write_ultralytics(root, scans, rng, path="/nonexistent/export", **sources)
    (root / "data.yaml").rename(root / "dataset.yaml")
    return expected


def write_labelimg(root, scans, rng, image_directory="", label_directory=""):
    """Each directory has its own class order."""
    expected = {}
    for split in SPLITS:
        labels = shuffle_labels(rng)
        write_file(root / label_directory / split / "classes.txt", "\n".join(labels) + "\n")
        templates = (image_directory + "{split}/{name}.png", label_directory + "{split}/{name}.txt")
        expected |= write_scans(root, [scan for scan in scans if scan.split == split], *templates, labels)
    return expected


def write_labelimg_save_directory(root, scans, rng):
    unique_scans = [scan._replace(name=f"{scan.name}_{index}") for index, scan in enumerate(scans)]
    return write_labelimg(root, unique_scans, rng, "scans/", "txt/")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "write_layout",
    [
        write_ultralytics,
        write_ultralytics_pose,
        write_ultralytics_obb,
        write_roboflow,
        write_roboflow_darknet,
        write_cvat,
        write_cvat_ultralytics,
        write_label_studio,
        write_fiftyone_v4,
        write_fiftyone_v5,
        write_labelimg,
        write_labelimg_save_directory,
    ],
)
def test_read_yolo_round_trips_random_dataset(write_layout, seed):
    rng = random.Random(seed)
    root = Path("data").absolute()
    expected = write_layout(root, generate_scans(rng), rng)
    listing = read_yolo(root)
    records = list(listing.records)
    contents = {
        Path(record.image).relative_to(root).as_posix(): (
            record.split,
            [(item.label, *(item.box * BOX_SCALE).round(2)) for item in record.items],
        )
        for record in records
    }
    assert contents == expected
    assert len(records) == len(expected)
    assert sorted(listing.classes) == sorted(CLASS_NAMES)
    assert not any(record.problems for record in records)
    assert all("treated as benign" in problem.message for problem in listing.problems)

    bags = group_into_bags([record.image for record in records], ViewLayout())
    threat_labels = {image_path: str(label_file) for image_path, label_file in find_threat_labels(bags)}
    assert threat_labels.keys() == {record.image for record in records if record.items}
