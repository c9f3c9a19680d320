"""Writers for one small dataset in each supported format and layout.

A dataset's contents are a dict from each image's stem to its split and its (class name, x1, y1, x2, y2) annotations.
"""

import json
from functools import partial
from pathlib import Path

import numpy as np

from tests.helpers import write_file
from xraydet.data.images import write_image

IMAGE_HEIGHT = 64
IMAGE_WIDTH = 80
CLASS_NAMES = ["Folding_Knife", "Straight_Knife", "Scissor", "Utility_Knife", "Multi-tool_Knife"]
COCO_CATEGORY_IDS = [1, 5, 7, 8, 90]


def make_contents(image_count=20):
    """Return the contents of a dataset in which every fourth image is benign and every fifth is in the test split."""
    contents = {}
    for image_index in range(image_count):
        split = "test" if image_index % 5 == 4 else "train"
        annotations = []
        for box_index in range(image_index % 4):
            class_name = CLASS_NAMES[(image_index + box_index) % 5]
            x1 = 10 + box_index * 20
            y2 = 24 + image_index % 3 * 8
            annotations.append((class_name, x1, 8, x1 + 20, y2))
        contents[f"{image_index:06}"] = (split, annotations)
    return contents


def read_contents(dataset):
    """Return the contents of all splits of a DatasetIndex."""
    contents = {}
    for split_name in dataset.split_names:
        split = dataset.get_split(split_name)
        for index, file in enumerate(split.files):
            ground_truth = split.get_ground_truth(index)
            boxes = ground_truth.boxes.astype(float).round(3).tolist()
            class_names = [split.class_names[label] for label in ground_truth.labels]
            annotations = [(class_name, *box) for class_name, box in zip(class_names, boxes, strict=True)]
            contents[Path(file).stem] = (split_name, annotations)
    return contents


def write_random_image(path):
    """Write an image of random 8 x 8 blocks, seeded by the stem of `path`."""
    rng = np.random.default_rng(list(Path(path).stem.encode()))
    blocks = rng.integers(256, size=(IMAGE_HEIGHT // 8, IMAGE_WIDTH // 8, 3), dtype=np.uint8)
    write_image(Path(path), blocks.repeat(8, axis=0).repeat(8, axis=1))


def format_yolo_labels(annotations):
    return "".join(
        f"{CLASS_NAMES.index(class_name)} {(x1 + x2) / 2 / IMAGE_WIDTH} {(y1 + y2) / 2 / IMAGE_HEIGHT} "
        f"{(x2 - x1) / IMAGE_WIDTH} {(y2 - y1) / IMAGE_HEIGHT}\n"
        for class_name, x1, y1, x2, y2 in annotations
    )


def format_voc_xml(annotations, size=(IMAGE_HEIGHT, IMAGE_WIDTH)):
    """Return a Pascal VOC file with one object per line, from line 3. `size` is the declared (height, width)."""
    height, width = size
    objects = "".join(
        f"<object><name>{class_name}</name>"
        f"<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for class_name, x1, y1, x2, y2 in annotations
    )
    return f"<annotation>\n<size><height>{height}</height><width>{width}</width></size>\n{objects}</annotation>\n"


def format_coco_json(contents, split=None, add_root_category=False):
    """Return a COCO annotation file for one split, or for all images. An image's id is 1000 plus its stem."""
    category_ids = dict(zip(CLASS_NAMES, COCO_CATEGORY_IDS, strict=True))
    categories = [{"id": category_ids[name], "name": name, "supercategory": "items"} for name in CLASS_NAMES]
    if add_root_category:  # as Roboflow does
        categories.insert(0, {"id": 0, "name": "items", "supercategory": "none"})
    images = []
    coco_annotations = []
    for stem, (image_split, annotations) in contents.items():
        if split not in (None, image_split):
            continue
        image_id = 1000 + int(stem)
        images.append({"id": image_id, "file_name": f"{stem}.jpg", "height": IMAGE_HEIGHT, "width": IMAGE_WIDTH})
        for class_name, x1, y1, x2, y2 in annotations:
            box = [x1, y1, x2 - x1, y2 - y1]
            coco_annotations.append({"image_id": image_id, "category_id": category_ids[class_name], "bbox": box})
    return json.dumps({"images": images, "annotations": coco_annotations, "categories": categories}, indent=1)


def format_split_list(contents, split, line_template="{}"):
    stems = [stem for stem, (image_split, _) in contents.items() if image_split == split]
    return "".join(line_template.format(stem) + "\n" for stem in stems)


def write_opixray(root, contents, list_name="knife"):
    for stem, (split, annotations) in contents.items():
        write_random_image(root / split / f"{split}_image/{stem}.jpg")
        lines = [f"{stem}.jpg {' '.join(map(str, annotation))}\n" for annotation in annotations]
        write_file(root / split / f"{split}_annotation/{stem}.txt", "".join(lines))
    write_file(root / f"train/train_{list_name}.txt", format_split_list(contents, "train"))
    write_file(root / f"test/test_{list_name}.txt", format_split_list(contents, "test", "{}.txt"))


def write_yolo_ultralytics(root, contents):
    for stem, (split, annotations) in contents.items():
        write_random_image(root / f"images/{split}/{stem}.jpg")
        if annotations:
            write_file(root / f"labels/{split}/{stem}.txt", format_yolo_labels(annotations))
    names = "".join(f"  {label}: {name}\n" for label, name in enumerate(CLASS_NAMES))
    write_file(
        root / "data.yaml", f"path: ../elsewhere\ntrain: images/train\nval:\ntest: [images/test]\nnames:\n{names}"
    )


def write_yolo_roboflow(root, contents):
    for stem, (split, annotations) in contents.items():
        write_random_image(root / f"{split}/images/{stem}.jpg")
        write_file(root / f"{split}/labels/{stem}.txt", format_yolo_labels(annotations))
    write_file(root / "data.yaml", f"train: ../train/images\ntest: ../test/images\nnc: 5\nnames: {CLASS_NAMES}\n")


def write_yolo_cvat(root, contents):
    for stem, (split, annotations) in contents.items():
        write_random_image(root / f"obj_{split}_data/{stem}.jpg")
        write_file(root / f"obj_{split}_data/{stem}.txt", format_yolo_labels(annotations))
    write_file(root / "obj.names", "\n".join(CLASS_NAMES))
    for split in ("train", "test"):
        split_list = format_split_list(contents, split, f"data/obj_{split}_data/{{}}.jpg")
        write_file(root / f"{split.capitalize()}.txt", split_list)


def write_yolo_labelimg(root, contents):
    for stem, (_, annotations) in contents.items():
        write_random_image(root / f"{stem}.jpg")
        write_file(root / f"{stem}.txt", format_yolo_labels(annotations))
    write_file(root / "classes.txt", "\n".join(CLASS_NAMES))


def write_voc_cvat(root, contents):
    for stem, (_, annotations) in contents.items():
        write_random_image(root / f"JPEGImages/{stem}.jpg")
        write_file(root / f"Annotations/{stem}.xml", format_voc_xml(annotations))
    class_lines = "".join(f"{name}:0,0,0::\n" for name in ["background", *CLASS_NAMES])
    write_file(root / "labelmap.txt", f"# label:color_rgb:parts:actions\n{class_lines}")
    write_file(root / "ImageSets/Main/trainval.txt", format_split_list(contents, "train"))
    write_file(root / "ImageSets/Main/test.txt", format_split_list(contents, "test"))


def write_voc_roboflow(root, contents):
    for stem, (split, annotations) in contents.items():
        write_random_image(root / f"{split}/{stem}.jpg")
        write_file(root / f"{split}/{stem}.xml", format_voc_xml(annotations))


def write_voc_labelimg(root, contents):
    for stem, (_, annotations) in contents.items():
        write_random_image(root / f"pictures/{stem}.jpg")
        write_file(root / f"xml/{stem}.xml", format_voc_xml(annotations))


def write_coco(image_directory_template, annotation_path_template, root, contents, add_root_category=False):
    """Write a COCO dataset. The templates are formatted with the split name."""
    for stem, (split, _) in contents.items():
        write_random_image(root / image_directory_template.format(split) / f"{stem}.jpg")
    for split in ("train", "test"):
        write_file(root / annotation_path_template.format(split), format_coco_json(contents, split, add_root_category))


def write_coco_without_splits(root, contents):
    for stem in contents:
        write_random_image(root / f"images/default/{stem}.jpg")
    write_file(root / "annotations/instances_default.json", format_coco_json(contents))


# The first word of each key is the name of the reader.
WRITERS_WITH_SPLITS = {
    "opixray": write_opixray,
    "yolo ultralytics": write_yolo_ultralytics,
    "yolo roboflow": write_yolo_roboflow,
    "yolo cvat": write_yolo_cvat,
    "xpi8": write_yolo_roboflow,
    "voc cvat": write_voc_cvat,
    "voc roboflow": write_voc_roboflow,
    "coco 2017": partial(write_coco, "{}2017", "annotations/instances_{}2017.json"),
    "coco cvat": partial(write_coco, "images/{}", "annotations/instances_{}.json"),
    "coco roboflow": partial(write_coco, "{}", "{}/_annotations.coco.json", add_root_category=True),
    "clcxray": partial(write_coco, "{}2017", "annotations/instances_{}2017.json"),
    "pidray": partial(write_coco, "{}", "annotations/{}.json"),
}
WRITERS_WITHOUT_SPLITS = {
    "yolo labelimg": write_yolo_labelimg,
    "voc labelimg": write_voc_labelimg,
    "coco cvat": write_coco_without_splits,
}


def get_reader_name(layout):
    return layout.split()[0]
