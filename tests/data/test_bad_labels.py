from pathlib import Path

import pytest

from tests.data.formats import WRITERS_WITH_SPLITS, format_voc_xml, get_reader_name, make_contents
from tests.helpers import build_dataset, write_file
from xraydet.errors import UserError

ROOT = Path("data")
LABEL_FILES = {
    "opixray": "test/test_annotation/000009.txt",
    "yolo roboflow": "test/labels/000009.txt",
    "voc roboflow": "test/000009.xml",
    "coco roboflow": "test/_annotations.coco.json",
}
XML_WITH_ENTITIES = '<!DOCTYPE a [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;">]><annotation>&b;</annotation>'
INVALID_LABELS = {
    "pixel_coordinates": ("yolo roboflow", "\n0 40 30 20 10", r"line 2: The coordinate 40 is not normalized"),
    "label_out_of_range": ("yolo roboflow", "5 0.5 0.5 0.1 0.1", r"line 1: Unknown class 5\. .* from 0 to 4"),
    "decimal_comma": ("yolo roboflow", "0 0,5 0,5 0,1 0,1", r"line 1: .*decimal separator"),
    "extra_field": ("yolo roboflow", "0 0.5 0.5 0.1 0.1 0.93", r"line 1: Expected 5 .*got 6"),
    "nan": ("yolo roboflow", "0 0.5 nan 0.1 0.1", r"line 1: .*must have finite coordinates"),
    "utf_16": ("yolo roboflow", "0 0.5 0.5 0.1 0.1".encode("utf-16"), r"UTF-8"),
    "oversized_file": ("yolo roboflow", b" " * 5_000_000, r"limit.* 4 MiB"),
    "unknown_class": ("opixray", "x.jpg Scisor 1 2 30 40", r"line 1: Unknown class 'Scisor'\. Did you mean 'Scissor'"),
    "inverted_box": ("opixray", "x.jpg Scissor 30 40 10 10", r"line 1: .*x1 < x2 and y1 < y2"),
    "box_outside_image": ("opixray", "x.jpg Scissor 300 400 310 410", r"line 1: .*is outside"),
    "missing_field": ("opixray", "Scissor 1 2 30 40", r"line 1: Expected 6 .*got 5"),
    "missing_coordinate": ("voc roboflow", format_voc_xml([("Scissor", 1, 2, "", 4)]), r"line 3: An <object> requires"),
    "unclosed_element": ("voc roboflow", "<annotation>\n<object>", r"line 2: The file is not valid XML"),
    "xml_entity": ("voc roboflow", XML_WITH_ENTITIES, r"declares an XML entity"),
    "deep_nesting": ("voc roboflow", "<annotation>" * 100_000, r"deeper than the limit of 32"),
}
INVALID_COCO_FILES = {
    "truncated": ("{", "JSON"),
    "deep_nesting": ("[" * 100_000, "JSON"),
    "list": ("[]", "not a COCO annotation file"),
    "missing_category_name": ('{"images": [], "categories": [{"id": 1}], "annotations": []}', r"categories\.0\.name"),
}


def build_dataset_with_label(layout, content):
    """Write a dataset, replace the label file of the test image 000009 with `content`, and index it."""
    WRITERS_WITH_SPLITS[layout](ROOT, make_contents())
    (ROOT / LABEL_FILES[layout]).write_bytes(content if isinstance(content, bytes) else content.encode())
    return build_dataset(get_reader_name(layout), ROOT)


@pytest.mark.parametrize(("layout", "content", "message"), INVALID_LABELS.values(), ids=INVALID_LABELS)
def test_invalid_label_fails_its_split_unless_skip_bad(layout, content, message, caplog):
    dataset = build_dataset_with_label(layout, content)
    assert len(dataset.get_split("train")) == 14
    with pytest.raises(UserError, match=rf"000009\.(txt|xml).*{message}"):
        dataset.get_split("test")
    assert len(build_dataset(get_reader_name(layout), ROOT, skip_bad=True).get_split("test")) == 3
    assert "000009" in caplog.text


@pytest.mark.parametrize(("content", "message"), INVALID_COCO_FILES.values(), ids=INVALID_COCO_FILES)
def test_invalid_coco_file_error_names_the_file(content, message):
    with pytest.raises(UserError, match=rf"coco\.json: .*{message}"):
        build_dataset_with_label("coco roboflow", content)


def test_empty_and_out_of_bounds_boxes_log_warnings(caplog):
    split = build_dataset_with_label("opixray", "x Scissor 5 5 5 9\nx Scissor -4 2 90 40\n").get_split("test")
    assert split.get_ground_truth(1).boxes.tolist() == [[-4, 2, 90, 40]]
    assert "line 1: The Scissor box (5, 5, 5, 9) is empty" in caplog.text
    assert "line 2: The Scissor box (-4, 2, 90, 40) extends beyond the edge" in caplog.text


def test_yolo_polygon_is_converted_to_bounding_box():
    split = build_dataset_with_label("yolo roboflow", "2.0 0.25 0.25 0.5 0.125 0.75 0.5").get_split("test")
    assert split.get_ground_truth(1).boxes.tolist() == [[20, 8, 60, 32]]


@pytest.mark.parametrize("layout", [*LABEL_FILES, "voc cvat", "yolo cvat"])
@pytest.mark.parametrize("defect", ["missing", "truncated"])
def test_get_split_reports_missing_or_truncated_image(layout, defect):
    WRITERS_WITH_SPLITS[layout](ROOT, make_contents())
    (image_path,) = ROOT.rglob("000009.jpg")
    if defect == "missing":
        image_path.unlink()
    else:
        image_path.write_bytes(image_path.read_bytes()[:-300])
    with pytest.raises(UserError, match=rf"000009\.jpg: The image is {defect}"):
        build_dataset(get_reader_name(layout), ROOT).get_split("test")


def test_dataset_yaml_python_tag_is_not_executed():
    write_file(ROOT / "data.yaml", "names: !!python/object/apply:os.mkdir {a: executed}\ntrain: images\n")
    with pytest.raises(UserError, match="`names` must be a list"):
        build_dataset("yolo", ROOT)
    assert not Path("executed").exists()
