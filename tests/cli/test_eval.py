import json
import shutil
from pathlib import Path

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.data import formats
from tests.data.coco_files import build_annotation, write_annotation_file
from tests.data.formats import CLASS_NAMES, make_contents
from tests.helpers import (
    FORMAT_1_CHECKPOINT,
    FORMAT_1_IMAGE,
    MODEL_OVERRIDES,
    SHORT_RUN_OVERRIDES,
    get_error_message,
    load_json,
    read_tensorboard_events,
    run_command,
    write_file,
)
from xraydet.checkpoint import Checkpoint
from xraydet.data.images import read_image, write_image

DATA_OVERRIDES = ("data=synthetic", "data.train=1", "data.val=24", "data.test=0")
# The subset `novel` would generate the 1,000 scans that FORMAT_1_CHECKPOINT was trained on.
EVAL_OVERRIDES = (*DATA_OVERRIDES, "novel=false")
SCORE_KEYS = ("map50", "map75", "map50_95", "map_medium", "ap50_lost", "precision", "recall", "per_class", "subsets")


def load_scores(output_directory):
    return {key: load_json(Path(output_directory, "metrics.json"))[key] for key in SCORE_KEYS}


def write_perfect_results(get_image_id, get_category_id):
    results = [
        {
            "image_id": get_image_id(name),
            "category_id": get_category_id(label),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": 0.9,
        }
        for name, (split, annotations) in make_contents().items()
        for label, x1, y1, x2, y2 in annotations
        if split == "test"
    ]
    return write_file("results.json", json.dumps(results))


def test_eval_writes_metrics_provenance_and_plots():
    run_command("eval", f"checkpoint={FORMAT_1_CHECKPOINT}", *EVAL_OVERRIDES, "protocol=paper", "output_dir=out")
    metrics = load_json("out/metrics.json")
    assert metrics["map50"] > 0.5
    assert [metrics[key] for key in ("protocol", "split", "images", "image_size", "seed")] == [
        "paper",
        "val",
        24,
        [128, 128],
        0,
    ]
    assert metrics["code_version"].startswith("0.")
    assert list(metrics["subsets"]) == ["small", "overlap", "clutter", "difficult"]
    plot_names = {
        "pr_curve",
        "f1_curve",
        "confusion_matrix",
        "ap_per_class",
        "worst_misses",
        "worst_false_alarms",
        "clutter",
    }
    assert plot_names | {"class_counts"} <= {path.stem for path in Path("out").rglob("*.png")}

    assert (metrics["nms_iou"], metrics["flip_tta"]) == (0.5, False)
    assert 0 < sum(metrics["ap50_lost"].values()) < 1
    assert all(Path(image["path"]).is_file() for image in load_json("out/errors.json")["images"])

    arguments = ("eval", "predictions=out/predictions.json", *EVAL_OVERRIDES, "protocol=paper", "plots=false")
    run_command(*arguments, "params=2.5e6", "gflops=6.5", "latency_ms=3", "output_dir=again")
    assert load_scores("again") == load_scores("out")
    sizes = [load_json("again/metrics.json")[key] for key in ("params_fused", "gflops", "latency_ms")]
    assert sizes == [2_500_000, 6.5, 3]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("predictions=p.json", "params=25"), "not millions"),
        (("predictions=p.json", "flip_tta=true"), "flip_tta needs checkpoint=FILE"),
        (("checkpoint=best.pt", "gflops=6"), "gflops needs predictions=FILE"),
    ],
)
def test_eval_rejects_inapplicable_options(arguments, expected_message):
    assert expected_message in get_error_message("eval", *arguments)


def test_eval_reproduces_validation_metrics_of_training():
    run_command(
        "train",
        *MODEL_OVERRIDES["yolo"],
        f"weights={FORMAT_1_CHECKPOINT}",
        *DATA_OVERRIDES,
        *SHORT_RUN_OVERRIDES,
        "data.train=8",
        "image_size=128",
        "solver=adamw",
        "output_dir=run",
    )
    run_command("eval", "checkpoint=run/best.pt", "plots=false", "output_dir=out")
    assert load_scores("out") == load_scores("run")
    best_epoch = Checkpoint.load("run/last.pt").training["state"]["best_epoch"]
    assert read_tensorboard_events("run").Scalars("val/map50_95")[best_epoch - 1].value == pytest.approx(
        load_scores("out")["map50_95"], abs=1e-7
    )
    assert load_scores("out")["map50_95"] > 0.1
    assert Checkpoint.load("run/best.pt").thresholds == [load_json("run/metrics.json")["threshold"]] * 3


def test_eval_matches_classes_by_name():
    run_command("eval", f"checkpoint={FORMAT_1_CHECKPOINT}", *EVAL_OVERRIDES, "plots=false", "output_dir=plain")
    shutil.copytree(next(Path("outputs/synthetic").iterdir()), "data")
    for path in Path("data/val").glob("*.txt"):
        write_file(path, "".join(f"{2 - int(line[0])}{line[1:]}\n" for line in path.read_text().splitlines()))
    arguments = (
        "eval",
        f"checkpoint={FORMAT_1_CHECKPOINT}",
        "data=yolo",
        "data.root=data",
        "plots=false",
        "novel=false",
    )
    write_file("data/classes.txt", "SCISSORS\ngun\nknife")
    run_command(*arguments, "output_dir=reversed")
    assert load_scores("reversed")["per_class"]["SCISSORS"] == load_scores("plain")["per_class"]["Scissors"]
    write_file("data/classes.txt", "Scissors\nGun\nDagger")
    message = get_error_message(*arguments)
    assert "Knife, Gun, Scissors" in message
    assert "Scissors, Gun, Dagger" in message


def test_noncontiguous_coco_ids_round_trip():
    formats.WRITERS_WITH_SPLITS["coco 2017"](Path("data"), make_contents())
    run_command(
        "train",
        *MODEL_OVERRIDES["detr"],
        *SHORT_RUN_OVERRIDES,
        "data=coco",
        "data.root=data",
        "test=true",
        "output_dir=run",
    )
    results = load_json("run/test/coco_results.json")
    assert {result["image_id"] for result in results} == {1004, 1009, 1014, 1019}
    assert {result["category_id"] for result in results} <= {1, 5, 7, 8, 90}
    path = write_perfect_results(
        lambda name: 1000 + int(name), lambda label: (1, 5, 7, 8, 90)[CLASS_NAMES.index(label)]
    )
    run_command(
        "eval", f"predictions={path}", "data=coco", "data.root=data", "split=test", "plots=false", "output_dir=out"
    )
    assert load_scores("out")["map50_95"] == 1
    for actual, expected in zip(load_json("out/coco_results.json"), load_json(path), strict=True):
        assert actual.items() >= expected.items()


def test_coco_results_of_eval_and_predict_score_like_predictions_file():
    image = read_image(FORMAT_1_IMAGE)
    for stem, variant in enumerate((image, image[::-1], image[:, ::-1]), 1):
        write_image(Path(f"data/{stem}.png"), variant.copy())
    source_options = ["source=data", "draw=false", "coco=true", "threshold=0.01"]
    run_command("predict", f"checkpoint={FORMAT_1_CHECKPOINT}", *source_options, "output_dir=predict")

    # The ids are the stems of other images, and the category ids are not in the order of the model's classes.
    file_names = {1: "2.png", 2: "3.png", 3: "1.png"}
    class_names = ["Scissors", "Gun", "Knife"]
    detections_by_file = {entry["file"]: entry["detections"] for entry in load_json("predict/predictions.json")}
    annotations = []
    for image_id, file_name in file_names.items():
        for detection in detections_by_file[file_name][:2]:
            x1, y1, x2, y2 = map(round, detection["box"])
            bbox = [x1 + 1, y1, x2 - x1, y2 - y1]
            category_id = class_names.index(detection["label"])
            annotations.append(build_annotation(image_id, category_id, bbox, area=bbox[2] * bbox[3], iscrowd=0))
    path = write_annotation_file("data/labels.json", file_names, annotations, enumerate(class_names), image.shape[:2])
    options = ["data=coco", f"data.root={path}", "plots=false", "difficult=false"]
    run_command("eval", "predictions=predict/predictions.json", *options, "output_dir=eval")
    assert load_scores("eval")["map50"] > 0.5
    for directory in ("predict", "eval"):
        run_command("eval", f"predictions={directory}/coco_results.json", *options, f"output_dir={directory}_again")
        assert load_scores(f"{directory}_again") == load_scores("eval")

    ground_truth = COCO(path)
    evaluation = COCOeval(ground_truth, ground_truth.loadRes("eval/coco_results.json"), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(load_scores("eval")["map50_95"])


@pytest.mark.parametrize("image_id_type", [int, str])
def test_eval_of_coco_results_requires_first_category_id(image_id_type):
    formats.write_opixray(Path("data"), make_contents())
    write_file("data/test/test_knife-3.txt", "000009")
    class_order = CLASS_NAMES[::-1]
    path = write_perfect_results(image_id_type, lambda label: class_order.index(label) + 1)
    arguments = ("eval", f"predictions={path}", "data=opixray", "data.root=data", "split=test", "plots=false")
    assert "first_category_id=1" in get_error_message(*arguments)
    assert "It has the category ids [5]" in get_error_message(*arguments, "first_category_id=0")
    assert "The val split has no scan called" in get_error_message(*arguments, "first_category_id=1", "split=val")
    run_command(*arguments, "first_category_id=1", f"classes=[{','.join(class_order)}]", "output_dir=out")
    assert load_scores("out")["map50_95"] == load_scores("out")["subsets"]["OL3"]["map50"] == 1


def test_eval_rejects_predictions_with_missing_images_or_unknown_classes():
    formats.write_opixray(Path("data"), make_contents())
    arguments = ("eval", "predictions=p.json", "data=opixray", "data.root=data", "split=test")
    write_file("p.json", json.dumps([{"file": "000004.jpg", "detections": []}]))
    assert "It lacks 3 scans" in get_error_message(*arguments)
    write_file(
        "p.json",
        json.dumps([{"file": "000004.jpg", "detections": [{"label": "Gun", "score": 1, "box": [0, 0, 1, 1]}]}]),
    )
    assert "p.json: Gun" in get_error_message(*arguments)
    write_file("p.json", json.dumps([{"image_id": 4, "category_id": 1, "score": 93, "bbox": [0, 0, 1, 1]}]))
    assert "At 0.score" in get_error_message(*arguments)


def test_min_score_above_threshold_filters_detections_but_not_alarms():
    data = [*EVAL_OVERRIDES, "plots=false"]
    options = [f"checkpoint={FORMAT_1_CHECKPOINT}", *data, "threshold=0.05"]
    run_command("eval", *options, "output_dir=all")
    run_command("eval", *options, "min_score=0.6", "output_dir=cut")
    run_command("eval", "predictions=all/predictions.json", *data, "output_dir=file")
    run_command("eval", "predictions=all/predictions.json", *data, "min_score=0.6", "output_dir=file_cut")
    metrics = {name: load_json(f"{name}/metrics.json") for name in ("all", "cut", "file", "file_cut")}
    assert [content["settings"]["min_score"] for content in metrics.values()] == [0.001, 0.6, 0, 0.6]
    assert metrics["cut"]["map50"] == metrics["file_cut"]["map50"] < metrics["all"]["map50"] == metrics["file"]["map50"]
    assert metrics["cut"]["screening"]["at_thresholds"] == metrics["all"]["screening"]["at_thresholds"]
    entries, all_entries = (load_json(f"{name}/predictions.json") for name in ("cut", "all"))
    assert min(detection["score"] for entry in entries for detection in entry["detections"]) >= 0.6
    assert [entry["status"] for entry in entries] == [entry["status"] for entry in all_entries]
    assert "threshold needs checkpoint" in get_error_message(
        "eval", "predictions=all/predictions.json", *data, "threshold=0.5"
    )
