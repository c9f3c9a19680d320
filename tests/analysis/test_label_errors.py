import csv
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import xraydet
from tests.evaluation.detections import BOX, DISJOINT_BOX, build_detections
from tests.helpers import (
    FORMAT_1_CHECKPOINT,
    FORMAT_1_IMAGE,
    build_split,
    get_error_message,
    load_json,
    run_command,
    write_file,
)
from xraydet.analysis.contact_sheets import TILE_SIZE, draw_suspect
from xraydet.analysis.label_errors import Suspect, rank_suspects
from xraydet.analysis.label_report import build_label_report, format_suspects_csv
from xraydet.checkpoint import Checkpoint
from xraydet.drawing import GROUND_TRUTH_COLOR
from xraydet.faults import Fault
from xraydet.inference.runner import SplitPredictions

LOOSE_BOX = (5, 5, 40, 40)
# The two threats in FORMAT_1_IMAGE, which has 160 x 160 pixels.
SCISSORS_BOX = (87, 24, 144, 56)
KNIFE_BOX = (45, 64, 68, 108)


@pytest.fixture
def _skip_charts(monkeypatch):
    """Skip the dataset's charts, which are slow and which test_audit.py covers."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


def rank_one_image(annotations, detections):
    ranking = rank_suspects([build_split([annotations])], [SplitPredictions([build_detections(*detections)], {})])
    return [suspect for _, suspect in ranking]


def write_yolo_dataset(annotations_by_file):
    """Write copies of FORMAT_1_IMAGE, with the checkpoint's classes in reverse order."""
    class_names = Checkpoint.load(FORMAT_1_CHECKPOINT).classes[::-1]
    write_file("data/data.yaml", f"train: images/train\nval: images/val\nnames: {class_names}")
    for file, annotations in annotations_by_file.items():
        rows = [
            f"{class_names.index(name)} {(x1 + x2) / 320} {(y1 + y2) / 320} {(x2 - x1) / 160} {(y2 - y1) / 160}"
            for name, (x1, y1, x2, y2) in annotations
        ]
        write_file(f"data/labels/{file}.txt", "\n".join(rows))
        shutil.copy(FORMAT_1_IMAGE, write_file(f"data/images/{file}.png", ""))


@pytest.mark.parametrize(
    ("annotations", "detections", "expected"),
    [
        pytest.param([(*BOX, 0, 0)], [(*BOX, 0, 0.9)], [], id="correct"),
        pytest.param([], [], [], id="benign"),
        pytest.param([(*BOX, 0, 0)], [(*BOX, 1, 0.9)], ["wrong_class"], id="wrong_class"),
        pytest.param([], [(*BOX, 1, 0.9), (11, 11, 31, 31, 0, 0.8)], ["missing_box"], id="one_object_two_classes"),
        pytest.param([(*LOOSE_BOX, 0, 0)], [(*BOX, 0, 0.9)], ["loose_box"], id="loose_box"),
        pytest.param([(*BOX, 0, 0)], [], ["spurious_box"], id="spurious_box"),
        pytest.param([(*BOX, 0, 0), (*BOX, 1, 0)], [(*BOX, 0, 0.9), (*BOX, 1, 0.1)], [], id="overlapping_objects"),
        pytest.param([(0, 0, 100, 100, 0, 1)], [(*BOX, 0, 0.9)], [], id="crowd_region"),
        pytest.param([(80, 80, 160, 160, 0, 0)], [(80, 80, 100, 100, 0, 0.9)], [], id="box_beyond_edge"),
    ],
)
def test_rank_suspects_reports_each_error_once(annotations, detections, expected):
    assert [suspect.kind for suspect in rank_one_image(annotations, detections)] == expected


def test_rank_suspects_orders_kinds_by_evidence():
    annotations = [(*BOX, 0, 0)]
    suspects = rank_one_image(annotations, [(*BOX, 1, 0.8), (*DISJOINT_BOX, 0, 0.4)])
    assert [suspect.kind for suspect in suspects] == ["wrong_class", "missing_box"]
    suspects = rank_one_image(annotations, [(*BOX, 0, 0.1), (*BOX, 1, 0.4), (*DISJOINT_BOX, 0, 0.9)])
    assert [suspect.kind for suspect in suspects] == ["missing_box", "wrong_class"]


def test_rank_suspects_ranks_swapped_classes_first_despite_noisy_detections():
    generator = np.random.default_rng(0)
    true_labels = generator.integers(2, size=200)
    detections = [
        build_detections(
            (*BOX, label, generator.uniform(0.1, 0.9)),
            (*BOX, 1 - label, generator.uniform(0, 0.02)),
            (*DISJOINT_BOX, label, generator.beta(1, 6)),
        )
        for label in true_labels
    ]
    swapped_indices = set(generator.choice(200, 10, replace=False).tolist())
    split = build_split([[(*BOX, label ^ (index in swapped_indices), 0)] for index, label in enumerate(true_labels)])
    top_suspects = [suspect for _, suspect in rank_suspects([split], [SplitPredictions(detections, {})])[:20]]
    assert swapped_indices <= {suspect.image_index for suspect in top_suspects if suspect.kind == "wrong_class"}


def test_label_report_lists_faults_instead_of_spurious_boxes():
    split = build_split([[(*BOX, 0, 0)]] * 3)
    detections = [build_detections(), build_detections(), build_detections((*BOX, 1, 0.9))]
    faults = {0: Fault("color", "Gray."), 1: Fault("non_finite_output", "NaN."), 2: Fault("color", "Gray.")}
    inputs = [split], [SplitPredictions(detections, faults)]
    report = build_label_report(*inputs, rank_suspects(*inputs))
    assert [(suspect["file"], suspect["kind"]) for suspect in report["suspect_labels"]] == [("002.jpg", "wrong_class")]
    ranked_by_file = {fault["file"]: fault["ranked"] for fault in report["ranking"]["faults"]}
    assert ranked_by_file == {"000.jpg": True, "001.jpg": False, "002.jpg": True}
    assert (report["ranking"]["images"], report["ranking"]["annotations"]) == (2, 2)


@pytest.mark.parametrize(
    ("size", "box"),
    [((900, 1200), (600, 400, 640, 430)), ((900, 1200), (1170, 870, 1200, 900)), ((60, 900), (300, 10, 400, 50))],
)
def test_draw_suspect_enlarges_object_and_aligns_box(size, box):
    image = np.full((*size, 3), 255, np.uint8)
    image[box[1] : box[3], box[0] : box[2]] = (0, 0, 255)
    split = build_split([[(*box, 0, 0)]], size=size)
    tile = draw_suspect(image, split, Suspect("spurious_box", 1, 0, 0, build_detections()))
    object_columns = np.flatnonzero((tile == (0, 0, 255)).all(-1).any(0))
    box_columns = np.flatnonzero((tile == GROUND_TRUTH_COLOR).all(-1).any(0))
    assert len(object_columns) > TILE_SIZE / 4
    np.testing.assert_allclose(box_columns[[0, -1]], object_columns[[0, -1]], atol=6)


@pytest.mark.usefixtures("_skip_charts")
def test_audit_with_checkpoint_writes_ranking_and_contact_sheets():
    scissors = ("Scissors", SCISSORS_BOX)
    write_yolo_dataset(
        {
            "train/correct": [scissors, ("Knife", KNIFE_BOX)],
            "train/loose": [scissors, ("Knife", (35, 55, 80, 120))],
            "val/swapped": [scissors, ("Gun", KNIFE_BOX)],
            "val/missing": [scissors],
            "val/corrupt": [scissors],
        }
    )
    write_file("data/images/val/corrupt.png", "not an image")
    run_command("audit", f"checkpoint={FORMAT_1_CHECKPOINT}", "data=yolo", "data.root=data", "output_dir=out")

    report = load_json("out/audit.json")
    suspects = {Path(suspect["file"]).stem: suspect for suspect in report["suspect_labels"][:3]}
    assert {stem: (suspect["kind"], suspect["label"]) for stem, suspect in suspects.items()} == {
        "swapped": ("wrong_class", "Gun"),
        "missing": ("missing_box", None),
        "loose": ("loose_box", "Knife"),
    }
    assert suspects["swapped"]["box"] == list(KNIFE_BOX)
    for suspect in suspects.values():
        assert suspect["suggested_label"] == "Knife"
        assert suspect["suggested_box"] == pytest.approx(KNIFE_BOX, abs=1)
        assert Path(f"out/suspect_{suspect['kind']}.png").is_file()
    (fault,) = report["ranking"]["faults"]
    assert (Path(fault["file"]).name, fault["ranked"]) == ("corrupt.png", False)
    with open("out/suspect_labels.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["file"] for row in rows] == [suspect["file"] for suspect in report["suspect_labels"]]
    assert "memorizes" in Path("out/log.txt").read_text("utf-8")


def test_format_suspects_csv_escapes_formulas():
    split = build_split([[(-2, 10, 30, 30, 0, 0)]], classes=("=1+1", '刀, "b"'))
    inputs = [split], [SplitPredictions([build_detections((0, 10, 30, 30, 1, 0.9))], {})]
    report = build_label_report(*inputs, rank_suspects(*inputs))
    (row,) = csv.DictReader(format_suspects_csv(report["suspect_labels"]).splitlines())
    assert (row["label"], row["suggested_label"], row["x1"]) == ("'=1+1", '刀, "b"', "-2")


@pytest.mark.usefixtures("_skip_charts")
def test_audit_without_data_ranks_requested_split_of_run():
    with tarfile.open(FORMAT_1_CHECKPOINT.with_name("format_1_run.tar.xz")) as archive:
        archive.extractall(filter="data")
    report = xraydet.audit_dataset(["checkpoint=run/best.pt", "data.root=data", "split=val", "output_dir=out"])
    assert report["ranking"]["splits"] == ["val"]
    assert report["ranking"]["images"] == len(Path("run/split/val.txt").read_text("utf-8").splitlines())
    assert "train" in report["splits"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "Choose the data"),
        ([f"checkpoint={FORMAT_1_CHECKPOINT}"], "Choose the data"),
        (["data=yolo", "split=val"], "Add checkpoint=FILE"),
        (["data=yolo", "white_level=4095"], "or set data.white_level"),
        (["data=yolo", "data.limit=0"], "data.limit cannot be 0"),
    ],
)
def test_audit_rejects_invalid_options(arguments, expected):
    assert expected in get_error_message("audit", *arguments, "output_dir=out")
