"""Reports on cross-validations, on subsets that differ between runs, and on evaluations with other options."""

import numpy as np
import pytest

from tests.analysis.report_runs import build_scores, read_table, write_report, write_run
from tests.helpers import write_file
from xraydet.analysis.intervals import estimate_fold_difference
from xraydet.errors import UserError


def test_report_averages_seeds_then_folds():
    for fold, seed, percent in [(0, 0, 10), (0, 1, 30), (1, 0, 40), (2, 0, 60)]:
        write_run("a", fold, percent, settings={"seed": seed})
    text = write_report()
    assert "| a | 4 | 3 of 3 | 40.0 ± 20.0 |" in text
    assert "| a | 0 | 10 | 2 | 20.0 ± 14.1 |" in text
    assert "30 val scans in 3 folds" in text
    assert "lacks" not in text
    assert float(read_table("classes")[0]["a"]) == pytest.approx(40)


def test_report_compares_only_common_folds():
    for name, fold, percent in [("a", 0, 10), ("a", 1, 50), ("a", 2, 90), ("b", 1, 54), ("b", 0, 12), ("c", 2, 95)]:
        write_run(name, fold, percent)
    text = write_report()
    _, two_folds, one_fold = read_table("scores")
    margin = 12.7062 * np.sqrt(2 * (1 / 2 + 1 / 2))
    assert [float(two_folds[key]) for key in ("Δ mAP50", "Δ mAP50 high")] == pytest.approx([3, 3 + margin], abs=1e-3)
    assert (float(one_fold["Δ mAP50"]), one_fold["Δ mAP50 covers_seeds"]) == (pytest.approx(5), "False")
    assert "b lacks fold 2 of 3" in text
    assert "The Δ of b covers only folds 0, 1." in text
    assert "| b | 2 | n/a | 0 | n/a |" in text


def test_report_gives_no_difference_without_common_fold():
    write_run("a", 0, 10)
    write_run("b", 1, 90)
    assert "b has no fold in common" in write_report()
    assert read_table("scores")[1]["Δ mAP50"] == ""


def test_report_prefers_val_folds_and_compares_on_common_test_split():
    for name, fold, percent in [("a", 0, 10), ("a", 1, 20), ("b", 0, 30), ("b", 1, 50)]:
        test_directory = write_run(name, fold, percent, split="test", split_fingerprint="test")
        (test_directory / "config.yaml").unlink()
        test_directory.rename(write_run(name, fold, 1) / "test")
        test_directory.mkdir()  # keeps the numbering of the runs
    assert "val scans in 2 folds" in write_report()
    assert "All folds are scored on the same test scans." in write_report("test")
    assert float(read_table("scores")[1]["Δ mAP50"]) == pytest.approx(25)


def test_report_takes_fold_of_predictions_from_eval_config():
    for fold in range(3):
        write_run("ours", fold, 50)
        command_config = {"predictions": "a.json", "data": {"name": "yolo", "folds": 3, "fold": fold}}
        write_run("peer", fold, 40 + fold, settings={"data": {}}, command_config=command_config)
    assert "| peer | 3 | 3 of 3 | 41.0 ± 1.0 |" in write_report()


@pytest.mark.parametrize(
    ("fold", "options", "message"),
    [
        (None, {}, "is not a fold"),
        (1, {"data": {"folds": 4}}, "differ in data.folds"),
        (1, {"data": {"split_seed": 1}}, "no fold in common"),
        (0, {"split_fingerprint": "changed"}, "Fold 0 has different scans"),
        (1, {}, "b.jpg is in the val split of both"),
    ],
)
def test_report_rejects_runs_of_different_partitions(fold, options, message):
    write_file(write_run("a", 0, 10) / "split/val.txt", "a.jpg\nb.jpg\n")
    write_file(write_run("a", fold, 10, **options) / "split/val.txt", "b.jpg\nc.jpg\n")
    with pytest.raises(UserError, match=message):
        write_report()


def test_report_describes_subset_that_is_missing_or_differs():
    write_run("old", None, 50)
    write_run("new", None, 50, subsets={"novel": build_scores(30, 7)})
    write_run("new", None, 50, subsets={"novel": build_scores(40, 9)}, settings={"seed": 1})
    write_run("leaky", None, 50, subsets={"novel": build_scores(0, 0) | {"map50": None}})
    text = write_report()
    assert "| novel | n/a | old | 0 | n/a |" in text
    assert "| novel | 7 to 9 | new | 2 | **35.0 ± 7.1** |" in text
    assert "Only 3 of the 4 runs have the subset novel" in text
    assert "novel has different scans in different runs" in text


@pytest.mark.parametrize(
    ("settings", "expected_labels"),
    [
        ({"tiling": False}, ["a (tiling=True)", "a (tiling=False)"]),
        ({"white_level": 1023}, ["a (white_level=None)", "a (white_level=1023)"]),
        ({"min_score": 0.25}, ["a (min_score=0.001)", "a (min_score=0.25)"]),
        ({"flip_tta": True}, ["a (flip_tta=False)", "a (flip_tta=True)"]),
        ({"nms_iou": 0.7}, ["a", "a (head.nms_iou=0.7)"]),
        ({"tiling": True, "white_level": 4095, "min_score": 0.001}, ["a"]),
    ],
)
def test_report_distinguishes_evaluation_options_from_defaults(settings, expected_labels):
    write_run("a", None, 50, data={"white_level": 4095})
    write_run("a", None, 40, data={"white_level": 4095}, settings=settings)
    write_report()
    assert [row["Model"] for row in read_table("scores")] == expected_labels


def test_fold_interval_has_nominal_coverage_for_correlated_folds():
    rng = np.random.default_rng(0)
    correlation = 1 / 5  # what Nadeau and Bengio assume for five folds
    samples = np.sqrt(correlation) * rng.normal(size=(1000, 1)) + np.sqrt(1 - correlation) * rng.normal(size=(1000, 5))
    intervals = [estimate_fold_difference(differences, 5) for differences in samples]
    assert 0.93 <= np.mean([interval.low <= 0 <= interval.high for interval in intervals]) <= 0.97
