"""Grouping DICOS views by their bag ID."""

import os
import re
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import xraydet
from tests.data.dicos_files import write_dx
from tests.data.formats import write_random_image
from tests.helpers import FORMAT_1_CHECKPOINT, build_dataset, write_file
from xraydet.config.schema import ViewLayout
from xraydet.data.datasets.threat_labels import find_threat_labels
from xraydet.data.views import Bag, group_into_bags, infer_view_layout, require_view_count

pytestmark = pytest.mark.filterwarnings("error:::pydicom")

TWO_VIEWS = ViewLayout(count=2)
PIXELS = np.arange(64 * 80, dtype=np.uint16).reshape(64, 80)


def summarize_bags(files, layout=TWO_VIEWS):
    """Map the files of each bag to whether it is complete."""
    return {tuple(bag.files): not bag.missing_views for bag in group_into_bags(files, layout)}


def write_yolo_views(directory, bag_ids):
    """Write an annotated DX file for each of `bag_ids`."""
    for index, bag_id in enumerate(bag_ids):
        write_dx(f"{directory}/{index}.dcs", PatientID=bag_id)
        write_file(f"{directory.replace('images', 'labels')}/{index}.txt", "0 0.5 0.5 0.25 0.25")
    write_file("data/classes.txt", "knife")


def test_bag_id_groups_files_of_one_directory():
    bag_ids = {"x/1.dcs": "A", "x/2.dcs": "B", "x/3.raw": "A", "x/4_OL.dcs": "C", "x/4_SD.dcs": "D", "y/1.dcs": "B"}
    files = [write_dx(path, PatientID=bag_id) for path, bag_id in bag_ids.items()]
    incomplete_bags = {(file,): False for file in ("x/2.dcs", "x/4_OL.dcs", "x/4_SD.dcs", "y/1.dcs")}
    assert summarize_bags(files) == {("x/1.dcs", "x/3.raw"): True, **incomplete_bags}
    assert summarize_bags(files, ViewLayout(names=[])) == {(file,): True for file in files}


def test_view_name_requires_other_views_for_single_view_model():
    files = [write_dx("1.dcs", PatientID="A"), write_dx("2_OL.dcs", PatientID="B")]
    assert summarize_bags(files, ViewLayout()) == {("1.dcs",): True, ("2_OL.dcs",): False}


@pytest.mark.parametrize("bag_id", [None, "", "unknown"])
def test_file_without_bag_id_is_grouped_by_name(bag_id):
    files = [write_dx(f"{stem}.dcs", PatientID=bag_id) for stem in ("1_OL", "1_SD", "2", "3")]
    assert summarize_bags(files) == {("1_OL.dcs", "1_SD.dcs"): True, ("2.dcs",): False, ("3.dcs",): False}


def test_copy_is_not_another_view():
    original = write_dx("original.dcs", PIXELS, PatientID="A", SOPInstanceUID="1.2")
    copies = [
        shutil.copy(original, "copy.dcs"),
        write_dx("new_uid.dcs", PIXELS, PatientID="A"),
        write_dx("recompressed.dcs", PIXELS, "jpeg", PatientID="A", SOPInstanceUID="1.2"),
    ]
    other_view = write_dx("other.dcs", PatientID="A")
    detector = xraydet.load(FORMAT_1_CHECKPOINT, device="cpu")
    detector.views = TWO_VIEWS
    for copy in copies:
        assert summarize_bags([original, copy]) == {(original, copy): False}
        assert summarize_bags([original, copy, other_view]) == {(original, copy, other_view): True}
        assert detector.screen([original, copy]).cause == "missing_view"
    assert detector.screen([original, other_view]).cause != "missing_view"


def test_bag_names_are_distinct_portable_file_names():
    bag_ids = ["../x", "/etc/x", "..", ".", "a/b", "a_b", "A_B", "a\\b", "a\0b", "C:x", "NUL", "袋", "箱", "17"]
    bag_ids += ["x" * 300 + "1", "x" * 300 + "2"]
    files = [
        write_dx(f"x/{index}.dcs", PatientID=bag_id, SpecificCharacterSet="ISO_IR 192")
        for index, bag_id in enumerate(bag_ids)
    ]
    names = [bag.name for bag in group_into_bags([*files, "x/17_OL.png"], TWO_VIEWS)]
    assert len({name.casefold() for name in names}) == len(bag_ids) + 1
    for name in names:
        assert os.path.dirname(name) == "x"
        assert re.fullmatch(r"[\w-]{1,100}", os.path.basename(name), re.ASCII)


def test_incomplete_header_is_own_bag_and_incomplete_pixels_are_not():
    files = [write_dx("1_OL.dcs", PatientID="A1"), write_dx("1_SD.dcs", PatientID="A1")]
    content = Path(files[1]).read_bytes()
    os.truncate(files[1], len(content) - 100)
    assert summarize_bags(files) == {tuple(files): True}
    for length in reversed(range(134, content.index(b"\xe0\x7f\x10\0"))):
        os.truncate(files[1], length)
        assert Bag(None, [files[1]], []) in group_into_bags(files[1:], TWO_VIEWS)


def test_volume_joins_its_bag_and_report_does_not():
    files = [
        write_dx("scan.dcs", PatientID="A"),
        write_dx("volume.dcs", PatientID="A", SOPClassUID="1.2.840.10008.5.1.4.1.1.501.1"),
        write_dx("report.dcs", PatientID="A", SOPClassUID="1.2.840.10008.5.1.4.1.1.501.3", PixelData=None),
    ]
    assert summarize_bags(files).keys() == {("scan.dcs", "volume.dcs"), ("report.dcs",)}


def test_grouping_does_not_open_other_image_formats():
    for path in ("1_OL.png", "1_SD.JPG"):
        write_random_image(Path(path))
    with patch("builtins.open", side_effect=AssertionError), patch("os.path.isfile", side_effect=AssertionError):
        assert summarize_bags(["1_OL.png", "1_SD.JPG"]) == {("1_OL.png", "1_SD.JPG"): True}


def test_grouping_without_pydicom_gives_own_bags(monkeypatch):
    files = [write_dx(f"{index}.dcs", PatientID="A") for index in range(2)]
    monkeypatch.setitem(sys.modules, "pydicom", None)
    assert summarize_bags(files).keys() == {("0.dcs",), ("1.dcs",)}


def test_label_file_of_bag_is_found_for_dicos_views():
    files = [write_dx(Path(f"scans/P1_{view}.dcs").absolute(), PatientID="A") for view in ("OL", "SD")]
    write_file("scans/P1.json", '{"objects": [{"label": "Gun", "ol_bb": [1, 2, 30, 40], "sd_bb": [3, 4, 20, 30]}]}')
    assert [file for file, _ in find_threat_labels(group_into_bags(files, TWO_VIEWS))] == files


def test_dataset_keeps_views_in_one_split():
    write_yolo_views("data/images", [f"bag{index % 12}" for index in range(24)])
    dataset = build_dataset("yolo", "data", views=TWO_VIEWS.names, group_duplicates=False)
    splits = [dataset.get_split(name) for name in dataset.split_names]
    assert len(splits) > 1
    assert sum(map(len, splits)) == 24
    for split in splits:
        indices = {int(Path(file).stem) for file in split.files}
        assert indices == {(index + 12) % 24 for index in indices}
        assert not split.views.is_incomplete.any()
        assert infer_view_layout(split, []).count == 2


def test_dataset_counts_copies_once_and_reports_bag_in_two_splits():
    write_yolo_views("data/images/train", ["A", "A", "B", "B"])
    write_yolo_views("data/images/val", ["A"])
    shutil.copy("data/images/train/2.dcs", "data/images/train/3.dcs")
    dataset = build_dataset("yolo", "data", views=TWO_VIEWS.names)
    assert require_view_count(dataset.get_split("train"), 2).views.is_incomplete.tolist() == [False, True]
    assert any("share 1 of their bags" in problem.message for problem in dataset.problems)
