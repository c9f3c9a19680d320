import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import xraydet
from tests.data.coco_files import build_annotation, write_annotation_file
from tests.helpers import (
    FORMAT_1_CHECKPOINT,
    FORMAT_1_IMAGE,
    assert_detections_close,
    generate_benign_scans,
    get_error_message,
    load_json,
    run_command,
)
from xraydet.checkpoint import Calibration, Checkpoint
from xraydet.data.images import read_image, write_image

(BENIGN_IMAGE,) = generate_benign_scans(1)


def test_predict_gives_each_scan_a_status_and_a_unique_name():
    write_image(Path("scans/a/1.png"), read_image(FORMAT_1_IMAGE))
    write_image(Path("scans/b/1.png"), BENIGN_IMAGE)
    Path("scans/b/2.png").write_bytes(FORMAT_1_IMAGE.read_bytes()[:-2000])
    shutil.copy(FORMAT_1_IMAGE, "scans/b/3.png")
    Path("scans/c.webp").write_bytes(b"RIFF")
    assert "2 scans gave no result" in get_error_message(
        "predict", f"checkpoint={FORMAT_1_CHECKPOINT}", "source=scans", "output_dir=scans/out"
    )
    entries = load_json("scans/out/predictions.json")
    statuses = {"a/1.png": "alarm", "b/1.png": "clear", "b/2.png": "error", "b/3.png": "alarm", "c.webp": "error"}
    assert {entry["file"]: entry["status"] for entry in entries} == statuses
    assert list(map(json.loads, Path("scans/out/predictions.jsonl").read_text().splitlines())) == entries
    assert not np.array_equal(read_image("scans/out/images/a/1.png"), read_image(FORMAT_1_IMAGE))
    assert np.array_equal(read_image("scans/out/images/b/1.png"), BENIGN_IMAGE)

    run_command(
        "predict",
        f"checkpoint={FORMAT_1_CHECKPOINT}",
        "source=scans/?/1.*",
        "threshold=1",
        "draw=false",
        "output_dir=glob",
    )
    assert [(entry["file"], entry["status"]) for entry in load_json("glob/predictions.json")] == [
        ("a/1.png", "clear"),
        ("b/1.png", "clear"),
    ]
    assert "There is no image at" in get_error_message("predict", f"checkpoint={FORMAT_1_CHECKPOINT}", "source=*.jpg")


def test_detector_accepts_paths_arrays_and_lists():
    detector, image = xraydet.load(FORMAT_1_CHECKPOINT, device="cpu"), read_image(FORMAT_1_IMAGE)
    detections = detector(FORMAT_1_IMAGE)
    assert len(detections) > 0
    wide_image = np.concatenate([image, image], 1)
    batch_detections = detector([str(FORMAT_1_IMAGE), wide_image, image[::-1], image])
    for result, expected in zip(
        batch_detections, (detections, detector(wide_image), detector(image[::-1].copy()), detections), strict=True
    ):
        assert_detections_close(result, expected)
    assert detector([]) == []
    assert np.array_equal(image, read_image(FORMAT_1_IMAGE))


def test_12_bit_scan_matches_detections_of_8_bit_copy():
    image = read_image(FORMAT_1_IMAGE)
    image[:4] = 255
    cv2.imwrite("deep.tiff", (image[..., ::-1] * (4095 / 255)).round().astype(np.uint16))
    detector = xraydet.load(FORMAT_1_CHECKPOINT, device="cpu")
    assert_detections_close(detector("deep.tiff"), detector(image))


def test_detector_raises_for_missing_file_and_non_finite_output():
    detector = xraydet.load(FORMAT_1_CHECKPOINT, device="cpu")
    with pytest.raises(xraydet.UserError, match=r"absent\.jpg"):
        detector([FORMAT_1_IMAGE, "absent.jpg"])
    content = torch.load(FORMAT_1_CHECKPOINT, weights_only=True)
    next(iter(content["model"].values())).fill_(torch.nan)
    torch.save(content, "nan.pt")
    with pytest.raises(xraydet.UserError, match="not finite"):
        xraydet.load("nan.pt")(FORMAT_1_IMAGE)


def test_predict_on_one_scan_matches_batched_eval(trained):
    run_command("eval", f"checkpoint={trained}/best.pt", "min_score=0", "plots=false", "output_dir=eval")
    eval_entry = load_json("eval/predictions.json")[2]
    (path,) = trained.parent.rglob(eval_entry["file"])
    run_command("predict", f"checkpoint={trained}/best.pt", f"source={path}", "threshold=0", "output_dir=predict")
    (predict_entry,) = load_json("predict/predictions.json")
    eval_rows, predict_rows = (
        np.array([[*detection["box"], 100 * detection["score"]] for detection in entry["detections"]])
        for entry in (eval_entry, predict_entry)
    )
    assert len(eval_rows) >= 20
    distances = np.abs(eval_rows[:10, None] - predict_rows).max(2)
    assert distances.min(1).max() < 0.01  # Detections with nearly equal scores may be in a different order.


def test_predict_refuses_to_overwrite_source_images():
    write_image(Path("data/images/a.png"), read_image(FORMAT_1_IMAGE))
    assert "would overwrite" in get_error_message(
        "predict", f"checkpoint={FORMAT_1_CHECKPOINT}", "source=data/images/a.png", "output_dir=data"
    )
    assert np.array_equal(read_image("data/images/a.png"), read_image(FORMAT_1_IMAGE))


def write_views(directory):
    for name in ("a_OL", "a_2", "b_OL", "b_sd", "c_OL", "d_OL", "d_SD", "other/c_SD"):
        write_image(Path(directory, f"{name}.png"), BENIGN_IMAGE)
    write_image(Path(directory, "a_SD.png"), read_image(FORMAT_1_IMAGE))


def test_views_of_one_bag_share_one_status():
    write_views("scans")
    Path("scans/d_SD.png").write_bytes(b"")
    assert "3 bags gave no result" in get_error_message(
        "predict", f"checkpoint={FORMAT_1_CHECKPOINT}", "source=scans", "output_dir=out"
    )
    entries = load_json("out/predictions.json")
    assert [(entry["file"], entry.get("bag"), entry["status"], bool(entry["detections"])) for entry in entries] == [
        ("a_2.png", None, "clear", False),
        *(("a_OL.png", "a", "alarm", False), ("a_SD.png", "a", "alarm", True)),
        *(("b_OL.png", "b", "clear", False), ("b_sd.png", "b", "clear", False)),
        ("c_OL.png", "c", "error", False),
        *(("d_OL.png", "d", "error", False), ("d_SD.png", "d", "error", False)),
        ("other/c_SD.png", "other/c", "error", False),
    ]
    assert "is missing a view: SD" in entries[5]["error"]
    run_command(
        "predict", f"checkpoint={FORMAT_1_CHECKPOINT}", "source=scans/c_OL.png", "views=[]", "output_dir=single"
    )
    assert load_json("single/predictions.json")[0]["status"] == "clear"

    detector = xraydet.load(FORMAT_1_CHECKPOINT, device="cpu")
    bags = (
        ["scans/a_OL.png", FORMAT_1_IMAGE],
        ["scans/b_OL.png", "scans/b_sd.png"],
        [FORMAT_1_IMAGE, None],
        ["scans/a_OL.png", "scans/d_SD.png"],
    )
    assert [detector.screen(bag).status for bag in bags] == ["alarm", "clear", "error", "error"]
    assert [len(detections) > 0 for detections in detector.screen(bags[0]).detections] == [False, True]


def test_eval_assigns_statuses_by_bag():
    write_views("data/val")
    for path in Path("data/val").rglob("*.png"):
        path.with_suffix(".txt").write_text("0 0.5 0.5 0.2 0.2" if path.stem == "a_SD" else "")
    Path("data/classes.txt").write_text("Knife\nGun\nScissors")
    run_command(
        "eval", f"checkpoint={FORMAT_1_CHECKPOINT}", "data=yolo", "data.root=data", "novel=false", "output_dir=out"
    )
    statuses = {entry["file"][4:-4]: entry["status"] for entry in load_json("out/predictions.json")}
    assert [statuses[name] for name in ("a_OL", "a_2", "b_OL", "c_OL")] == ["alarm", "clear", "clear", "error"]
    screening = load_json("out/metrics.json")["screening"]
    assert (screening["threat_bags"], screening["benign_bags"]) == (1, 5)
    assert screening["at_thresholds"]["false_alarms"]["rate"] == 2 / 5
    assert read_image("out/roc.png").size


@pytest.mark.parametrize(("views", "voided_by"), [("[OL,SD]", ["views"]), ("[]", [])])
def test_eval_voids_single_view_calibration_for_bags_with_two_views(views, voided_by):
    for view in ("OL", "SD"):
        write_image(Path(f"data/val/a_{view}.png"), read_image(FORMAT_1_IMAGE))
        Path(f"data/val/a_{view}.txt").write_text("0 0.5 0.5 0.2 0.2")
    Path("data/classes.txt").write_text("Knife\nGun\nScissors")
    calibration = Calibration(false_alarm_rate=0.1, confidence=0.95, bags=50, views=1)
    Checkpoint.load(FORMAT_1_CHECKPOINT).model_copy(update={"calibration": calibration}).save(Path("model.pt"))
    metrics = xraydet.evaluate(
        ["checkpoint=model.pt", "data=yolo", "data.root=data", f"views={views}", "plots=false", "novel=false"]
    )
    assert metrics["calibration"]["voided_by"] == voided_by


def test_predict_applies_class_thresholds_and_writes_coco_results():
    image_ids = {"a/007.png": "a/007", "007.png": "007", "7.png": 7, "9.png": "9.png", "9.bmp": "9.bmp"}
    image = read_image(FORMAT_1_IMAGE)
    for name in image_ids:
        write_image(Path("data/val", name), image)
    file_names = dict(enumerate(image_ids))
    write_annotation_file(
        "data/val/labels.json",
        file_names,
        map(build_annotation, file_names),
        enumerate(["Gun", "Knife", "Scissors"]),
        image.shape[:2],
    )
    options = [f"checkpoint={FORMAT_1_CHECKPOINT}", "source=data/val", "draw=false", "coco=true"]
    run_command(
        "predict", *options, "+threshold.knife=0.001", "+threshold.Gun=1", "+threshold.Scissors=1", "output_dir=out"
    )
    results = load_json("out/coco_results.json")
    assert {entry["file_name"]: entry["image_id"] for entry in results} == image_ids
    assert {entry["category_id"] for entry in results} == {1}
    data = ["data=coco", "data.root=data", "plots=false", "difficult=false"]
    for name in ("coco_results", "predictions"):
        run_command("eval", f"predictions=out/{name}.json", *data, f"output_dir={name}")
    boxes = [
        [detection["box"] for entry in load_json(f"{name}/predictions.json") for detection in entry["detections"]]
        for name in ("coco_results", "predictions")
    ]
    np.testing.assert_allclose(*boxes)
    assert "Did you mean 'Knife'" in get_error_message("predict", *options, "+threshold.Knive=0.5")
    stored_thresholds = xraydet.load(FORMAT_1_CHECKPOINT).thresholds
    assert xraydet.load(FORMAT_1_CHECKPOINT, threshold={"gun": 0.9}).thresholds == [
        stored_thresholds[0],
        0.9,
        stored_thresholds[2],
    ]
