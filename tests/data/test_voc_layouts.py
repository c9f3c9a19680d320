"""Pairing, split lists and label maps of the VOC reader."""

import random
from pathlib import Path

import pytest

from tests.data.formats import CLASS_NAMES, format_voc_xml, write_random_image
from tests.helpers import build_dataset, write_file
from xraydet.data.datasets.voc import read_voc
from xraydet.errors import UserError

GUN = ("Gun", 1, 2, 30, 40)
LAYOUTS = {  # image path, XML path, list path
    "devkit": ("VOC{day}/JPEGImages/{stem}.png", "VOC{day}/Annotations/{stem}.xml", "VOC{day}/ImageSets/Main"),
    "cvat": ("JPEGImages/{day}/{stem}.png", "Annotations/{day}/{stem}.xml", "ImageSets/Main"),
    "roboflow": ("{split}/{day}/{stem}.png", "{split}/{day}/{stem}.xml", None),
    "fiftyone": ("{split}/data/{day}/{stem}.png", "{split}/labels/{day}/{stem}.xml", None),
    "label_studio": ("{split}/{day}/images/{stem}.png", "{split}/{day}/Annotations/{stem}.xml", None),
    "labelimg": ("{split}/{day}/scans/{stem}.png", "{split}/{day}/xml/{stem}.xml", None),
}


def write_samples(*sample_ids, root="data", annotations=(GUN,)):
    for sample_id in sample_ids:
        write_random_image(f"{root}/JPEGImages/{sample_id}.png")
        write_file(f"{root}/Annotations/{sample_id}.xml", format_voc_xml(annotations))


def write_lists(root="data", **entries_by_name):
    for name, entries in entries_by_name.items():
        write_file(f"{root}/ImageSets/Main/{name}.txt", entries)


def read_annotations(dataset):
    """Map each relative path to its split and its annotations."""
    contents = {}
    for split in map(dataset.get_split, dataset.split_names):
        for index, file in enumerate(split.files):
            ground_truth = split.get_ground_truth(index)
            class_names = [split.class_names[label] for label in ground_truth.labels]
            boxes = ground_truth.boxes.tolist()
            contents[file] = (split.name, [(name, *box) for name, box in zip(class_names, boxes, strict=True)])
    return contents


def read_splits(root="data", **options):
    contents = read_annotations(build_dataset("voc", root, **options))
    return {Path(file).stem: split for file, (split, _) in contents.items()}


def generate_annotations(rng, class_names=CLASS_NAMES):
    corners = [(rng.randrange(10) + 20 * index, rng.randrange(30)) for index in range(rng.randint(1, 3))]
    return [(rng.choice(class_names), x, y, x + rng.randint(5, 20), y + rng.randint(5, 30)) for x, y in corners]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_read_voc_returns_the_written_boxes_with_colliding_stems(layout, seed):
    rng = random.Random(seed)
    image_template, label_template, list_template = LAYOUTS[layout]
    expected = {}
    entries_by_list = {}
    for day in ("2007", "2012"):
        stems = rng.sample(["a", "a.01", "test", "scan 1", "007", "7"], 6)
        for stem, split in zip(stems, ("train", "val", "test") * 2, strict=True):
            annotations = generate_annotations(rng)
            image_path = image_template.format(day=day, stem=stem, split=split)
            write_random_image(f"data/{image_path}")
            write_file("data/" + label_template.format(day=day, stem=stem, split=split), format_voc_xml(annotations))
            expected[image_path] = (split, annotations)
            if list_template:
                sample_id = image_path.partition("JPEGImages/")[2].removesuffix(".png")
                entry = rng.choice([sample_id, f"{sample_id}.png", f"C:\\scans\\{image_path}".replace("/", "\\")])
                entries_by_list.setdefault(f"data/{list_template.format(day=day)}/{split}.txt", []).append(entry)
    for list_path, entries in entries_by_list.items():
        write_file(list_path, "\n".join(entries))
    assert read_annotations(build_dataset("voc", "data")) == expected


@pytest.mark.parametrize(
    "lists",
    [
        {"train": "a", "val": "b", "trainval": "a\nb", "test": "c", "gun_train": "a  1", "train_val": "b -1"},
        {"trainval": "a\nb", "val": "b", "test": "c"},
        {"trainval": "a\nb", "train": "a", "test": "c"},
        {"gun_train": "a  1", "gun_val": "b -1", "gun_trainval": "a  1\nb -1", "gun_test": "c  0"},
        {"Train": "JPEGImages/a.png Annotations/a.xml", "Validation": "b.xml", "Test": "./c.jpg"},
    ],
)
def test_read_voc_finds_lists_below_the_root_and_reports_unlisted_images(lists, caplog):
    write_samples("a", "b", "c", "unlisted", root="data/VOC2007")
    write_random_image("data/VOC2007/SegmentationClass/a.png")
    write_lists("data/VOC2007", **lists)
    write_samples("without_lists", root="data/VOC2012")
    assert read_splits(unlabelled="benign") == {"a": "train", "b": "val", "c": "test"}
    assert "unlisted.png: The file is not listed" in caplog.text
    assert "without_lists.png: The file is in no split list" in caplog.text


@pytest.mark.parametrize("entry", ["absent", "a.01", "day2/b", "b", "day1/a"])
def test_read_voc_reports_a_listed_image_that_is_absent(entry):
    write_samples("a", "day1/b", "c")
    write_lists(train="a", val="day1/b", test=f"c\n{entry}")
    with pytest.raises(UserError, match=rf"test\.txt, line 2: No image matches '{entry}'"):
        read_splits()


def test_read_voc_reports_an_absent_image_of_the_default_list():
    write_samples("a", "b")
    write_lists(default="a\nb\nabsent")
    with pytest.raises(UserError, match="No image matches 'absent'"):
        read_splits()


def test_read_voc_names_the_candidates_of_an_ambiguous_entry():
    write_samples("day1/a", "day2/a", "b")
    write_lists(train="b", test="a")
    with pytest.raises(UserError, match=r"'a' matches several images: .*day1/a\.png, .*day2/a\.png"):
        read_splits()


def test_read_voc_refuses_a_split_list_with_an_unknown_name():
    write_samples("a", "b")
    write_lists(train="a", testing="b")
    with pytest.raises(UserError, match=r"testing\.txt: .*Rename it"):
        read_splits()


@pytest.mark.parametrize(
    ("image_paths", "label_files", "message"),
    [
        (["a.jpg", "a.png"], ["a.xml"], r"several images: .*a\.jpg, .*a\.png"),
        (["images/1/a.png", "images/2/a.png"], ["Annotations/a.xml"], r"several images: .*1/a\.png, .*2/a\.png"),
        (["a.png"], ["a.xml", "Annotations/a.xml"], r"several label files: .*a\.xml, .*Annotations/a\.xml"),
        (["images/1/a.png"], ["Annotations/2/a.xml"], r"2/a\.jpg: The image is missing"),
        (["train/a.png"], ["test/a.xml"], r"test/a\.jpg: The image is missing"),
    ],
)
def test_read_voc_refuses_files_that_do_not_match_one_to_one(image_paths, label_files, message):
    for path in ["b.png", *image_paths]:
        write_random_image(f"data/{path}")
    for path in ["b.xml", *label_files]:
        write_file(f"data/{path}", format_voc_xml([GUN]))
    with pytest.raises(UserError, match=message):
        read_splits()


def test_read_voc_does_not_take_a_label_file_named_test_for_a_list():
    for stem in ("test", "test.01"):
        write_random_image(f"data/{stem}.png")
        write_file(f"data/{stem}.xml", format_voc_xml([GUN]))
        write_file(f"data/{stem}.txt", "0 0.5 0.5 0.1 0.1")
    assert read_splits().keys() == {"test", "test.01"}


def test_read_voc_applies_each_label_map_to_its_directory():
    for split, class_name in (("train", "Knife"), ("val", "Gun"), ("test", "Axe")):
        write_samples("a", root=f"data/{split}", annotations=[(class_name, 1, 2, 30, 40)])
    write_file("data/train/labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\nKnife:1,2,3::\n")
    write_file("data/val/labelmap.txt", "blade: long:1,2,3::\n\nGun:4,5,6::\n")
    assert build_dataset("voc", "data").class_names == ["Knife", "blade: long", "Gun", "Axe"]
    write_samples("b", root="data/train")
    with pytest.raises(UserError, match=r"b\.xml, line 3: Unknown class 'Gun'.*labelmap\.txt in .*/train"):
        read_splits()


def test_read_voc_refuses_a_label_map_line_without_columns():
    write_samples("a")
    write_file("data/labelmap.txt", "My classes\nGun:1,2,3::\n")
    with pytest.raises(UserError, match=r"labelmap\.txt, line 1: Expected 'name:color"):
        read_splits()


def test_read_voc_refuses_an_empty_list_unless_image_sets_are_ignored():
    write_samples("a", "b")
    write_lists(train="a", test="")
    with pytest.raises(UserError, match=r"test\.txt: The list selects no image"):
        read_splits()
    assert read_splits(image_sets=False).keys() == {"a", "b"}


def read_object_with_children(children):
    write_random_image("data/test/a.png")
    label_text = format_voc_xml([("Gun", 28, 4, 36, 44)]).replace("<object>", f"<object>{children}")
    write_file("data/test/a.xml", label_text)
    return read_annotations(build_dataset("voc", "data", classes=["Gun"]))["test/a.png"][1]


def format_rotation(value):
    return f"<attributes><attribute><name>rotation</name><value>{value}</value></attribute></attributes>"


@pytest.mark.parametrize(
    ("children", "expected"),
    [
        (format_rotation(90.0), (12, 20, 52, 28)),
        (format_rotation(0.0), (28, 4, 36, 44)),
        ("<rotation>270</rotation>", (12, 20, 52, 28)),
        (format_voc_xml([GUN]).splitlines()[2].replace("object>", "part>"), (28, 4, 36, 44)),
    ],
)
def test_voc_object_applies_its_rotation_and_ignores_its_parts(children, expected):
    assert read_object_with_children(children) == [("Gun", *expected)]


@pytest.mark.parametrize(
    ("children", "message"),
    [
        (format_rotation("inf"), "finite number of degrees"),
        ("<name>Knife</name>", "several <name>"),
        (format_voc_xml([GUN]).splitlines()[2], "nested in <object>"),
    ],
)
def test_voc_object_with_unusable_children_is_refused(children, message):
    with pytest.raises(UserError, match=message):
        read_object_with_children(children)


@pytest.mark.parametrize("declaration", ["", '<?xml version="1.0" encoding="GBK"?>'])
def test_read_voc_names_each_gbk_file(declaration):
    write_samples("a", "b")
    label_text = declaration + format_voc_xml([GUN]).replace("<size>", "<folder>\u884c\u674e</folder><size>")
    for path in Path("data/Annotations").iterdir():
        path.write_bytes(label_text.encode("gbk"))
    problems = [problem for record in read_voc(Path("data")).records for problem in record.problems]
    assert [Path(problem.file).name for problem in problems] == ["a.xml", "b.xml"]
    assert all(problem.blocking and "Save it as UTF-8" in problem.message for problem in problems)
