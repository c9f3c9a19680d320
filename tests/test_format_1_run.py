"""A run directory and exported files that the first release wrote still open, and score as they did."""

import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.data.formats import CLASS_NAMES, make_contents, write_voc_cvat, write_yolo_labelimg
from tests.helpers import FORMAT_1_CHECKPOINT, load_json, run_command, write_file
from xraydet.checkpoint import Checkpoint
from xraydet.config.data import DataConfig
from xraydet.data import DatasetIndex
from xraydet.files import read_yaml, write_yaml
from xraydet.workflows.run_data import resolve_data_config

DATA_ROOT = "data.root=data"  # the run stores the absolute path that its data had


@pytest.fixture(autouse=True)
def _extract_archive(tmp_path):
    with tarfile.open(FORMAT_1_CHECKPOINT.with_name("format_1_run.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")


def get_top_boxes(entry):
    return [detection["box"] for detection in entry["detections"][:3]]


def assert_same_results(directory, expected_directory):
    metrics = load_json(f"{directory}/metrics.json")
    expected = load_json(f"{expected_directory}/metrics.json")
    assert expected["map50"] > 0.5
    for key in ("map50", "map50_95", "precision", "recall", "threshold", "split_fingerprint"):
        assert metrics[key] == pytest.approx(expected[key], abs=1e-3), key
    entries = load_json(f"{directory}/predictions.json")
    expected_entries = load_json(f"{expected_directory}/predictions.json")
    for entry, expected_entry in zip(entries, expected_entries, strict=True):
        assert (entry["file"], entry["status"]) == (expected_entry["file"], expected_entry["status"])
        np.testing.assert_allclose(get_top_boxes(entry), get_top_boxes(expected_entry), atol=0.05)


@pytest.mark.parametrize("model", ["run/best.pt", "run/last.pt", "onnx/model.onnx", "openvino/model.xml"])
def test_model_scores_as_recorded(model):
    data = ["data=yolo", f"data.root={next(Path('data').iterdir())}"]
    run_command("eval", f"checkpoint={model}", *data, "plots=false", "output_dir=eval")
    assert_same_results("eval", "run")


def test_eval_and_report_read_the_run_directory():
    run_command("eval", "checkpoint=run/best.pt", DATA_ROOT, "plots=false", "output_dir=eval")
    assert_same_results("eval", "run")
    run_command("report", "runs=run", "split=val", "resamples=100", "plots=false", "output_dir=report")
    assert f"{100 * load_json('run/metrics.json')['map50']:.1f}" in Path("report/report.md").read_text("utf-8")


def test_finished_run_is_left_unchanged():
    original_content = Path("run/best.pt").read_bytes()
    run_command("train", "resume=run", DATA_ROOT)
    assert Path("run/best.pt").read_bytes() == original_content


def test_resumed_run_keeps_its_score_and_gains_the_statistics():
    expected = load_json("run/metrics.json")
    run_command("train", "resume=run", DATA_ROOT, "solver.epochs=2")
    assert load_json("run/metrics.json")["map50_95"] == pytest.approx(expected["map50_95"], abs=1e-3)
    assert Checkpoint.load("run/last.pt").training["state"]["epoch"] == 2
    assert Checkpoint.load("run/best.pt").preprocess.scale_range.median == (1, 1)


@pytest.mark.parametrize("model", ["onnx/model.onnx", "openvino/model.xml"])
def test_calibrating_an_export_adds_a_checksum(model):
    for label_file in Path("data").rglob("*.txt"):
        label_file.unlink()
    options = ["source=data", "false_alarm_rate=0.5", "accept_collapse=true"]
    run_command("calibrate", f"checkpoint={model}", *options, "output_dir=calibration")
    calibrated = Path("calibration/calibrated").with_suffix(Path(model).suffix)
    assert b"xraydet-sha256:" in calibrated.read_bytes()
    run_command("predict", f"checkpoint={calibrated}", "source=data", "draw=false", "output_dir=out")
    assert load_json("out/summary.json")["calibration"]["valid"]


def load_stored_dataset(**data_values):
    """Return the dataset of the format 1 run, after replacing `data_values` in its config."""
    config = read_yaml(Path("run/config.yaml"))
    config["data"] = {key: config["data"][key] for key in config["data"] if key in DataConfig.model_fields}
    config["data"] |= data_values
    write_yaml(Path("run/config.yaml"), config)
    return DatasetIndex(resolve_data_config({}, frozenset(), Path("run")))


def write_run_lists(suffix_free_paths):
    for split, path in zip(("train", "val", "test"), suffix_free_paths, strict=True):
        write_file(Path(f"run/split/{split}.txt"), f"{path}.jpg\n")


def test_run_keeps_the_classes_that_replaced_its_class_option():
    write_yolo_labelimg(Path("yolo"), make_contents(4))
    write_run_lists(["000001", "000002", "000003"])
    dataset = load_stored_dataset(name="yolo", root="yolo", classes=["ignored", "names"])
    assert list(dataset.class_names) == CLASS_NAMES


def test_run_keeps_the_images_that_nested_voc_lists_omit():
    write_voc_cvat(Path("devkit/VOC2007"), make_contents(5))
    write_file(Path("devkit/VOC2007/ImageSets/Main/trainval.txt"), "000000\n")
    write_run_lists([f"VOC2007/JPEGImages/{index:06}" for index in (1, 2, 3)])
    dataset = load_stored_dataset(name="voc", root="devkit")
    assert list(dataset.get_split("val").files) == ["VOC2007/JPEGImages/000002.jpg"]
