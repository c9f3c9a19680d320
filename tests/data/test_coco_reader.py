import json
import random
from pathlib import Path

import pytest

from tests.data.coco_files import build_annotation, write_annotation_file, write_images
from tests.helpers import build_dataset, load_json, write_file
from xraydet.data.datasets.coco import read_coco
from xraydet.data.datasets.geometry import compute_rotated_box_extent
from xraydet.errors import UserError

POLYGONS = [[40, 24, 50, 24, 50, 30], [55, 30, 60, 30, 60, 40]]
# The annotation file, the image directory and the `file_name`, which are formatted with the split and the name.
LAYOUTS = {
    "coco": ("annotations/instances_{split}2017.json", "{split}2017", "{name}"),
    "cvat": ("annotations/instances_{split}.json", "images/{split}", "{name}"),
    "roboflow": ("{split}/_annotations.coco.json", "{split}", "{name}"),
    "fiftyone": ("{split}/labels.json", "{split}/data", "{name}"),
    "fiftyone_absolute": ("{split}/labels.json", "{split}/data", "/home/user/scans/{name}"),
    "label_studio": ("{split}/result.json", "{split}/images", "images/{name}"),
    "label_studio_stale": ("{split}/result.json", "{split}/images", "..\\..\\media\\upload\\4\\{name}"),
    "pidray": ("annotations/xray_{split}.json", "{split}", "{name}"),
    "nested_images": ("annotations/{split}.json", "{split}/images", "{name}"),
    "root_relative": ("{split}.json", "scans/{split}", "scans/{split}/{name}"),
    "url": ("annotations/{split}.json", "{split}", "s3://bucket/scans/{name}?version=2"),
}


def read_records(root="data"):
    """Return the records by their relative paths, and the messages of the problems that belong to no record."""
    listing = read_coco(Path(root).absolute())
    records = {
        Path(record.image).relative_to(listing.folder, walk_up=True).as_posix(): record for record in listing.records
    }
    return records, [str(problem) for problem in listing.problems]


def get_blocking_message(record):
    (problem,) = (problem for problem in record.problems if problem.blocking)
    return problem.message


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(3))
def test_read_coco_round_trips_random_datasets(layout, seed):
    rng = random.Random(f"{layout} {seed}")
    path_template, directory_template, name_template = LAYOUTS[layout]
    names = [f"{directory}{stem}.png" for directory in ("lane1/", "lane2/") for stem in ("7", "007", "a.b")]
    names += ["lane1/7.jpg", "1.png", "2.png"]
    expected = {}
    for split in ("train", "val", "test"):
        convert_id = rng.choice([int, "{:03}".format])
        categories = dict(zip(map(convert_id, rng.sample(range(5), 3)), ("knife", "gun", "007"), strict=True))
        names_by_id = dict(zip(map(convert_id, rng.sample(range(9), 6)), rng.sample(names, 6), strict=True))
        annotations = []
        for image_id, name in names_by_id.items():
            file = f"{directory_template.format(split=split)}/{name}"
            write_images(f"data/{file}")
            boxes = []
            for x in rng.sample(range(40), rng.randrange(3)):
                category_id = rng.choice(list(categories))
                annotations.append(build_annotation(image_id, category_id, [x, 2, 10.5, 20]))
                boxes.append((categories[category_id], [x, 2, x + 10.5, 22]))
            expected[file] = (split, image_id, categories, sorted(boxes))
        rng.shuffle(annotations)
        file_names = {key: name_template.format(split=split, name=name) for key, name in names_by_id.items()}
        write_annotation_file(f"data/{path_template.format(split=split)}", file_names, annotations, categories)

    dataset = build_dataset("coco", "data")
    actual = {}
    for split in map(dataset.inspect_split, dataset.split_names):
        assert not split.problems
        for index, file in enumerate(split.files):
            ground_truth = split.get_ground_truth(index)
            class_names = [split.class_names[label] for label in ground_truth.labels]
            categories = {key: split.class_names[label] for key, label in split.categories[index].items()}
            boxes = sorted(zip(class_names, ground_truth.boxes.tolist(), strict=True))
            actual[file] = (split.name, split.image_ids[index], categories, boxes)
    assert actual == expected
    assert not dataset.problems


@pytest.mark.parametrize(
    ("fields", "expected_box"),
    [
        ({"bbox": [], "segmentation": POLYGONS}, (40, 24, 60, 40)),
        ({"bbox": None, "segmentation": POLYGONS}, (40, 24, 60, 40)),
        ({"bbox": [0, 0, 0, 0], "segmentation": POLYGONS}, (40, 24, 60, 40)),
        ({"bbox": ["4", "4", "16", "12.5"], "image_id": "1", "category_id": 1.0}, (4, 4, 20, 16.5)),
        ({"bbox": [28, 4, 8, 40], "segmentation": [], "attributes": {"rotation": 90.0}}, (12, 20, 52, 28)),
        ({"bbox": [28, 4, 8, 40], "rotation": 270}, (12, 20, 52, 28)),
        ({"bbox": [40, 24, 20, 16], "segmentation": POLYGONS, "attributes": {"rotation": 90}}, (40, 24, 60, 40)),
        ({"bbox": [0.25, 0.25, 0.5, 0.5], "attributes": []}, (0.25, 0.25, 0.75, 0.75)),
    ],
)
def test_read_coco_computes_box(fields, expected_box):
    write_images("data/a.png")
    write_annotation_file("data/labels.json", {1: "a.png"}, [build_annotation(1) | fields])
    records, problems = read_records()
    assert [item.box for item in records["a.png"].items] == [expected_box]
    assert not problems
    assert not records["a.png"].problems


def test_rotated_box_extent_contains_corners_and_keeps_invalid_boxes():
    assert compute_rotated_box_extent((10, 10, 30, 20), 30) == pytest.approx((8.84, 5.67, 31.16, 24.33), abs=0.01)
    assert compute_rotated_box_extent((10, 10, 30, 20), -30) == pytest.approx((8.84, 5.67, 31.16, 24.33), abs=0.01)
    assert compute_rotated_box_extent((30, 10, 29, 20), 45) == (30, 10, 29, 20)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bbox": []}, r"annotations\.1: Expected a bbox"),
        ({"bbox": [1, 2, 3, 4, 30]}, r"annotations\.1: Expected a bbox"),
        ({"bbox": [1, 2, None, 4]}, r"annotations\.1\.bbox\.2"),
        ({"bbox": [], "segmentation": [[1, 2, 3]]}, "not a list of polygons"),
        ({"bbox": [], "segmentation": {"size": [48, 64], "counts": "0"}}, "not a list of polygons"),
        ({"category_id": 0}, "category_id 0 is not in `categories`"),
        ({"category_id": None}, r"annotations\.1\.category_id"),
        ({"attributes": {"rotation": "left"}}, r"annotations\.1\.attributes\.rotation"),
    ],
)
def test_invalid_annotation_blocks_only_its_image(fields, message):
    write_images("data/a.png", "data/b.png")
    annotations = [build_annotation(1), build_annotation(2) | fields]
    path = write_annotation_file("data/labels.json", {1: "a.png", 2: "b.png"}, annotations)
    with pytest.raises(UserError, match=rf"labels\.json: .*{message}.* b\.png"):
        build_dataset("coco", path).get_split("val")
    assert list(build_dataset("coco", path, skip_bad=True).get_split("val").files) == ["a.png"]


def test_read_coco_reports_crowd_flags():
    write_images("data/a.png")
    annotations = [build_annotation(1, iscrowd=value) for value in (0, 1, None, True)]
    write_annotation_file("data/labels.json", {1: "a.png"}, annotations)
    assert [item.crowd for item in read_records()[0]["a.png"].items] == [False, True, False, True]


def test_read_coco_reports_annotations_without_image():
    write_images("data/a.png")
    write_annotation_file("data/labels.json", {"007": "a.png", 8: None}, [build_annotation(7), {"bbox": []}])
    with pytest.raises(UserError, match=r"(?s)images\.1\.file_name.*annotations\.0 \(image_id 7\), annotations\.1"):
        build_dataset("coco", "data/labels.json").get_split("val")


def test_repeated_image_id_blocks_only_its_images():
    write_images("data/a.png", "data/b.png", "data/c.png")
    write_annotation_file("data/labels.json", [(1, "a.png"), ("1", "b.png"), (2, "c.png")], [build_annotation(1)])
    records, _ = read_records()
    assert "id 1 belongs to a.png, b.png" in get_blocking_message(records["a.png"])
    assert "id 1 belongs to a.png, b.png" in get_blocking_message(records["b.png"])
    assert not records["c.png"].problems


def test_repeated_image_blocks_only_if_annotations_differ():
    write_images("data/a.png", "data/b.png")
    annotations = [build_annotation(1), build_annotation(2), build_annotation(3)]
    write_annotation_file("data/labels.json", {1: "a.png", 2: "./a.png", 3: "b.png", 4: "b.png"}, annotations)
    records, _ = read_records()
    assert [problem.blocking for problem in records["a.png"].problems] == [False]
    assert "different annotations" in get_blocking_message(records["b.png"])


def test_repeated_category_is_reported():
    write_images("data/a.png")
    write_annotation_file("data/labels.json", {1: "a.png"}, categories=[(1, "knife"), (1, "knife"), (2, "Knife")])
    repeated_id, repeated_name = read_records()[1]
    assert "category id 1 (knife) is repeated" in repeated_id
    assert "2 category ids have the name 'knife'" in repeated_name
    write_annotation_file("data/labels.json", {1: "a.png"}, categories=[(1, "knife"), (1, "gun")])
    with pytest.raises(UserError, match=r"labels\.json: The category id 1 is both knife and gun"):
        read_records()


def test_roboflow_root_category_may_share_the_name_of_a_class():
    write_images("data/a.png")
    path = write_annotation_file("data/_annotations.coco.json", {0: "a.png"}, [build_annotation(0)])
    categories = [
        {"id": 0, "name": "knife", "supercategory": "none"},
        {"id": 1, "name": "knife", "supercategory": "knife"},
    ]
    write_file(path, json.dumps(load_json(path) | {"categories": categories}))
    records, problems = read_records()
    assert records["a.png"].categories == {1: "knife"}
    assert not problems


def test_images_of_file_without_annotations_key_are_unlabeled():
    write_images("data/data/a.png")
    write_file("data/labels.json", json.dumps({"images": [{"id": 1, "file_name": "a.png"}], "categories": []}))
    records, (problem,) = read_records()
    assert records["data/a.png"].items is None
    assert "has no `annotations`" in problem


@pytest.mark.parametrize(
    "file_name",
    [
        "a b.png",
        "images\\4/a b.png",
        "C:\\scans\\a b.png",
        "/data/upload/4/a b.png",
        "/data/local-files/?d=scans%5Ca%20b.png",
        "https://example.com/scans/a%20b.png?signature=a/b.png",
        "a b",
    ],
)
def test_file_name_is_found_by_unique_name(file_name):
    write_images("data/images/a b.png", "data/images/b.png")
    write_annotation_file("data/result.json", {0: file_name, 1: "images/b.png"} if "/" in file_name else {0: file_name})
    records, _ = read_records()
    assert not records["images/a b.png"].problems


def test_file_name_matches_despite_unicode_form_and_suffix_case():
    write_images("data/e\u0301.png", "data/a.PNG", "data/b.png")
    path = write_annotation_file("data/labels.json", {1: "\xe9.png", 2: "a.png", 3: "b.png"})
    assert len(build_dataset("coco", path).get_split("val")) == 3


@pytest.mark.parametrize(
    ("images", "file_names", "message"),
    [
        (["x/a.png", "y/a.png"], ["old/a.png"], r"several images: .*x/a\.png, .*y/a\.png"),
        (["a.png", "y/a.png"], ["old/a.png"], r"several images: .*data/a\.png, .*y/a\.png"),
        (["images/a.png", "data/a.png"], ["a.png"], r"several images: .*data/a\.png, .*images/a\.png"),
        (["masks/a.png"], ["a.jpg"], r"matches no image.*masks/a\.png"),
        (["thumbnails/a.png", "b.png"], ["a.png", "b.png"], r"matches no image.*thumbnails/a\.png"),
        (["x/a.png"], ["y/a.png", "x/a.png"], r"x/a\.png, which another entry"),
        (["images/a.png"], ["upload/1/a.png", "upload/2/a.png"], r"images/a\.png, which another entry"),
    ],
)
def test_unsafe_file_name_is_reported_with_candidates(images, file_names, message):
    write_images(*(f"data/{image}" for image in images))
    path = write_annotation_file("data/labels.json", dict(enumerate(file_names)))
    with pytest.raises(UserError, match=rf"labels\.json: The file_name '{file_names[0]}' .*{message}"):
        build_dataset("coco", path).get_split("val")


@pytest.mark.parametrize("test_images", [["test/2.png"], []])
def test_missing_image_is_not_taken_from_another_split(test_images):
    write_images("data/train/1.png", "data/train/2.png", *(f"data/{image}" for image in test_images))
    for split in ("train", "test"):
        write_annotation_file(f"data/annotations/instances_{split}.json", {1: "1.png", 2: "2.png"})
    records = read_coco(Path("data").absolute()).records
    assert not [record for record in records if record.split == "test" and Path(record.image).parent.name == "train"]
    with pytest.raises(UserError, match=r"1\.png"):
        build_dataset("coco", "data").get_split("test")


@pytest.mark.parametrize("root", ["data/annotations", "data/annotations/instances_val.json"])
def test_root_in_annotation_directory_gives_relative_paths(root):
    write_images("data/valid/a.png")
    write_annotation_file("data/annotations/instances_val.json", {1: "a.png"})
    assert list(build_dataset("coco", root).get_split("val").files) == ["valid/a.png"]


def test_skipped_json_files_are_reported():
    write_images("data/train/a.png")
    skipped_names = ["annotations/instances_default", "annotations/captions_train", "test", "train/labels"]
    for name in ("annotations/instances_train", *skipped_names):
        write_annotation_file(f"data/{name}.json", {1: "a.png"})
    write_file("data/annotations/train_results.json", "[]")
    records, problems = read_records()
    assert list(records) == ["train/a.png"]
    for name in (*skipped_names, "annotations/train_results"):
        assert any(f"data/{name}.json" in problem and "is skipped" in problem for problem in problems)


def test_directory_with_only_other_tasks_raises_with_file_name():
    write_annotation_file("data/annotations/person_keypoints_default.json", {1: "a.png"})
    with pytest.raises(UserError, match=r"person_keypoints_default\.json: The file is skipped"):
        read_records()
