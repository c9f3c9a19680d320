import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from tests.data import formats
from tests.data.formats import (
    CLASS_NAMES,
    COCO_CATEGORY_IDS,
    WRITERS_WITH_SPLITS,
    WRITERS_WITHOUT_SPLITS,
    format_voc_xml,
    get_reader_name,
    make_contents,
    read_contents,
    write_random_image,
)
from tests.helpers import build_dataset, write_file
from xraydet.data.datasets.opixray import HIXRAY_CLASSES
from xraydet.errors import UserError

ROOT = Path("data set")  # The space is intentional.
UTF8_BOM = b"\xef\xbb\xbf"


def write_and_read_layout(layout, writers=WRITERS_WITH_SPLITS, root=ROOT):
    writers[layout](root, make_contents())
    return read_contents(build_dataset(get_reader_name(layout), root))


def count_images_per_split(contents):
    return Counter(split for split, _ in contents.values())


def get_annotations_by_stem(contents):
    return {stem: annotations for stem, (_, annotations) in contents.items()}


def count_images_per_subset(split):
    return {name: mask.sum() for name, mask in split.subsets.items()}


def read_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


@pytest.fixture(scope="module")
def opixray_contents(tmp_path_factory):
    return write_and_read_layout("opixray", root=tmp_path_factory.mktemp("opixray"))


@pytest.fixture(scope="module")
def labelimg_contents(tmp_path_factory):
    return write_and_read_layout("yolo labelimg", WRITERS_WITHOUT_SPLITS, tmp_path_factory.mktemp("labelimg"))


@pytest.mark.parametrize("layout", WRITERS_WITH_SPLITS)
def test_layouts_with_splits_yield_identical_contents(layout, opixray_contents):
    contents = write_and_read_layout(layout)
    with_val_in_train = {
        stem: (split.replace("val", "train"), annotations) for stem, (split, annotations) in contents.items()
    }
    assert with_val_in_train == make_contents()
    assert contents == opixray_contents


@pytest.mark.parametrize("layout", WRITERS_WITHOUT_SPLITS)
def test_layouts_without_splits_get_identical_generated_splits(layout, labelimg_contents):
    contents = write_and_read_layout(layout, WRITERS_WITHOUT_SPLITS)
    assert get_annotations_by_stem(contents) == get_annotations_by_stem(make_contents())
    assert count_images_per_split(contents) == {"train": 14, "val": 4, "test": 2}
    assert contents == labelimg_contents


@pytest.mark.parametrize("layout", ["opixray", "yolo roboflow", "yolo cvat", "voc cvat", "coco cvat"])
def test_readers_accept_bom_crlf_upper_case_suffixes_and_hidden_files(layout):
    expected = write_and_read_layout(layout)
    text_paths = [path for path in ROOT.rglob("*.*") if path.suffix != ".jpg"]
    for path in text_paths:
        text = path.read_text()
        if path.suffix == ".txt" and "labelmap" not in path.name:
            text = "\n" + text.replace(" ", "\t ") + "\n \n"
        path.write_bytes(UTF8_BOM + text.replace("\n", "\r\n").encode())
        write_file(path.with_name(f"._{path.name}"), "\0 AppleDouble metadata")
        path.rename(path.with_suffix(path.suffix.upper()))
    assert read_contents(build_dataset(get_reader_name(layout), ROOT)) == expected


def test_reading_does_not_modify_dataset_directory():
    formats.write_yolo_roboflow(ROOT, make_contents())
    expected = read_modification_times(ROOT)
    read_contents(build_dataset("yolo", ROOT))
    assert read_modification_times(ROOT) == expected


@pytest.mark.parametrize(
    "reader_name", ["opixray", "hixray", "sixray", "dvxray", "pidray", "clcxray", "xpi8", "yolo", "voc", "coco"]
)
def test_missing_dataset_error_shows_layout_and_source(reader_name):
    with pytest.raises(UserError, match=r"(?s)There is no .* data in .*nonexistent.*layout:\n  \S") as error:
        build_dataset(reader_name, "nonexistent")
    has_source = reader_name not in ("yolo", "voc", "coco")
    assert ("Request it from" in str(error.value)) == has_source


def test_opixray_reads_occlusion_subsets_and_benign_directory():
    formats.write_opixray(ROOT, make_contents())
    for level, entries in enumerate(["000004\n000009.txt", "000014", "000019"], 1):
        write_file(ROOT / f"test/test_knife-{level}.txt", entries)
    for index in range(10):
        write_random_image(f"benign/{index}.png")
    split = build_dataset("opixray", ROOT, benign=str(Path("benign").absolute())).get_split("test")
    assert count_images_per_subset(split) == {"OL1": 2, "OL2": 1, "OL3": 1}
    assert len(split) == 6
    assert (~split.has_threat).sum() == 3


def test_opixray_accepts_tiff_image_and_irregular_annotation_line():
    write_file(ROOT / "test/test_annotation/000009.txt", "a name.jpg SCISSOR 1.5 2 30.25 70\n")
    write_random_image(ROOT / "test/test_image/000009.TIFF")
    split = build_dataset("opixray", ROOT).get_split("test")
    assert list(split.files) == ["test/test_image/000009.TIFF"]
    assert split.annotations.boxes.tolist() == [[1.5, 2, 30.25, 70]]
    assert split.annotations.labels.tolist() == [CLASS_NAMES.index("Scissor")]


def test_hixray_reads_its_own_classes():
    formats.write_opixray(ROOT, {"a": ("train", []), "b": ("test", [("Water", 1, 2, 30, 40)])}, list_name="name")
    split = build_dataset("hixray", ROOT).get_split("test")
    assert split.count_annotations_per_class() == dict.fromkeys(HIXRAY_CLASSES, 0) | {"Water": 1}


def write_sixray(labeled_count=20):
    """Write 20 positive and 30 benign images. Label files alternate between the two annotation directories."""
    for index in range(1, 21):
        write_random_image(ROOT / f"JPEGImages/P{index:05}.jpg")
    for index in range(30):
        write_random_image(ROOT / f"JPEGImages/N{index:07}.jpg")
    for index in range(1, labeled_count + 1):
        directory_name = "positive-Annotation" if index % 2 else "Annotation"
        write_file(ROOT / directory_name / f"P{index:05}.xml", format_voc_xml([("Gun", 1, 2, 30.5, 40)]))


def test_sixray_prefers_label_file_with_more_annotations_and_skips_hammer():
    write_sixray()
    label_text = format_voc_xml([("Gun", 1, 2, 30.5, 40), ("Knife", 5, 5, 20, 20), ("Hammer", 9, 9, 30, 30)])
    write_file(ROOT / "Annotation/P00001.xml", label_text.replace("</annotation>", "<object></object></annotation>"))
    annotations = get_annotations_by_stem(read_contents(build_dataset("sixray", ROOT)))
    assert len(annotations) == 50
    assert annotations["P00001"] == [("Gun", 1, 2, 30.5, 40), ("Knife", 5, 5, 20, 20)]


def test_sixray_splits_of_positives_do_not_depend_on_benign_option():
    write_sixray()
    contents = read_contents(build_dataset("sixray", ROOT))
    positives = read_contents(build_dataset("sixray", ROOT, benign=False))
    assert positives == {stem: entry for stem, entry in contents.items() if stem.startswith("P")}
    assert count_images_per_split(positives) == {"train": 14, "val": 4, "test": 2}


def test_sixray_unlabeled_positives_are_reported_and_skipped(caplog):
    write_sixray(labeled_count=3)
    contents = read_contents(build_dataset("sixray", ROOT))
    assert "Annotations cover 3 of the 20 images that may contain a threat (15%)" in caplog.text
    assert sorted(stem for stem in contents if stem.startswith("P")) == ["P00001", "P00002", "P00003"]


def test_sixray_image_set_selects_official_splits():
    write_sixray()
    header = "name,Gun,Knife,Wrench,Pliers,Scissors\n"
    train_rows = "".join(f"P{index:05},1,-1,-1,-1,-1\n" for index in range(1, 11))
    write_file(ROOT / "ImageSet/10/train.csv", header + train_rows)
    write_file(ROOT / "ImageSet/10/test.csv", header + "P00011,1,-1,-1,-1,-1\nN0000003,-1,-1,-1,-1,-1\n")
    contents = read_contents(build_dataset("sixray", ROOT, image_set=10))
    assert count_images_per_split(contents) == {"train": 9, "val": 1, "test": 2}


def write_dvxray(bags_per_directory=10):
    """Write positive and negative bags. In the odd positive bags, the threat is not visible in the side view."""
    for index in range(2 * bags_per_directory):
        if index < bags_per_directory:
            bag_path = ROOT / f"DvXray_Positive_Samples/P{index:05}"
            side_box = "difficult" if index % 2 else [3, 4, 20, 30]
            objects = [{"label": "Gun", "ol_bb": [1, 2, 30, 40], "sd_bb": side_box}]
        else:
            bag_path = ROOT / f"DvXray_Negative_Samples/N{index:05}"
            objects = "None"
        write_file(f"{bag_path}.json", json.dumps({"objects": objects}))
        write_random_image(f"{bag_path}_OL.png")
        write_random_image(f"{bag_path}_SD.png")


def test_dvxray_views_of_a_bag_share_a_split():
    write_dvxray()
    contents = read_contents(build_dataset("dvxray", ROOT))
    assert count_images_per_split(contents) == {"train": 28, "val": 4, "test": 8}
    splits = {stem: split for stem, (split, _) in contents.items()}
    assert all(split == splits[stem.replace("_SD", "_OL")] for stem, split in splits.items())


def test_dvxray_view_with_invisible_threat_has_no_box_and_is_not_benign():
    write_dvxray(bags_per_directory=2)
    dataset = build_dataset("dvxray", ROOT)
    annotations = get_annotations_by_stem(read_contents(dataset))
    assert annotations["P00000_SD"] == [("Gun", 3, 4, 20, 30)]
    assert annotations["P00001_SD"] == []
    for split in map(dataset.get_split, dataset.split_names):
        assert split.has_threat.tolist() == ["/P" in file for file in split.files]


def test_dvxray_missing_view_raises():
    write_dvxray(bags_per_directory=2)
    (ROOT / "DvXray_Positive_Samples/P00000_SD.png").unlink()
    with pytest.raises(UserError, match=r"P00000_SD\.png: The image is missing"):
        read_contents(build_dataset("dvxray", ROOT))


def test_pidray_test_files_become_subsets():
    directory_names = ["train"] * 4 + ["easy", "easy", "hard", "hidden"]
    contents = {f"{index:06}": (name, [("Scissor", 1, 2, 30, 40)]) for index, name in enumerate(directory_names)}
    for stem, (directory_name, _) in contents.items():
        write_random_image(ROOT / directory_name / f"{stem}.jpg")
    write_file(ROOT / "annotations/xray_train.json", formats.format_coco_json(contents, "train"))
    for subset in ("easy", "hard", "hidden"):
        write_file(ROOT / f"annotations/xray_test_{subset}.json", formats.format_coco_json(contents, subset))
    split = build_dataset("pidray", ROOT).get_split("test")
    assert count_images_per_subset(split) == {"easy": 2, "hard": 1, "hidden": 1}


def test_coco_annotation_file_as_root_makes_up_every_split():
    WRITERS_WITH_SPLITS["coco roboflow"](ROOT, make_contents())
    dataset = build_dataset("coco", ROOT / "test/_annotations.coco.json")
    splits = [dataset.get_split(name) for name in ("train", "val", "test")]
    assert [len(split) for split in splits] == [4, 4, 4]
    assert splits[1].class_names == CLASS_NAMES
    assert list(splits[1].categories[0].items()) == list(zip(COCO_CATEGORY_IDS, range(5), strict=True))


def test_yolo_yaml_keeps_names_as_strings_and_ignores_download():
    formats.write_yolo_roboflow(ROOT, make_contents(5))
    write_file(ROOT / "data.yaml", "train: train/images\nnames: [no, 007, 1.10, on, ~x]\ndownload: touch executed\n")
    split = build_dataset("yolo", ROOT / "data.yaml").get_split("train")
    assert split.class_names == ["no", "007", "1.10", "on", "~x"]
    assert not list(Path().rglob("executed"))


def test_yolo_split_without_label_files_raises():
    formats.write_yolo_roboflow(ROOT, make_contents())
    shutil.rmtree(ROOT / "train/labels")
    with pytest.raises(UserError, match=r"All 16 train images, .* have no label file"):
        build_dataset("yolo", ROOT).get_split("train")


def test_voc_image_without_xml_is_skipped_unless_unlabelled_is_benign():
    formats.write_voc_roboflow(ROOT, make_contents())
    (ROOT / "test/000009.xml").unlink()
    assert "000009" not in read_contents(build_dataset("voc", ROOT))
    assert read_contents(build_dataset("voc", ROOT, unlabelled="benign"))["000009"] == ("test", [])
