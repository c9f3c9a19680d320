import json
from pathlib import Path

import cv2
import numpy as np

from tests.data import formats
from tests.helpers import build_dataset, load_json, run_command, write_file
from xraydet.analysis import leakage
from xraydet.data.images import read_image, write_image
from xraydet.data.synthetic_generator import generate_bag


def run_audit(*overrides):
    run_command("audit", "data=opixray", "data.root=data", *overrides, "output_dir=out")
    return load_json("out/audit.json")


def test_audit_counts_and_plots_valid_dataset():
    formats.write_opixray(Path("data"), formats.make_contents())
    report = run_audit()
    assert report["problems"] == report["near_duplicates"] == []
    assert report["splits"]["test"] == {
        "images": 4,
        "benign": 1,
        "boxes": dict(zip(formats.CLASS_NAMES, (2, 1, 0, 0, 3), strict=True)),
        "crowd": 0,
        "repeated": 0,
    }
    assert {"classes", "box_sizes", "samples_train"} <= {path.stem for path in Path("out").glob("*.png")}


def test_audit_lists_each_problem_with_file_and_line():
    formats.write_opixray(Path("data"), formats.make_contents())
    write_file(
        "data/train/train_annotation/000001.txt",
        "x Scissor 1 2 9 9\n\nx Spoon 1 2 9 9\nx Scissor 5 5 5 5\nx Scissor 1 2 99 9",
    )
    Path("data/train/train_image/000002.jpg").unlink()
    write_file("data/train/train_image/000003.jpg", "not an image")
    image = generate_bag(np.random.default_rng(0), 400, 3, 0.3).image
    write_image(Path("data/train/train_image/000005.jpg"), image)
    resized_bgr = cv2.resize(image[..., ::-1], (320, 320))
    cv2.imwrite("data/test/test_image/000004.jpg", resized_bgr, [cv2.IMWRITE_JPEG_QUALITY, 40])
    image[150:190, 200:212] //= 3  # with one more object, the image is not a duplicate
    write_image(Path("data/test/test_image/000009.jpg"), image)
    assert read_image("data/test/test_image/000004.jpg").shape == (320, 320, 3)

    problems = run_audit()["problems"]
    messages = {(Path(problem["file"]).name, problem["line"]): problem["message"] for problem in problems}
    expected_fragments = {
        ("000001.txt", 3): "Unknown class 'Spoon'",
        ("000001.txt", 4): "is empty",
        ("000001.txt", 5): "extends beyond the edge",
        ("000002.jpg", None): "missing",
        ("000003.jpg", None): "not a whole",
        ("000004.jpg", None): "000005.jpg, which is in",
    }
    assert messages.keys() == expected_fragments.keys()
    for location, fragment in expected_fragments.items():
        assert fragment in messages[location]


def write_copies(stems):
    """Replace the images of the OPIXray dataset that have one of `stems` by copies of one image."""
    for path in Path("data").rglob("*.jpg"):
        if path.stem in stems:
            write_image(path, generate_bag(np.random.default_rng(0), 80, 3, 0.3).image)


def test_audit_lists_and_draws_every_pair_across_splits():
    formats.write_opixray(Path("data"), formats.make_contents())
    for name, stems in {"train": "000001 000002 000003", "val": "000005", "test": "000004 000009"}.items():
        write_file(f"lists/{name}.txt", stems.replace(" ", "\n"))
    write_copies({"000001", "000002", "000005", "000004"})
    pairs = run_audit("data.lists=lists")["near_duplicates"]
    stem_pairs = [(int(Path(first).stem), int(Path(second).stem)) for first, second in pairs]
    assert stem_pairs == [(1, 5), (2, 5), (1, 4), (2, 4), (5, 4)]
    assert Path("out/near_duplicates.png").is_file()


def test_find_leakage_bounds_pairs_and_problems_of_large_group(monkeypatch):
    monkeypatch.setattr(leakage, "MAX_PAIRS_PER_IMAGE", 1)
    monkeypatch.setattr(leakage, "MAX_PROBLEMS_PER_SPLIT_PAIR", 2)
    contents = formats.make_contents()
    formats.write_opixray(Path("data"), contents)
    dataset = build_dataset("opixray", "data")
    splits = [dataset.inspect_split(name) for name in ("train", "test")]
    write_copies(contents)
    result = leakage.find_leakage(splits, None)
    image_count = sum(map(len, splits))
    assert len(result.pairs) == image_count - 1
    assert len({path for pair in result.pairs for path in pair}) == image_count
    assert len(result.problems) == 4
    assert "4 of 4 test scans have a near-duplicate in train" in result.problems[0].message
    assert "only with the first" in result.problems[1].message


def test_audit_counts_crowd_regions_and_repeated_annotations():
    formats.write_random_image("data/a.png")
    box = {"image_id": 1, "category_id": 1, "bbox": [8, 8, 20, 20]}
    annotations = [box, box, box | {"bbox": [30, 30, 20, 20], "iscrowd": 1}]
    content = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "Gun"}],
        "annotations": [annotation | {"id": index} for index, annotation in enumerate(annotations)],
    }
    write_file("data/boxes.json", json.dumps(content))
    run_command("audit", "data=coco", "data.root=data/boxes.json", "output_dir=out")
    counts = load_json("out/audit.json")["splits"]["train"]
    assert (counts["boxes"], counts["crowd"], counts["repeated"]) == ({"Gun": 1}, 1, 1)
