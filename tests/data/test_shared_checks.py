"""The checks that `DatasetIndex` applies to every reader."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.data import formats
from tests.data.formats import format_voc_xml, make_contents, write_random_image
from tests.helpers import build_dataset, load_json, run_command, write_file
from xraydet.data.images import read_image
from xraydet.errors import UserError

ROOT = Path("data")
KNIFE = ("Folding_Knife", 10, 8, 30, 24)


def write_coco_file(annotations):
    """Write one 80 x 64 image and its COCO file. `annotations` has (xywh box, iscrowd) pairs of the class knife."""
    write_random_image(ROOT / "a.jpg")
    content = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": 1, "name": "knife"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": box, "iscrowd": crowd} for box, crowd in annotations],
    }
    return write_file(ROOT / "labels.json", json.dumps(content))


def write_oriented_image(path, orientation, size):
    """Write an image of `size` (height, width) with a dark box at (8, 4, 24, 12) of its stored pixels."""
    pixels = np.full((*size, 3), 255, np.uint8)
    pixels[4:12, 8:24] = 0
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, exif=exif)


def find_dark_box(path):
    rows, columns = np.nonzero(read_image(path)[..., 0] < 128)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("layout", ["opixray", "yolo roboflow", "voc roboflow", "coco roboflow"])
def test_repeated_annotation_is_dropped_and_counted(layout, caplog):
    annotations = [KNIFE, ("Scissor", *KNIFE[1:]), KNIFE, KNIFE]
    formats.WRITERS_WITH_SPLITS[layout](ROOT, {"1": ("train", [KNIFE]), "2": ("test", annotations)})
    split = build_dataset(formats.get_reader_name(layout), ROOT).get_split("test")
    assert [split.class_names[label] for label in split.annotations.labels] == ["Folding_Knife", "Scissor"]
    assert split.repeated_count == 2
    assert "dropped from the test split: 2" in caplog.text


@pytest.mark.parametrize("box", [[0.25, 0.25, 0.5, 0.25], [0.9, 0.9, 0.2, 0.2], [0, 0, 1, 1]])
def test_normalized_box_in_pixel_format_is_blocking(box):
    with pytest.raises(UserError, match=r"labels\.json: The knife box .* looks normalized"):
        build_dataset("coco", write_coco_file([(box, 0)])).get_split("val")


def test_small_box_in_pixels_is_not_taken_for_normalized():
    path = write_coco_file([([40, 30, 1, 1], 0), ([0, 0, 2, 2], 0)])
    assert not build_dataset("coco", path).get_split("val").problems


@pytest.mark.parametrize(
    ("orientation", "size", "declared_size"),
    [(2, (32, 48), (32, 48)), (3, (32, 48), (32, 48)), (4, (32, 48), (32, 48)), (6, (48, 48), (48, 48))]
    + [(orientation, (32, 48), (0, 0)) for orientation in (5, 8)],
)
def test_ambiguous_exif_frame_is_refused_until_chosen(orientation, size, declared_size):
    write_oriented_image(ROOT / "test/a.png", orientation, size)
    write_file(ROOT / "test/a.xml", format_voc_xml([("Gun", 8, 4, 24, 12)], declared_size))
    with pytest.raises(UserError, match=r"a\.png: The image has an EXIF orientation.*data\.exif_frame=stored"):
        build_dataset("voc", ROOT).get_split("test")
    for exif_frame, expected in (("upright", [8, 4, 24, 12]), ("stored", find_dark_box(ROOT / "test/a.png"))):
        split = build_dataset("voc", ROOT, exif_frame=exif_frame).get_split("test")
        assert split.annotations.boxes.tolist() == [expected]


def test_yolo_boxes_are_upright_unless_exif_frame_is_stored():
    write_oriented_image(ROOT / "test/images/a.png", 6, (32, 64))
    write_oriented_image(ROOT / "test/images/benign.png", 3, (32, 64))
    write_file(ROOT / "test/labels/a.txt", "0 0.25 0.25 0.25 0.25")
    write_file(ROOT / "data.yaml", "train: test/images\nval: test/images\nnames: [Gun]\n")
    split = build_dataset("yolo", ROOT).get_split("val")
    assert split.annotations.boxes.tolist() == [[4, 8, 12, 24]]
    assert [Path(problem.file).name for problem in split.problems] == ["a.png"]
    split = build_dataset("yolo", ROOT, exif_frame="stored").get_split("val")
    assert split.annotations.boxes.tolist() == [find_dark_box(ROOT / "test/images/a.png")]


def test_mostly_crowd_class_is_refused_until_crowd_is_chosen(caplog):
    path = write_coco_file([([10 + 20 * index, 8, 10, 10], int(index > 0)) for index in range(3)])
    with pytest.raises(UserError, match=r"2 of 3 annotations of the class 'knife' .*data\.crowd=object"):
        build_dataset("coco", path, skip_bad=True).get_split("val")
    for crowd, expected_count in (("ignore", 1), ("object", 3)):
        caplog.clear()
        split = build_dataset("coco", path, crowd=crowd).get_split("val")
        assert split.count_annotations_per_class() == {"knife": expected_count}
        assert "2 of 3 annotations in the val split are crowd regions" in caplog.text


def test_minority_of_crowd_regions_is_ignored_and_stated(caplog):
    path = write_coco_file([([10, 8, 10, 10], 0), ([30, 8, 10, 10], 1)])
    assert build_dataset("coco", path).get_split("val").annotations.crowd.tolist() == [False, True]
    assert "1 of 2 annotations" in caplog.text


def test_audit_lists_crowd_overlap_and_normalized_boxes():
    path = write_coco_file([([0.2, 0.2, 0.5, 0.5], 1)])
    run_command("audit", "data=coco", f"data.root={path}", "output_dir=audit")
    messages = [problem["message"] for problem in load_json("audit/audit.json")["problems"] if problem["blocking"]]
    for expected in ("are crowd regions", "The train and val splits share 1", "looks normalized"):
        assert any(expected in message for message in messages)


def test_reasons_are_reported_if_no_label_file_parses():
    for stem in "ab":
        write_random_image(ROOT / f"{stem}.jpg")
        write_file(ROOT / f"{stem}.xml", "<annotation>")
    with pytest.raises(UserError, match=r"(?s)a\.xml.*not valid XML.*b\.xml"):
        build_dataset("voc", ROOT)


def test_one_directory_for_train_and_val_is_an_overlap():
    formats.write_yolo_roboflow(ROOT, make_contents(3))
    write_file(ROOT / "data.yaml", f"train: train/images\nval: train/images\nnames: {formats.CLASS_NAMES}\n")
    with pytest.raises(UserError, match=r"(?s)The train and val splits share 3 of their images.*allow_overlap=true"):
        build_dataset("yolo", ROOT, skip_bad=True).require_disjoint_splits()
    dataset = build_dataset("yolo", ROOT, allow_overlap=True)
    dataset.require_disjoint_splits()
    assert [problem.blocking for problem in dataset.problems] == [False]


def test_symbolic_link_into_another_split_is_an_overlap():
    formats.write_voc_roboflow(ROOT, {"a": ("train", [KNIFE]), "b": ("val", [KNIFE]), "c": ("test", [KNIFE])})
    build_dataset("voc", ROOT).require_disjoint_splits()
    (ROOT / "test/c.jpg").unlink()
    (ROOT / "test/c.jpg").symlink_to("../train/a.jpg")
    with pytest.raises(UserError, match=r"a\.jpg: The train and test splits share 1 .* in test as \S*c\.jpg"):
        build_dataset("voc", ROOT).require_disjoint_splits()


@pytest.mark.parametrize("uses_lists", [False, True])
def test_views_of_a_bag_in_two_splits_are_an_overlap(uses_lists):
    contents = {"1_OL": ("train", [KNIFE]), "1_SD": ("train" if uses_lists else "val", [KNIFE])}
    formats.write_voc_roboflow(ROOT, contents)
    write_file("lists/train.txt", "1_OL")
    write_file("lists/val.txt", "1_SD")
    dataset = build_dataset("voc", ROOT, views=["OL", "SD"], lists="lists" if uses_lists else None)
    with pytest.raises(UserError, match="The train and val splits share 1 of their bags"):
        dataset.require_disjoint_splits()


def test_bag_ids_that_restart_in_each_split_are_no_overlap():
    for split in ("train", "val"):
        formats.write_voc_roboflow(ROOT, dict.fromkeys(["1_OL", "1_SD"], (split, [KNIFE])))
    build_dataset("voc", ROOT, views=["OL", "SD"]).require_disjoint_splits()
