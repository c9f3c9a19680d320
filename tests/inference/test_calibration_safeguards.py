"""Calibration reports the change in detection rate, refuses a collapse, and tracks the options that void it."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import xraydet
from tests.data.formats import format_voc_xml
from tests.helpers import (
    FORMAT_1_CHECKPOINT,
    generate_benign_scans,
    get_error_message,
    load_json,
    load_threat_scan,
    run_command,
    write_file,
)
from xraydet.checkpoint import Checkpoint
from xraydet.config.schema import ViewLayout
from xraydet.data.datasets.threat_labels import find_threat_labels
from xraydet.data.images import read_image, write_image
from xraydet.data.views import group_into_bags
from xraydet.inference.calibration import describe_collapse

THREAT_IMAGE = load_threat_scan()
BENIGN_IMAGES = generate_benign_scans(14, size=256, first_seed=2000)
RATE_OPTION = "false_alarm_rate=0.2"  # with 14 or 15 bags, the highest score sets the thresholds


@pytest.fixture
def calibrate_options(screening_checkpoint):
    for index, image in enumerate(BENIGN_IMAGES):
        write_image(Path(f"benign/{index}.png"), image)
    return [f"checkpoint={screening_checkpoint}", "source=benign", RATE_OPTION]


def test_calibration_report_has_validation_detection_rates(screening_checkpoint, calibrate_options):
    result = xraydet.calibrate([*calibrate_options, "output_dir=out"])
    report = load_json("out/calibration.json")
    assert result.report == report
    assert result.calibrated_path.samefile("out/calibrated.pt")
    matches = np.load(screening_checkpoint.with_name("matches.npz"))
    for key, path in (("detection_rate_before", screening_checkpoint), ("detection_rate", "out/calibrated.pt")):
        (threshold,) = set(Checkpoint.load(path).thresholds)
        assert report[key] == pytest.approx((matches["found"] >= threshold).mean())
    assert report["detection_rate"] > 0.3
    assert report["collapse"] is None
    assert len(report["threshold_bags"]) == 1


@pytest.mark.parametrize("is_format_1", [False, True])
def test_calibrate_refuses_collapse_and_names_the_threat_image(calibrate_options, is_format_1):
    write_image(Path("benign/threat.png"), THREAT_IMAGE)
    options = [*calibrate_options, "output_dir=out"]
    if is_format_1:
        options.append(f"checkpoint={FORMAT_1_CHECKPOINT}")
    message = get_error_message("calibrate", *options)
    assert "would collapse the detection rate" in message
    assert "threat.png" in message
    assert not Path("out/calibrated.pt").exists()
    assert load_json("out/calibration.json")["threshold_bags"][0]["files"] == [
        str(Path("benign/threat.png").absolute())
    ]
    assert read_image("out/threshold_bags.png").size

    run_command("calibrate", *options, "accept_collapse=true")
    assert xraydet.load("out/calibrated.pt").screen([THREAT_IMAGE]).status == "clear"


def test_describe_collapse_detects_collapse_of_one_class():
    validation_scores = [[0.9] * 20, [0.9] * 20, [0.8] * 6]
    arguments = (["Knife", "Gun", "Scissors"], validation_scores, [0.5] * 3)
    assert describe_collapse(*arguments, [0.85, 0.85, 0.75]) is None
    assert "6 detected validation annotations of Scissors" in describe_collapse(*arguments, [0.5, 0.5, 0.85])


def format_coco(is_annotated):
    annotations = [{"image_id": 7, "category_id": 1, "bbox": [1, 2, 3, 4]}] if is_annotated else []
    return json.dumps({"images": [{"id": 7, "file_name": "a.png"}], "annotations": annotations})


@pytest.mark.parametrize(
    ("image_file", "label_file", "threat_text", "benign_text"),
    [
        ("a.png", "a.txt", "\ufeff0 0.5 0.5 0.2 0.2\r\n", "\r\n"),
        ("a.png", "A.TXT", "0\t0.5\t0.5\t2e-1\t0.2\t0.3\t0.4", "Operator 12, lane 3"),
        ("images/val/a.png", "labels/val/a.txt", "0 0.5 0.5 0.2 0.2", ""),
        ("JPEGImages/a.png", "Annotations/a.xml", format_voc_xml([("Gun", 1, 2, 30, 40)]), format_voc_xml([])),
        ("3/a.png", "Annotation/a.xml", format_voc_xml([("Gun", 1, 2, 30, 40)]), "<scanner/>"),
        ("test/test_image/a.png", "test/test_annotation/a.txt", "a.jpg Scissor 1 2 30 40", ""),
        ("a_OL.png", "a.json", '{"objects": [{"label": "Gun"}]}', '{"objects": "None"}'),
        ("val/a.png", "val/_annotations.coco.json", format_coco(True), format_coco(False)),
        ("images/val/a.png", "annotations/instances_val.json", format_coco(True), format_coco(False)),
    ],
)
def test_find_threat_labels_reads_each_layout(image_file, label_file, threat_text, benign_text):
    path = write_file(f"data/{image_file}", "").absolute()
    bags = list(group_into_bags([str(path)], ViewLayout()))
    label_path = write_file(f"data/{label_file}", threat_text).absolute()
    assert list(find_threat_labels(bags)) == [(str(path), label_path)]
    write_file(label_path, benign_text)
    assert list(find_threat_labels(bags)) == []


def test_calibrate_rejects_source_with_an_annotated_threat(calibrate_options):
    write_file("benign/3.txt", "0 0.5 0.5 0.2 0.2")
    message = get_error_message("calibrate", *calibrate_options, "accept_collapse=true")
    assert "3.png" in message
    assert "3.txt lists a threat" in message


def test_calibrate_rejects_malformed_label_file(calibrate_options):
    write_file("benign/labels.json", format_coco(True)[:-1])
    assert "labels.json: It is not valid JSON" in get_error_message("calibrate", *calibrate_options)


def test_results_list_the_overrides_that_void_calibration(calibrate_options):
    run_command("calibrate", *calibrate_options, "output_dir=lane")
    options = ["checkpoint=lane/calibrated.pt", "source=benign/0.png", "draw=false"]
    run_command("predict", *options, "output_dir=default")
    assert load_json("default/summary.json")["calibration"]["valid"] is True
    assert "calibration_voided_by" not in load_json("default/predictions.json")[0]
    overrides = {"threshold": 0.9, "image_size": 160, "skip_air": True, "white_level": 4095, "precision": "bf16"}
    for key, value in overrides.items():
        run_command("predict", *options, f"{key}={value}", f"output_dir={key}")
        calibration = load_json(f"{key}/summary.json")["calibration"]
        assert (calibration["valid"], calibration["voided_by"]) == (False, [key])
        assert load_json(f"{key}/predictions.json")[0]["calibration_voided_by"] == [key]
    data = ["data=synthetic", "data.train=1", "data.val=2", "data.test=0", "plots=false"]
    run_command("eval", "checkpoint=lane/calibrated.pt", *data, "+threshold.Gun=0.1", "output_dir=eval")
    assert load_json("eval/metrics.json")["calibration"]["voided_by"] == ["threshold"]


def test_calibrate_counts_a_content_fault_as_a_false_alarm(calibrate_options):
    write_image(Path("benign/half.png"), np.concatenate([THREAT_IMAGE[:128], np.zeros_like(THREAT_IMAGE[128:])]))
    assert "exhausts the false-alarm budget" in get_error_message("calibrate", *calibrate_options)


@pytest.mark.parametrize("key", ["white_level", "data.white_level"])
def test_calibrate_uses_and_stores_the_white_level(calibrate_options, key):
    run_command("calibrate", *calibrate_options, "output_dir=8bit")
    for index, image in enumerate(BENIGN_IMAGES):
        cv2.imwrite(f"16bit_{index}.png", image[..., ::-1] * np.uint16(16))
    thresholds = []
    for white_level in (4080, 4500):
        options = [*calibrate_options, "source=16bit_*.png", f"{key}={white_level}"]
        run_command("calibrate", *options, f"output_dir={white_level}")
        model = Checkpoint.load(f"{white_level}/calibrated.pt")
        assert model.preprocess.white_level == white_level
        thresholds.append(model.thresholds[0])
    assert thresholds[0] == pytest.approx(Checkpoint.load("8bit/calibrated.pt").thresholds[0], rel=0.05)
    assert thresholds[1] != pytest.approx(thresholds[0], rel=0.01)


def test_white_level_applies_to_load_predict_eval_and_explain():
    Path("data/val").mkdir(parents=True)
    pixels = THREAT_IMAGE[..., ::-1] * np.uint16(16)
    pixels[:40] = 65535  # too many outliers for the white level's estimate to ignore
    cv2.imwrite("data/val/a.png", pixels)
    write_file("data/val/a.txt", "0 0.5 0.5 0.2 0.2")
    write_file("data/classes.txt", "Knife\nGun\nScissors")
    expected = xraydet.load(FORMAT_1_CHECKPOINT, white_level=4080)("data/val/a.png").scores[0]
    score_with_estimated_level = xraydet.load(FORMAT_1_CHECKPOINT, threshold=0)("data/val/a.png").scores[0]
    assert score_with_estimated_level != pytest.approx(expected, abs=0.05)
    data = ["data=yolo", "data.root=data", "plots=false"]
    commands = [
        ["predict", "source=data/val", "white_level=4080"],
        ["eval", *data, "white_level=4080"],
        ["eval", *data, "data.white_level=4080"],
    ]
    for index, arguments in enumerate(commands):
        run_command(*arguments, f"checkpoint={FORMAT_1_CHECKPOINT}", f"output_dir={index}")
        assert load_json(f"{index}/predictions.json")[0]["detections"][0]["score"] == pytest.approx(expected, abs=1e-4)
    run_command(
        "explain", f"checkpoint={FORMAT_1_CHECKPOINT}", "source=data/val", "white_level=4080", "output_dir=maps"
    )
    assert read_image("maps/images/a.png")[200:500, :480].mean() > 128


def test_format_1_calibration_of_two_views_requires_both_views():
    calibration = {"false_alarm_rate": 0.01, "confidence": 0.95, "bags": 400, "views": 2}
    torch.save(torch.load(FORMAT_1_CHECKPOINT, weights_only=True) | {"calibration": calibration}, "old.pt")
    detector = xraydet.load("old.pt", threshold=1)
    assert detector.screen(BENIGN_IMAGES[:1]).cause == "missing_view"
    assert detector.screen(BENIGN_IMAGES[:2]).status == "clear"
