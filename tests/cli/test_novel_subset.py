import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.data import formats
from tests.helpers import (
    MODEL_OVERRIDES,
    SHORT_RUN_OVERRIDES,
    build_dataset,
    get_error_message,
    load_json,
    run_command,
    write_file,
)
from xraydet.checkpoint import Checkpoint
from xraydet.data import novelty
from xraydet.errors import UserError
from xraydet.workflows.training_split import load_checkpoint_train_split

TRAIN_OVERRIDES = [*MODEL_OVERRIDES["yolo"], "solver=sgd", *SHORT_RUN_OVERRIDES, "solver.epochs=1", "device=cpu"]
EVAL_OVERRIDES = ["plots=false", "difficult=false", "output_dir=out"]
STEMS_BY_SPLIT = {"train": "abcd", "val": "abxyz", "test": "cw"}


def write_dataset(root, stems_by_split=STEMS_BY_SPLIT):
    """Write a YOLO dataset in which the images that have the same stem are identical."""
    for split, stems in stems_by_split.items():
        for stem in stems:
            formats.write_random_image(f"{root}/images/{split}/{stem}.png")
            write_file(f"{root}/labels/{split}/{stem}.txt", "0 0.5 0.5 0.4 0.4\n")
    write_file(f"{root}/data.yaml", "names: [Gun]\n" + "".join(f"{name}: images/{name}\n" for name in stems_by_split))
    return ["data=yolo", f"data.root={root}"]


def evaluate(*overrides):
    shutil.rmtree("out", ignore_errors=True)
    run_command("eval", *overrides, *EVAL_OVERRIDES)
    return load_json("out/metrics.json")


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("novel")
    run_command("train", *TRAIN_OVERRIDES, *write_dataset(directory / "data"), f"output_dir={directory}/run")
    return directory / "run"


def test_train_counts_near_duplicates_and_scores_novel_subset(run_directory):
    metrics = load_json(run_directory / "metrics.json")
    assert metrics["subsets"]["novel"]["images"] == 3
    assert metrics["novel_check"] == {"train_images": 4, "compared_train_images": 4}
    log_text = (run_directory / "log.txt").read_text("utf-8")
    assert "2 of 5 val scans have a near-duplicate in train" in log_text
    assert "1 of 2 test scans have a near-duplicate in train" in log_text
    assert "\nnovel " in log_text


def test_train_rejects_overlapping_splits():
    overrides = write_dataset("data")
    write_file("data/data.yaml", "names: [Gun]\ntrain: images/train\nval: images/train\n")
    assert "data.allow_overlap" in get_error_message("train", *TRAIN_OVERRIDES, *overrides, "output_dir=run")


def test_eval_compares_other_dataset_with_training_split_of_checkpoint(run_directory):
    overrides = write_dataset("other", {"train": "xy", "val": "dxy"})
    assert evaluate(f"checkpoint={run_directory}/best.pt", *overrides)["subsets"]["novel"]["images"] == 2


def test_eval_scores_predictions_file_on_novel_images_only():
    overrides = write_dataset("data")
    detections = '[{"label": "Gun", "score": 0.9, "box": [24, 19.2, 56, 44.8]}]'
    entries = [
        f'{{"file": "images/val/{stem}.png", "status": "alarm", "detections": {detections if stem in "ab" else []}}}'
        for stem in STEMS_BY_SPLIT["val"]
    ]
    write_file("predictions.json", f"[{','.join(entries)}]")
    metrics = evaluate("predictions=predictions.json", *overrides)
    assert metrics["recall"] == pytest.approx(0.4)
    assert (metrics["subsets"]["novel"]["images"], metrics["subsets"]["novel"]["recall"]) == (3, 0)

    metrics = evaluate("predictions=predictions.json", *overrides, "novel=false")
    assert (metrics["subsets"], metrics["novel_check"]) == ({}, None)

    write_file("data/data.yaml", "names: [Gun]\nval: images/val\n")
    metrics = evaluate("predictions=predictions.json", *overrides)
    assert metrics["subsets"] == {}
    assert "no train split" in metrics["novel_check"]["omitted"]


def test_load_checkpoint_train_split_prefers_lists_of_its_own_run(run_directory):
    shutil.copytree(run_directory, "run")
    write_file("run/split/train.txt", "images/train/a.png\n")
    checkpoint = Checkpoint.load("run/best.pt")
    assert len(load_checkpoint_train_split(checkpoint, Path("run"), "unused")) == 1
    assert len(load_checkpoint_train_split(checkpoint, Path(), "unused")) == 4
    checkpoint.settings["data"]["split_seed"] = 1  # a checkpoint of another run
    assert len(load_checkpoint_train_split(checkpoint, Path("run"), "unused")) == 4


def test_load_checkpoint_train_split_verifies_moved_dataset(run_directory):
    checkpoint = Checkpoint.load(run_directory / "best.pt")
    moved_root = str(Path("moved").absolute())
    shutil.move(run_directory.parent / "data", moved_root)
    try:
        assert len(load_checkpoint_train_split(checkpoint, run_directory, moved_root)) == 4
        write_dataset("other")
        write_file("other/labels/val/a.txt", "0 0.3 0.3 0.2 0.2\n")
        with pytest.raises(UserError, match="does not exist"):
            load_checkpoint_train_split(checkpoint, run_directory, str(Path("other").absolute()))
    finally:
        shutil.move(moved_root, run_directory.parent / "data")


def test_train_image_index_rejects_missing_image():
    write_dataset("data")
    train_split = build_dataset("yolo", "data").get_split("train")
    Path("data/images/train/a.png").unlink()
    with pytest.raises(UserError, match=r"a\.png.*missing"):
        novelty.TrainImageIndex(train_split, None)


def test_train_image_index_limits_benign_images(monkeypatch, caplog):
    monkeypatch.setattr(novelty, "MAX_COMPARED_BENIGN_IMAGES", 1)
    monkeypatch.setattr(novelty, "QUERY_BATCH_SIZE", 2)
    write_dataset("data")
    for stem in "bcd":
        write_file(f"data/labels/train/{stem}.txt", "")
    dataset = build_dataset("yolo", "data")
    result = novelty.TrainImageIndex(dataset.get_split("train"), None).find_novel_images(dataset.get_split("val"))
    assert np.flatnonzero(result.mask).tolist() == [2, 3, 4]
    assert result.description == {"train_images": 4, "compared_train_images": 2}
    assert "only 1 of its 3 benign scans" in caplog.text


def test_load_checkpoint_train_split_generates_no_synthetic_data(run_directory):
    checkpoint = Checkpoint.load(run_directory / "best.pt")
    options = {"train": 2, "val": 1, "test": 0, "size": 64}
    checkpoint.settings["data"] = {"name": "synthetic", "root": str(Path.cwd()), **options}
    with pytest.raises(UserError, match="no longer"):
        load_checkpoint_train_split(checkpoint, Path(), "unused")
    assert not list(Path().iterdir())
    build_dataset("synthetic", Path.cwd(), **options)
    assert len(load_checkpoint_train_split(checkpoint, Path(), "unused")) == 2
