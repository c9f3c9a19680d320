"""Ambiguous and unusual YOLO datasets, each of which gives the stated result or names its cause."""

import json
import shutil
from pathlib import Path

import pytest

from tests.data.formats import write_random_image
from tests.helpers import build_dataset, write_file
from xraydet.data.datasets.threat_labels import find_threat_labels
from xraydet.data.datasets.yolo import read_yolo
from xraydet.data.views import ViewLayout, group_into_bags
from xraydet.errors import FileError, UserError
from xraydet.files import read_yaml

ROOT = Path("data")
KNIFE_ROW = "0 0.5 0.5 0.25 0.5"
GUN_ROW = "1 0.5 0.5 0.25 0.5"
BOX = (0.375, 0.25, 0.625, 0.75)
NAMES = "names: [knife, gun]\n"
SOURCES = "train: images/train\nval: images/val\n"
BASE_FILES = {
    "data.yaml": SOURCES + NAMES,
    "images/train/a.png": ...,
    "labels/train/a.txt": KNIFE_ROW,
    "images/val/b.png": ...,
    "labels/val/b.txt": GUN_ROW,
}
BASE_CONTENTS = {("train", "images/train/a.png"): ["knife"], ("val", "images/val/b.png"): ["gun"]}


def write_dataset(changes, base_files=BASE_FILES):
    """Write the text of each file. An ellipsis denotes an image, and None omits a file of `base_files`."""
    for name, content in (base_files | changes).items():
        if content is ...:
            write_random_image(ROOT / name)
        elif content is not None:
            write_file(ROOT / name, content)


def read_class_names_by_image(root=ROOT, **options):
    listing = read_yolo(root, **options)
    records = list(listing.records)
    assert not [problem for problem in listing.problems if problem.blocking]
    assert not [record.problems for record in records if record.problems]
    return {
        (record.split, Path(record.image).relative_to(ROOT.absolute()).as_posix()): [
            item.label for item in record.items
        ]
        for record in records
    }


def format_notes(**labels):
    return json.dumps({"categories": [{"id": label, "name": name} for name, label in labels.items()]})


EQUIVALENT_DATASETS = {
    "image_files": {"data.yaml": f"train: [images/train/a.png]\nval: images/val/b.png\n{NAMES}"},
    "mixed_sources": {
        "data.yaml": f"train: [images/train, t.txt]\nval: images/val\n{NAMES}",
        "t.txt": "images/train/a.png",
    },
    "names_mapping": {"data.yaml": SOURCES + "nc: 2.0\nnames: {1: gun, '0': knife}"},
    "backslashes": {"data.yaml": f"train: images\\train\nvalidation: .\\images\\val\n{NAMES}"},
    "other_yaml_name": {"data.yaml": None, "xray.yml": SOURCES + NAMES, "hyp.yaml": "lr: 1"},
    "nc_with_class_file": {"data.yaml": SOURCES + "nc: 2", "classes.txt": "knife\ngun\n\n"},
    "confirmed_class_file": {"classes.txt": "# classes\nKnife\n\ngun"},
    "notes_only": {"data.yaml": SOURCES, "notes.json": format_notes(gun=1, knife=0)},
    "unrelated_text_files": {"labels/train/notes.txt": "Checked in May.", "runs/labels/c.txt": GUN_ROW},
    "equal_label_files": {"images/train/a.txt": KNIFE_ROW},
    "label_next_to_image": {"labels/train/a.txt": None, "labels/train/notes.txt": "x", "images/train/a.txt": KNIFE_ROW},
    "converted_original": {"images/train/a.dcm": "DICM"},
    "foreign_list": {"data.yaml": f"train: t.txt\nval: images/val\n{NAMES}", "t.txt": "C:\\x\\images\\train\\a.png"},
    "list_in_subdirectory": {
        "data.yaml": f"train: l/t.txt\nval: images/val\n{NAMES}",
        "l/t.txt": "../images/train/a.png",
    },
    "roboflow_with_outer_directory": {
        "data.yaml": f"train: ../images/train\nval: ../images/val\ntest: ../images/test\nroboflow: {{}}\n{NAMES}",
        "../images/train/x.png": ...,
    },
}


@pytest.mark.parametrize("changes", EQUIVALENT_DATASETS.values(), ids=EQUIVALENT_DATASETS)
def test_read_yolo_accepts_equivalent_dataset(changes):
    write_dataset(changes)
    assert read_class_names_by_image() == BASE_CONTENTS


@pytest.mark.parametrize(
    "text",
    [f"path: ../data\n{SOURCES}", f"path: data\n{SOURCES}", "train: ../data/images/train\nval: ../data/images/val\n"],
)
def test_read_yolo_resolves_paths_of_yaml_in_another_directory(text):
    write_dataset({"data.yaml": None})
    assert read_class_names_by_image(write_file("configs/xray.yaml", text + NAMES)) == BASE_CONTENTS


LIST_YAML = f"train: t.txt\nval: images/val\n{NAMES}"
REJECTED_DATASETS = {
    "two_suffixes": ({"images/train/a.jpg": ...}, r"a\.txt matches several images: .*a\.jpg, .*a\.png"),
    "two_label_files": ({"images/train/a.txt": GUN_ROW}, r"several label files: .*labels/train/a\.txt, .*a\.txt"),
    "label_in_other_split": ({"images/train/c.png": ..., "labels/val/c.txt": GUN_ROW}, r"c\.png.*labels/val/c\.txt"),
    "label_in_parent": ({"images/train/c.png": ..., "labels/c.txt": GUN_ROW}, r"c\.png.*labels/c\.txt"),
    "label_in_subdirectory": ({"images/train/c.png": ..., "labels/train/x/c.txt": GUN_ROW}, r"c\.png.*x/c\.txt"),
    "label_in_other_case": ({"images/train/c.png": ..., "labels/train/C.txt": GUN_ROW}, r"c\.png.*C\.txt"),
    "label_with_image_suffix": (
        {"images/train/c.png": ..., "labels/train/c.png.txt": GUN_ROW},
        r"belong to .*png\.txt",
    ),
    "label_in_other_split_without_yaml": (
        {"data.yaml": None, "classes.txt": "knife\ngun", "images/train/c.png": ..., "labels/val/c.txt": GUN_ROW},
        r"c\.png.*labels/val/c\.txt",
    ),
    "xml_label": ({"images/train/c.png": ..., "images/train/c.xml": "<annotation><object>"}, r"c\.xml has annotations"),
    "orphan_named_test": ({"labels/train/test.txt": GUN_ROW}, r"test\.jpg: The image is missing"),
    "unsupported_image_type": ({"images/train/c.heic": "ftypheic"}, r"c\.heic: "),
    "missing_listed_image": (
        {"data.yaml": LIST_YAML, "t.txt": "./images/train/a.png\n./images/train/b.png"},
        r"train/b\.png: The image is missing.*t\.txt",
    ),
    "ambiguous_list_entry": (
        {"data.yaml": LIST_YAML, "t.txt": "a.png", "images/val/a.png": ...},
        r"t\.txt, line 1: 'a\.png' matches several images: images/train/a\.png, images/val/a\.png",
    ),
    "missing_source": ({"data.yaml": f"train: images/train\nval: x\n{NAMES}"}, "`val` refers to .* does not exist"),
    "missing_test_source": ({"data.yaml": f"train: images/train\ntest: [images/val, x]\n{NAMES}"}, "`test` refers to"),
    "empty_list": ({"data.yaml": f"train: images/train\nval: v.txt\n{NAMES}", "v.txt": ""}, r"v\.txt, which has no"),
    "ambiguous_source": (
        {"data.yaml": f"train: ../images/train\n{NAMES}", "../images/train/x.png": ...},
        "`train` may refer to .* or to ",
    ),
    "several_yaml_files": ({"data.yaml": None, "a.yaml": NAMES, "b.yaml": NAMES}, r"a\.yaml, b\.yaml"),
    "nested_lists": (
        {"data.yaml": None, "x/obj.names": "knife", "x/train.txt": "c.png", "x/c.png": ..., "x/c.txt": KNIFE_ROW},
        "data/x: It defines a dataset with its own splits",
    ),
    "repeated_key": ({"data.yaml": SOURCES + NAMES + "val: x"}, r"data\.yaml, line 4: .*`val` repeats that in line 2"),
    "repeated_label": ({"data.yaml": SOURCES + "names:\n  0: knife\n  0: gun"}, "line 5: .*`0` repeats"),
    "nc_contradicts_names": ({"data.yaml": SOURCES + NAMES + "nc: 3"}, "`nc` is 3, but `names` has 2"),
    "nc_contradicts_class_file": ({"data.yaml": SOURCES + "nc: 3", "classes.txt": "a\nb"}, r"`nc` is 3.*classes\.txt"),
    "invalid_kpt_shape": ({"data.yaml": SOURCES + NAMES + "kpt_shape: 17"}, "`kpt_shape` must be"),
    "repeated_name": ({"data.yaml": SOURCES + "names: [gun, Gun]"}, r"data\.yaml: The classes 0 and 1 are both named"),
    "empty_name": ({"data.yaml": SOURCES + "names: ['', gun]"}, "The name of class 0 is empty"),
    "blank_line": ({"data.yaml": None, "classes.txt": "knife\n\ngun"}, r"classes\.txt, line 2: A blank line"),
    "comment_line": ({"data.yaml": None, "obj.names": "# v2\nknife\ngun"}, r"obj\.names, line 1: A comment line"),
    "class_file_contradicts_names": (
        {"labels/val/classes.txt": "gun\nknife"},
        r"data\.yaml, but 'gun' in .*val/classes",
    ),
    "class_files_differ": (
        {"data.yaml": None, "classes.txt": "knife\ngun", "obj.names": "gun\nknife"},
        r"classes\.txt, but 'gun' in .*obj\.names",
    ),
    "directory_without_class_file": (
        {"data.yaml": SOURCES, "x/classes.txt": "gun\nknife", "labels/train/classes.txt": "knife\ngun"},
        "labels/val: It has label files but no class list",
    ),
    "no_class_names": ({"data.yaml": SOURCES}, "defines no class names"),
}


@pytest.mark.parametrize(("changes", "message"), REJECTED_DATASETS.values(), ids=REJECTED_DATASETS)
def test_get_split_rejects_ambiguous_yolo_dataset(changes, message):
    write_dataset(changes)
    with pytest.raises(UserError, match=message):
        build_dataset("yolo", ROOT).get_split("train")


def test_skip_bad_omits_image_with_misplaced_label_file():
    write_dataset({"images/train/c.png": ..., "labels/c.txt": GUN_ROW})
    assert list(build_dataset("yolo", ROOT, skip_bad=True).get_split("train").files) == ["images/train/a.png"]


def test_read_yolo_list_does_not_take_label_of_subdirectory():
    files = {"train.txt": "./images/1.png\n./images/2.png", "val.txt": "./images/x/1.png\n./images/x/2.png"}
    files |= dict.fromkeys(["images/1.png", "images/2.png", "images/x/1.png", "images/x/2.png"], ...)
    files |= {"labels/1.txt": KNIFE_ROW, "labels/x/1.txt": GUN_ROW, "labels/x/2.txt": GUN_ROW}
    write_dataset(files, {"data.yaml": f"train: train.txt\nval: val.txt\n{NAMES}"})
    assert list(read_class_names_by_image().values()) == [["knife"], [], ["gun"], ["gun"]]


def test_read_yolo_accepts_images_named_like_lists_and_class_files():
    files = {"train.png": ..., "train.txt": GUN_ROW, "test.png": ..., "test.txt": "", "classes.png": ...}
    write_dataset(files, {"classes.txt": "knife\ngun"})
    assert read_class_names_by_image() == {
        (None, "classes.png"): [],
        (None, "test.png"): [],
        (None, "train.png"): ["gun"],
    }


def test_read_yolo_flat_save_directory_requires_unique_stems():
    files = {"scans/day1/a.png": ..., "scans/day2/b.png": ..., "txt/a.txt": KNIFE_ROW, "txt/b.txt": GUN_ROW}
    write_dataset(files, {"txt/classes.txt": "knife\ngun"})
    assert list(read_class_names_by_image().values()) == [["knife"], ["gun"]]
    write_random_image(ROOT / "scans/day2/a.png")
    problems = [problem for record in read_yolo(ROOT).records for problem in record.problems]
    assert [Path(problem.file).parent.name for problem in problems] == ["day1", "day2"]


def test_read_yolo_reports_one_directory_in_both_splits():
    write_dataset({"data.yaml": f"train: images/train\nval: ./images/train/\n{NAMES}"})
    assert read_class_names_by_image() == {(split, "images/train/a.png"): ["knife"] for split in ("train", "val")}


def test_read_yolo_warns_about_label_files_in_no_split():
    write_dataset({"data.yaml": f"train: images/train\nnight: images/val\n{NAMES}", "labels/x/c.txt": GUN_ROW})
    orphan_problem, unused_problem = read_yolo(ROOT).problems
    assert "c.txt, have no image" in orphan_problem.message
    assert "b.txt, have an image in no split" in unused_problem.message


def test_read_yolo_nc_without_names_uses_option_or_numbered_names():
    write_dataset({"data.yaml": SOURCES + "nc: 2"})
    assert read_yolo(ROOT).classes == ["class_0", "class_1"]
    assert read_class_names_by_image(classes=["knife", "gun"]) == BASE_CONTENTS


@pytest.mark.parametrize("changes", [{}, {"data.yaml": None, "classes.txt": "knife\ngun"}])
def test_read_yolo_classes_option_must_agree_with_dataset(changes):
    write_dataset(changes)
    assert read_yolo(ROOT, classes=["Knife", "Gun"]).classes == ["Knife", "Gun"]
    with pytest.raises(UserError, match=r"Class 0 is 'gun' in data\.classes, but 'knife' in .*(yaml|txt)"):
        read_yolo(ROOT, classes=["gun", "knife"])


@pytest.mark.parametrize(
    ("row", "yaml_line", "confidence_column", "expected"),
    [
        (f"{KNIFE_ROW} 7", "", False, BOX),
        (f"{KNIFE_ROW} 0.93", "", True, BOX),
        (f"{KNIFE_ROW} 0.93 1", "", True, BOX),
        (f"{KNIFE_ROW} 0.1 0.1 0.9 0.9", "kpt_shape: [2, 2]", False, BOX),
        (f"{KNIFE_ROW} 0.1 0.1 1 0.9 0.9 0 4", "kpt_shape: [2, 3]", False, BOX),
        (f"{KNIFE_ROW} 0.1 0.1 2 0.0 0.0 0", "", False, BOX),
        ("0 0.375 0.5 0.5 0.25 0.625 0.5 0.5 0.75 12", "", False, BOX),
        ("0 0.375 0.5 0.5 0.25 0.625 0.75 0.93", "", True, BOX),
        (f"{KNIFE_ROW} 0.93", "", False, "got 6. If the last one is a confidence"),
        (f"{KNIFE_ROW} 0.93 1", "", False, "may be a triangle, or a box"),
        (f"{KNIFE_ROW} 0.1 0.1 2", "", False, "may be a box with one keypoint"),
        (f"{KNIFE_ROW} 0.1 0.1", "kpt_shape: [2, 2]", False, "Expected 9 space-separated values"),
        ("0 0.1 0.1 nan 0.5 0.9 0.9", "", False, "finite coordinates"),
    ],
)
def test_read_yolo_row_gives_box_or_problem(row, yaml_line, confidence_column, expected):
    write_dataset({"data.yaml": SOURCES + NAMES + yaml_line, "labels/train/a.txt": row})
    record, _ = read_yolo(ROOT, confidence_column=confidence_column).records
    if isinstance(expected, str):
        assert expected in record.problems[0].message
    else:
        assert [item.box for item in record.items] == [expected]


def test_find_threat_labels_ignores_label_of_other_image_unless_it_is_a_copy():
    write_dataset({"images/x/a.png": ..., "labels/a.txt": KNIFE_ROW}, {})
    write_file(ROOT / "images/a.png", "other content")
    bags = list(group_into_bags([str(ROOT.absolute() / "images/x/a.png")], ViewLayout()))
    assert not list(find_threat_labels(bags))
    shutil.copy(ROOT / "images/x/a.png", ROOT / "images/a.png")
    assert [label_file.name for _, label_file in find_threat_labels(bags)] == ["a.txt"]


def test_read_yaml_rejects_repeated_key_and_accepts_merge_key():
    assert read_yaml(write_file("a.yaml", "a: &x {b: 1}\nc: {<<: *x, b: 2}"))["c"] == {"b": 2}
    with pytest.raises(FileError, match=r"line 3: .*the key `b` repeats that in line 2"):
        read_yaml(write_file("a.yaml", "a:\n  b: 1\n  b: 2"))
