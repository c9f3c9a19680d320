"""`xraydet convert`, checked by reading its output with xraydet's readers, pycocotools, OpenCV and Pillow."""

import csv
import json
import shutil
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools.coco import COCO

import xraydet
from tests.data import formats
from tests.helpers import build_dataset, load_json, load_train_config, run_command, write_file
from xraydet.data.images import read_image
from xraydet.data.writers.names import assign_unique_stems
from xraydet.files import read_yaml, write_yaml

CLASS_NAMES = ["no", "007", "1e3", "a: b # c", "刀"]
COLLIDING_NAMES = ["7.jpg", "7.png", "007.jpg", "Bag.jpg", "bag.png", "a.b.jpg", "classes.jpg", "test.jpg", "½.jpg"]
BOX = (0, 8, 8, 16, 16, 0)

both_formats = pytest.mark.parametrize("output_format", ["yolo", "coco"])


@cache
def load_base_config():
    return xraydet.load_config(["data=coco", "format=yolo", "output_dir=out"], "convert")


def convert_source(output_format, data=None, **options):
    """Convert the COCO dataset in `source` into `out`. The config is composed once, because that is slow."""
    config = load_base_config()
    data_options = config.data | {"root": "source"} | (data or {})
    return xraydet.convert_dataset(config.model_copy(update={"format": output_format, "data": data_options, **options}))


def write_source(annotations_by_split):
    """Write a COCO dataset from rows (label, x, y, width, height, is_crowd) by split and file. Existing images stay."""
    categories = [{"id": 10 * (label + 1), "name": name} for label, name in enumerate(CLASS_NAMES)]
    for split, annotations_by_file in annotations_by_split.items():
        images = []
        annotations = []
        for index, (file, rows) in enumerate(annotations_by_file.items()):
            if not Path("source", split, file).exists():
                formats.write_random_image(Path("source", split, file))
            images.append({"id": 100 - index, "file_name": file})
            annotations += [
                {"image_id": 100 - index, "category_id": 10 * (label + 1), "bbox": box, "iscrowd": is_crowd}
                for label, *box, is_crowd in rows
            ]
        content = {"images": images, "annotations": annotations, "categories": categories}
        write_file(f"source/annotations/instances_{split}.json", json.dumps(content))


def write_plain_source():
    write_source({"train": {"a.jpg": [BOX], "b.png": []}, "val": {"c.jpg": [BOX]}})


def read_manifest(directory="out"):
    return list(csv.DictReader(Path(directory, "files.csv").read_text("utf-8").splitlines()))


def read_images(dataset):
    """Return the split, threat flag and annotations of each image, by its relative path."""
    images = {}
    for split in map(dataset.get_split, dataset.split_names):
        for index, file in enumerate(split.files):
            ground_truth = split.get_ground_truth(index)
            class_names = [split.class_names[label] for label in ground_truth.labels]
            boxes = ground_truth.boxes.astype(float).round(3).tolist()
            images[file] = (split.name, split.has_threat[index], class_names, boxes)
    return images


@both_formats
@pytest.mark.parametrize("seed", range(4))
def test_convert_round_trips_random_dataset(output_format, seed):
    rng = np.random.default_rng(seed)
    files = [f"{directory}{name}" for directory in ("", "x/", "x/images/") for name in COLLIDING_NAMES]

    def generate_annotations():
        boxes = np.hstack([rng.integers(0, 240, (3, 2)), rng.integers(16, 240, (3, 2))]) / 8
        return [(int(rng.integers(5)), *box, 0) for box in boxes[: rng.integers(4)].tolist()]

    write_source(
        {
            split: {str(file): generate_annotations() for file in rng.choice(files, 12, replace=False)}
            for split in ("train", "val", "test")
        }
    )
    assert convert_source(output_format) == read_yaml("out/conversion.yaml")
    source_images = read_images(build_dataset("coco", "source"))
    source_contents = {file: Path("source", file).read_bytes() for file in source_images}
    shutil.rmtree("source")
    Path("out").rename("moved")

    dataset = build_dataset(output_format, "moved")
    source_by_file = {row["file"]: row["source"] for row in read_manifest("moved")}
    assert {source_by_file[file]: image for file, image in read_images(dataset).items()} == source_images
    assert {source: Path("moved", file).read_bytes() for file, source in source_by_file.items()} == source_contents
    assert (dataset.class_names, dataset.problems) == (CLASS_NAMES, [])
    if output_format == "yolo":
        assert yaml.safe_load(Path("moved/data.yaml").read_bytes())["names"] == CLASS_NAMES
        assert len(list(Path("moved/labels").rglob("*.txt"))) == len(source_images)
    else:
        coco = COCO("moved/annotations/instances_val.json")
        assert [category["name"] for category in coco.cats.values()] == CLASS_NAMES
        assert (sorted(coco.imgs), list(coco.cats)) == (list(range(89, 101)), [10, 20, 30, 40, 50])
        assert len(coco.loadRes([entry | {"score": 1} for entry in coco.anns.values()]).anns) == len(coco.anns)


def test_assign_unique_stems_changes_only_ambiguous_names():
    files = ["a/1_OL.png", "a/1_SD.png", "b/1_OL.png", "a/2_OL.png", "a/007.jpg", "b/7.jpg", "c/8.jpg", ".\udcff.jpg"]
    first_view, second_view, other_bag, *stems = assign_unique_stems(files, ["OL", "SD"])
    assert first_view.removesuffix("OL") == second_view.removesuffix("SD") != other_bag.removesuffix("OL")
    assert [stem == Path(file).stem for stem, file in zip(stems, files[3:], strict=True)] == [1, 0, 0, 1, 0]
    assert stems[-1] == "__"


@pytest.mark.parametrize("images", ["copy", "symlink"])
def test_convert_writes_pixels_that_other_decoders_agree_on(images):
    directory = Path("source/val")
    directory.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(256, size=(32, 48, 4), dtype=np.uint8)
    image = Image.fromarray(pixels[..., :3])
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(pixels[..., 0].astype(np.uint16) * 8).save(directory / "deep.png")
    Image.fromarray(pixels).save(directory / "alpha.png")
    image.save(directory / "rotated.jpg", exif=exif)
    image.save(directory / "rotated_png.png", exif=exif)
    image.save(directory / "plain.tif")
    image.save(directory / "plain_jpeg.JPG")
    image.save(directory / "misnamed.jpg", "PNG")
    (directory / "padded.jpg").write_bytes((directory / "plain_jpeg.JPG").read_bytes() + b"\0")
    write_source({"val": {path.name: [] for path in directory.iterdir()}})

    summary = convert_source("coco", {"white_level": 4095}, images=images)
    assert summary["splits"]["val"]["reencoded"] == 6
    for row in read_manifest():
        path = Path("out", row["file"])
        expected = read_image(Path("source", row["source"]), 4095)
        np.testing.assert_allclose(cv2.imread(str(path), cv2.IMREAD_COLOR_RGB), expected, atol=0)
        np.testing.assert_allclose(np.array(Image.open(path)), expected, atol=0)
    links = sorted(path.name for path in Path("out/images/val").iterdir() if path.is_symlink())
    assert links == (["misnamed.png", "plain_jpeg.jpg"] if images == "symlink" else [])


@both_formats
def test_convert_reports_crowd_regions_overhangs_and_views(output_format, caplog):
    crowd_region = (0, 40, 8, 16, 16, 1)
    annotations = {"1_OL.png": [BOX, (1, -10, 8, 30, 16, 0), crowd_region], "1_SD.png": [], "2.png": [crowd_region]}
    write_source({"train": annotations, "val": {"3_OL.png": [BOX], "3_SD.png": []}})
    counts = convert_source(output_format, {"crowd": "ignore"})["splits"]
    assert (counts["train"]["crowd_regions"], counts["train"]["boxes_beyond_edge"]) == (2, 1)
    assert (counts["val"]["images"], counts["val"]["benign"], counts["val"]["unboxed_threats"]) == (2, 0, 1)
    assert "separate images" in caplog.text

    dataset = build_dataset(output_format, "out", views=["OL", "SD"], crowd="ignore")
    assert dataset.get_split("val").has_threat.all()
    annotations = dataset.get_split("train").annotations
    omitted_files = {row["source"] for row in read_manifest() if not row["file"]}
    if output_format == "yolo":
        assert omitted_files == {"train/1_SD.png", "train/2.png"}
        np.testing.assert_allclose(annotations.boxes, [[8, 8, 24, 24], [0, 8, 20, 24]], atol=1e-5)
        assert "Crowd regions, which are omitted" in caplog.text
    else:
        assert omitted_files == {"train/1_SD.png"}
        assert (annotations.crowd.sum(), annotations.boxes.min()) == (2, -10)

    summary = convert_source(output_format, {"crowd": "ignore"}, keep_unboxed_threats=True, output_dir="all")
    assert summary["splits"]["train"]["images"] == 3


def test_convert_applies_class_map_and_fold():
    write_source({"train": {f"{index}.jpg": [(index % 3, *BOX[1:]), (3, 1, 1, 5, 5, 0)] for index in range(9)}})
    data = {"class_map": {"no": "007", "1e3": None}, "folds": 3, "fold": 1}
    convert_source("coco", data)
    source_dataset = build_dataset("coco", "source", **data)
    dataset = build_dataset("coco", "out")
    assert dataset.class_names == source_dataset.class_names
    for name in ("train", "val"):
        assert dataset.get_split(name).compute_fingerprint() == source_dataset.get_split(name).compute_fingerprint()


def test_convert_uses_data_and_lists_of_run():
    write_source({"train": {f"{name}.jpg": [BOX] for name in "abcd"}})
    write_yaml(Path("my run/config.yaml"), load_train_config("data=coco", "data.root=old").to_dict())
    write_file("my run/split/train.txt", "train/d.jpg\n")
    write_file("my run/split/val.txt", "train/a.jpg\ntrain/b.jpg\n")
    run_command("convert", "run=my run", "data.root=source", "format=yolo", "output_dir=out")
    expected = ["images/train/d.jpg", "images/val/a.jpg", "images/val/b.jpg"]
    assert sorted(row["file"] for row in read_manifest()) == expected
    with pytest.raises(xraydet.UserError, match=r"data\.limit cannot be set"):
        xraydet.convert_dataset(["run=my run", "data.limit=1", "format=yolo"])


def test_eval_scores_coco_results_against_source_and_output():
    formats.write_opixray(Path("source"), formats.make_contents(10))
    convert_source("coco", {"name": "opixray"}, splits="test")
    annotations = load_json("out/annotations/instances_test.json")["annotations"]
    write_file("results.json", json.dumps([entry | {"score": 0.9} for entry in annotations]))
    options = ["predictions=results.json", "split=test", "plots=false", "difficult=false"]
    source_metrics = xraydet.evaluate([*options, "data=opixray", "data.root=source", "first_category_id=1"])
    metrics = xraydet.evaluate([*options, "data=coco", "data.root=out"])
    assert source_metrics["map50_95"] == metrics["map50_95"] == 1
    assert source_metrics["split_fingerprint"] == metrics["split_fingerprint"]


def test_convert_refuses_output_inside_source_or_over_files():
    write_plain_source()
    source_paths = set(Path("source").rglob("*"))
    Path("link").symlink_to("source")
    for output_directory in ("source", "source/new/out", "link/out"):
        with pytest.raises(xraydet.UserError, match="inside the dataset's directory"):
            convert_source("yolo", output_dir=output_directory)
    assert set(Path("source").rglob("*")) == source_paths
    write_file("out/files.csv", "mine")
    with pytest.raises(xraydet.UserError, match=r"already contains files\.csv"):
        convert_source("yolo")


def test_convert_with_corrupt_image_leaves_no_dataset_unless_skipped():
    write_plain_source()
    content = Path("source/val/c.jpg").read_bytes()
    Path("source/val/c.jpg").write_bytes(content[:-300] + content[-2:])
    with pytest.raises(xraydet.UserError, match=r"(?s)c\.jpg.*data\.skip_bad"):
        convert_source("yolo")
    assert not Path("out").exists()
    assert convert_source("yolo", {"skip_bad": True})["splits"]["val"]["undecodable"] == 1


def test_manifest_escapes_file_names_that_look_like_formulas():
    formats.write_yolo_labelimg(Path("source"), {"=1+1": ("train", []), "a": ("train", [("Scissor", 8, 8, 24, 24)])})
    run_command("convert", "data=yolo", "data.root=source", "format=yolo", "output_dir=out")
    assert {row["source"] for row in read_manifest()} == {"'=1+1.jpg", "a.jpg"}
