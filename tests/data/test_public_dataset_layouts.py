"""Image identity and split lists in the SIXray, OPIXray, HiXray and DvXray readers."""

import json
import random
import shutil
from pathlib import Path

import pytest

from tests.data.formats import format_voc_xml, write_opixray, write_random_image
from tests.data.test_voc_layouts import GUN, generate_annotations, read_annotations
from tests.helpers import build_dataset, write_file
from xraydet.data.datasets.opixray import HIXRAY_CLASSES, OPIXRAY_CLASSES
from xraydet.data.datasets.sixray import read_sixray
from xraydet.data.directories import find_split_lists
from xraydet.errors import UserError

ROOT = Path("data")
SCISSOR = ("Scissor", 1, 2, 30, 40)


def read_boxes(reader_name, **options):
    contents = read_annotations(build_dataset(reader_name, ROOT, **options))
    return {file: annotations for file, (_, annotations) in contents.items()}


def write_sixray(test_list="name,Gun\nP00003,1\nN0000001,-1\n"):
    for index in (1, 2, 3):
        write_random_image(ROOT / f"0/P{index:05}.jpg")
        write_file(ROOT / f"Annotation/P{index:05}.xml", format_voc_xml([GUN]))
    write_random_image(ROOT / "20/N0000001.jpg")
    write_file(ROOT / "ImageSet/10/train.csv", "name,Gun\nP00001,1\nP00002,1\n")
    write_file(ROOT / "ImageSet/10/test.csv", test_list)


@pytest.mark.parametrize("directory_template", ["JPEGImage", "{}", "JPEGImages/{}"])
def test_read_sixray_returns_the_written_boxes(directory_template):
    rng = random.Random(0)
    expected = {}
    for index in rng.sample(range(100), 10):
        stem = f"P{index:05}" if index % 2 else f"N{index:07}"
        file = f"{directory_template.format(rng.randrange(21))}/{stem}.jpg"
        write_random_image(ROOT / file)
        expected[file] = generate_annotations(rng, ["Gun", "Knife"]) if index % 2 else []
        if expected[file]:
            write_file(ROOT / f"Annotation/{stem}.xml", format_voc_xml(expected[file]))
    assert read_boxes("sixray") == expected


@pytest.mark.parametrize(
    "test_list",
    [
        "name;Gun\nP00003;1\nN0000001;-1\n;\n",
        "name\tGun\nP00003\t1\nN0000001\t-1\n",
        'Gun,name\n1, "P00003"\n-1,N0000001\n',
        "P00003.jpg\n20\\N0000001.jpg\n",
    ],
)
def test_sixray_list_is_read_with_any_delimiter_and_column_order(test_list):
    write_sixray(test_list)
    split = build_dataset("sixray", ROOT, image_set=10).get_split("test")
    assert list(split.files) == ["0/P00003.jpg", "20/N0000001.jpg"]


@pytest.mark.parametrize(
    ("test_list", "message"),
    [
        ("name,Gun\n", r"test\.csv: It lists no image"),
        ("P00003|1\nN0000001\n", r"test\.csv, line 1: Expected an image name"),
        ("name,Gun\nP00003,1\n\n-1,N0000001\n", r"test\.csv, line 4: Expected an image name"),
        ('name,Gun\nP00003,"1\nN0000001,-1\n', r"test\.csv, line 3: It is not valid CSV"),
        ("P00003\nP00009\n", r"P00009\.jpg: The image is missing.*test\.csv"),
        ("P00003\nN0000009\n", r"test\.csv: 1 listed benign images are missing: N0000009"),
    ],
)
def test_sixray_list_with_unusable_rows_is_refused(test_list, message):
    write_sixray(test_list)
    with pytest.raises(UserError, match=message):
        read_boxes("sixray", image_set=10)


def test_sixray_image_in_both_lists_is_returned_for_both_splits():
    write_sixray("P00002\n")
    records = read_sixray(ROOT, image_set=10).records
    assert [record.split for record in records if "P00002" in record.image] == ["train", "test"]


@pytest.mark.parametrize("file", ["0/P00003.jpg", "20/N0000001.jpg"])
def test_sixray_images_with_one_stem_are_named(file):
    write_sixray()
    stem = Path(file).stem
    write_random_image(ROOT / f"3/{stem}.png")
    with pytest.raises(UserError, match=rf"{file}, .*/3/{stem}\.png"):
        read_boxes("sixray", image_set=10)


def test_sixray_reports_identical_copies_and_the_empty_objects_of_both_label_files(caplog):
    write_sixray()
    shutil.copytree(ROOT / "0", ROOT / "JPEGImage", ignore=shutil.ignore_patterns("P00002.*", "P00003.*"))
    label_text = format_voc_xml([GUN]).replace("</annotation>", "<object>\n</object></annotation>")
    for directory_name in ("Annotation", "positive-Annotation"):
        write_file(ROOT / directory_name / "P00001.xml", label_text)
    assert len(read_boxes("sixray")) == 4
    assert caplog.text.count("P00001.xml, line 4: An <object> is empty") == 2
    assert "Only the first of these identical files is used" in caplog.text


@pytest.mark.parametrize(
    ("reader_name", "list_name", "class_names"),
    [("opixray", "knife", OPIXRAY_CLASSES), ("hixray", "name", HIXRAY_CLASSES)],
)
def test_opixray_layout_returns_the_written_boxes_with_colliding_stems(reader_name, list_name, class_names):
    rng = random.Random(0)
    expected = {}
    for split in ("train", "test"):
        entries = []
        for sample_id in rng.sample(["1", "01", "1.2", "day1/1", "day2/1"], 5):
            file = f"{split}/{split}_image/{sample_id}.jpg"
            write_random_image(ROOT / file)
            expected[file] = generate_annotations(rng, class_names)
            lines = [f"x.jpg {' '.join(map(str, annotation))}\n" for annotation in expected[file]]
            write_file(ROOT / f"{split}/{split}_annotation/{sample_id}.txt", "".join(lines))
            entries += rng.choices([sample_id, f"{sample_id}.txt", f"{split}_image\\{sample_id}.JPG"], k=2)
        write_file(ROOT / f"{split}/{split}_{list_name}.txt", "\n".join(entries))
    assert read_boxes(reader_name) == expected


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("second_suffix", r"several images: .*c\.jpg, .*c\.png"),
        ("absent_entry", r"test_knife\.txt, line 2: No image matches 'absent'"),
        ("empty_list", r"test_knife\.txt: The list selects no image"),
        ("absent_directory", r"test_image/c\.jpg: The image is missing"),
        ("joined_lines", r"c\.txt, line 1: Expected 6 values.*got 11"),
    ],
)
def test_read_opixray_refuses_a_fault(fault, message):
    write_opixray(ROOT, {"a": ("train", [SCISSOR]), "b": ("train", [SCISSOR]), "c": ("test", [SCISSOR])})
    if fault == "second_suffix":
        write_random_image(ROOT / "test/test_image/c.png")
    elif fault == "absent_entry":
        write_file(ROOT / "test/test_knife.txt", "c\nabsent")
    elif fault == "empty_list":
        write_file(ROOT / "test/test_knife.txt", "")
    elif fault == "absent_directory":
        shutil.rmtree(ROOT / "test/test_image")
    else:
        write_file(ROOT / "test/test_annotation/c.txt", 2 * "c.jpg Scissor 1 2 30 40")
    with pytest.raises(UserError, match=message):
        read_boxes("opixray")


def test_read_opixray_reports_unlisted_images_and_absent_subset_entries(caplog):
    write_opixray(ROOT, {"a": ("test", [SCISSOR])})
    write_random_image(ROOT / "test/test_image/unlisted.jpg")
    write_file(ROOT / "test/test_knife_1.txt", "a\nabsent")
    assert build_dataset("opixray", ROOT).get_split("test").subsets["OL1"].tolist() == [True]
    assert "unlisted.jpg: The file is not listed in test_knife.txt" in caplog.text
    assert f"the subset OL1 lacks them: {ROOT.absolute()}/test/test_image/absent.jpg" in caplog.text


def write_dvxray(image_template="{day}/{stem}_{view}.png"):
    """Write bags whose ids restart in each directory, and return the annotations of each image."""
    rng = random.Random(0)
    expected = {}
    for day in ("day1", "day2"):
        for stem in rng.sample(["P00000", "P00001", "P_2"], 3):
            top, side = (generate_annotations(rng, ["Gun"])[0] for _ in range(2))
            objects = [{"label": "Gun", "ol_bb": top[1:], "sd_bb": side[1:]}]
            write_file(ROOT / f"{day}/{stem}.json", json.dumps({"objects": objects}))
            for view, annotation in (("OL", top), ("SD", side)):
                file = image_template.format(day=day, stem=stem, view=view)
                write_random_image(ROOT / file)
                expected[file] = [annotation]
    return expected


@pytest.mark.parametrize("image_template", ["{day}/{stem}_{view}.png", "{day}/images/{stem}_{view}.png"])
def test_read_dvxray_returns_the_written_boxes_with_colliding_stems(image_template):
    expected = write_dvxray(image_template)
    assert read_boxes("dvxray") == expected


def test_read_dvxray_names_two_images_of_one_view():
    write_dvxray()
    write_random_image(ROOT / "day1/P00000_OL.jpg")
    with pytest.raises(UserError, match=r"several images: .*P00000_OL\.jpg, .*P00000_OL\.png"):
        read_boxes("dvxray")


def test_read_dvxray_refuses_a_repeated_key():
    write_dvxray()
    path = ROOT / "day1/P00000.json"
    write_file(path, path.read_text().removesuffix("}") + ', "objects": "None"}')
    with pytest.raises(UserError, match=r'P00000\.json: .*the key "objects" is repeated'):
        read_boxes("dvxray")


def test_find_split_lists_refuses_two_different_lists_of_one_split():
    write_file(ROOT / "val.txt", "a\n")
    write_file(ROOT / "valid.txt", "a")
    assert find_split_lists(ROOT) == {"val": ROOT / "val.txt"}
    write_file(ROOT / "valid.txt", "b")
    with pytest.raises(UserError, match=r"valid\.txt: It differs from val\.txt"):
        find_split_lists(ROOT)
