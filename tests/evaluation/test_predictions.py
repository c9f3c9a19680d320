import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import build_split, write_file
from xraydet.data.split import PackedStrings
from xraydet.errors import UserError
from xraydet.evaluation.predictions import build_coco_entries, read_predictions
from xraydet.structures import Detections

CLASS_NAMES = ("knife", "gun")
CATEGORIES = {1: 0, 2: 1}


def build_named_split(files, image_ids=None, categories=None, **fields):
    """Return a val split of `files`. With `image_ids` it is COCO data, in which each image has `CATEGORIES`."""
    if image_ids and not categories:
        categories = [CATEGORIES] * len(files)
    split = build_split([[] for _ in files], CLASS_NAMES)
    return replace(split, files=PackedStrings(files), image_ids=image_ids, categories=categories, **fields)


def build_result(image_id, file_name=None, category_id=1, **fields):
    result = {"image_id": image_id, "category_id": category_id, "bbox": [4, 4, 16, 12], "score": 0.5, **fields}
    return result | ({"file_name": file_name} if file_name else {})


def build_entry(file, *labels):
    return {"file": file, "detections": [{"label": label, "score": 0.5, "box": [4, 4, 20, 16]} for label in labels]}


def read_labels(entries, split, **options):
    """Return the predicted class names by file, for the images that have any."""
    detections, _ = read_predictions(write_file("results.json", json.dumps(entries)), split, **options)
    return {
        file: [split.class_names[label] for label in image_detections.labels]
        for file, image_detections in zip(split.files, detections, strict=True)
        if len(image_detections)
    }


@pytest.mark.parametrize(
    ("files", "image_ids", "reference", "expected_file"),
    [
        (["2.png", "1.png"], [1, 2], (1, "1.png"), "1.png"),
        (["2.png", "1.png"], [1, 2], (1, "2.png"), "2.png"),
        (["1.png", "2.png"], [1, 2], (1,), "1.png"),
        (["a.png", "b.png"], ["007", 7], ("007",), "a.png"),
        (["a.png", "b.png"], ["007", 7], ("7",), "b.png"),
        (["007.png", "b.png"], [1, 2], (7,), "007.png"),
        (["007.png", "7.png"], [1, 2], ("007",), "007.png"),
        (["007.png", "7.png"], [1, 2], (7, "007.png"), "007.png"),
        (["a.jpg", "a.png"], [1, 2], ("a", "a.png"), "a.png"),
        (["a.jpg", "a.png"], [1, 2], ("a.png",), "a.png"),
        (["a.rf.1.jpg", "a.rf.2.jpg"], [1, 2], ("a.rf.2",), "a.rf.2.jpg"),
        (["e\u0301.png", "b.png"], [1, 2], ("\xe9", "\xe9.png"), "e\u0301.png"),
        (["x/a.png", "y/a.png"], [1, 2], ("y/a",), "y/a.png"),
        (["x/a.png", "y/a.png"], [1, 2], (2, "a.png"), "y/a.png"),
        (["easy/a.png", "hard/a.png"], [1, 1], (1, "D:\\pidray\\hard\\a.png"), "hard/a.png"),
        (["easy/a.png", "hard/b.png"], [1, 1], (1, "b.png"), "hard/b.png"),
        (["train/a.png", "train/b.png"], [1, 2], ("a", "export/images/val/a.jpg"), "train/a.png"),
    ],
)
def test_coco_result_resolves_to_one_image(files, image_ids, reference, expected_file):
    assert read_labels([build_result(*reference)], build_named_split(files, image_ids)) == {expected_file: ["knife"]}


@pytest.mark.parametrize(
    ("files", "image_ids", "references", "message"),
    [
        (["2.png", "1.png"], [1, 2], [(1,)], r"image_id 1 is the dataset's id of 2\.png, and the stem of 1\.png"),
        (["easy/a.png", "hard/b.png"], [1, 1], [(1,)], r"several scans called '1': easy/a\.png, hard/b\.png"),
        (["007.png", "7.png"], [1, 2], [(7,)], r"007\.png, 7\.png"),
        (["x/1.png", "y/1.png"], [1, 2], [(1, "1.png")], r"x/1\.png, y/1\.png"),
        (["a.png", "y/a.png"], [1, 2], [("a", "a.png")], r"a\.png, y/a\.png"),
        (["a.png", "b.png"], [1, 2], [(1,), (2,), (3,)], "no scan called '3'"),
        (["a.png", "b.png"], [1, 2], [(1, "c.png")], r"no scan called 'c\.png'"),
        (["1.png", "b.png"], [1, 2], [("1.5",)], r"no scan called '1\.5'"),
        (["val/a.png", "val/b.png"], [1, 2], [("a", "train/a.png")], r"no scan called 'train/a\.png'"),
        (["x/a.png", "y/b.png"], [1, 2], [("a", "y/a.png")], r"no scan called 'y/a\.png'"),
        (["x/a.png", "x/b.png"], [1, 2], [("a", "x/a.png"), ("a", "y/a.png")], r"Both 'x/a\.png' and 'y/a\.png'"),
    ],
)
def test_unresolved_coco_result_raises_with_candidates(files, image_ids, references, message):
    with pytest.raises(UserError, match=rf"results\.json: .*{message}"):
        read_labels([build_result(*reference) for reference in references], build_named_split(files, image_ids))


@pytest.mark.parametrize(("image_ids", "expected_files"), [([0, 1], ["1.png", "2.png"]), ([1, 3], ["1.png", "3.png"])])
def test_image_id_with_one_interpretation_decides_for_all(image_ids, expected_files, caplog):
    split = build_named_split(["1.png", "2.png", "3.png"], [0, 1, 2])
    assert list(read_labels(list(map(build_result, image_ids)), split)) == expected_files
    assert "The image ids are read as" in caplog.text


def test_image_ids_option_selects_interpretation():
    split = build_named_split(["2.png", "1.png"], [1, 2])
    assert read_labels([build_result(1)], split, image_ids="dataset") == {"2.png": ["knife"]}
    assert read_labels([build_result(1)], split, image_ids="stem") == {"1.png": ["knife"]}


def test_image_entries_resolve_relative_to_common_directory():
    split = build_named_split(["val/a.png", "val/x/a.png", "val/x/a.jpg"])
    entries = [build_entry("x\\a.png", "gun"), build_entry("a.png", "Knife"), build_entry("/copy/val/x/a.jpg")]
    assert read_labels(entries, split) == {"val/a.png": ["knife"], "val/x/a.png": ["gun"]}
    with pytest.raises(UserError, match=r"several scans called 'x/a': val/x/a\.png, val/x/a\.jpg"):
        read_labels([build_entry("x/a")], split)
    with pytest.raises(UserError, match=r"no scan called 'b\.png'"):
        read_labels([*entries, build_entry("b.png")], split)


def test_category_id_belongs_to_annotation_file_of_image():
    split = build_named_split(["a.png", "b.png"], [1, 2], [{1: 0, 2: 1}, {"1": 1}])
    assert read_labels([build_result(1), build_result(2)], split) == {"a.png": ["knife"], "b.png": ["gun"]}
    with pytest.raises(UserError, match=r"category ids \[2\], but 1 is gun"):
        read_labels([build_result(2, category_id=2)], split)


def test_results_by_stem_require_first_category_id_if_dataset_counts_from_zero():
    split = build_named_split(["a.png"], [5], [{0: 0, 1: 1}])
    assert read_labels([build_result(5)], split) == {"a.png": ["gun"]}
    with pytest.raises(UserError, match="may count from 0 or from 1"):
        read_labels([build_result("a", "a.png")], split)
    assert read_labels([build_result("a", "a.png")], split, first_category_id=1) == {"a.png": ["knife"]}


def test_category_name_takes_precedence_unless_classes_is_given():
    split = build_named_split(["a.png"], [1])
    results = [build_result(1, category_name="Gun")]
    assert read_labels(results, split) == read_labels(results, split, first_category_id=1) == {"a.png": ["gun"]}
    assert read_labels(results, split, first_category_id=1, classes=CLASS_NAMES) == {"a.png": ["knife"]}


def test_class_map_applies_to_names_order_and_dataset_ids():
    source_names = ["Dagger", "lighter", "gun", "knife"]
    class_map = {"dagger": "knife", "lighter": None}
    split = build_named_split(["a.png"], [1], [{1: 0, 2: None, 3: 1, 4: 0}], class_map=class_map)
    results = [build_result(1, category_id=category_id) for category_id in (1, 2, 3, 4)]
    expected = {"a.png": ["knife", "gun"]}  # The two merged classes have the same box, which is kept once.
    assert read_labels([build_entry("a.png", *source_names)], split) == expected
    assert read_labels(results, split) == expected
    assert read_labels(results, split, first_category_id=1, classes=source_names) == expected
    with pytest.raises(UserError, match=r"before or after data\.class_map"):
        read_labels(results, split, first_category_id=1)


def test_empty_results_need_no_category_options(caplog):
    assert read_labels([], build_named_split(["a.png"])) == {}
    assert "has no results" in caplog.text


def test_normalized_boxes_are_rejected():
    with pytest.raises(UserError, match="look normalized"):
        read_labels([build_result(1, bbox=[0.1, 0.2, 0.5, 0.5])], build_named_split(["a.png"], [1]))


@pytest.mark.parametrize("seed", range(10))
def test_coco_entries_round_trip_with_colliding_ids_and_stems(seed):
    rng = random.Random(seed)
    names = ["1.png", "1.jpg", "001.png", "2.png", "x/1.png"]
    files = [f"{directory}/{name}" for directory in ("easy", "hard") for name in rng.sample(names, 3)]
    image_ids = [*rng.sample([1, 2, "001"], 3), *rng.sample([1, 2, 3], 3)]
    split = build_named_split(files, image_ids, [{"01": 1, "02": 0}] * 3 + [{2: 1}] * 3)
    labels = [[rng.randrange(2) for _ in range(rng.randrange(3))] for _ in files]
    detections = [
        Detections(np.tile([4.5, 4, 20, 16], (len(row), 1)), np.full(len(row), 0.5), np.array(row, int))
        for row in labels
    ]
    entries = list(build_coco_entries(split, detections))
    expected_ids = [
        (image_ids[index], ["02", "01"][label] if index < 3 else [3, 2][label])
        for index, row in enumerate(labels)
        for label in row
    ]
    assert [(entry["image_id"], entry["category_id"]) for entry in entries] == expected_ids
    write_file("coco_results.json", json.dumps(entries))
    actual_detections, _ = read_predictions(Path("coco_results.json"), split)
    for actual, expected in zip(actual_detections, detections, strict=True):
        assert actual.labels.tolist() == expected.labels.tolist()
        assert actual.boxes.tolist() == expected.boxes.tolist()
