import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.data import formats
from tests.helpers import get_error_message, load_json, run_command, write_file
from xraydet.analysis.report_figures import LOSS_TAG, MAP50_TAG
from xraydet.analysis.runs import find_runs
from xraydet.analysis.training_history import read_training_history

MARKUP_CLASS_NAMES = ["=1+1", "a|b *c*", "50% $x_1$ \\input{y}", "<b>&", "_hidden"]


@pytest.fixture
def dataset():
    formats.write_yolo_roboflow(Path("data"), formats.make_contents(60))
    write_file("data/data.yaml", f"train: train/images\ntest: test/images\nnames: {json.dumps(MARKUP_CLASS_NAMES)}")


def evaluate_at_recall(output_directory, model_name, recall, *overrides):
    """Run `eval` on predictions that match the fraction `recall` of the test annotations. Return mAP50 in percent."""
    results = [
        {
            "image_id": stem,
            "category_id": formats.CLASS_NAMES.index(name),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": 0.9,
        }
        for stem, (split, annotations) in formats.make_contents(60).items()
        if split == "test"
        for name, x1, y1, x2, y2 in annotations
    ]
    path = write_file("predictions.json", json.dumps(results[: round(recall * len(results))]))
    options = [f"predictions={path}", "data=yolo", "data.root=data", "split=test", "first_category_id=0", "plots=false"]
    run_command("eval", *options, f"name={model_name}", f"output_dir={output_directory}", *overrides)
    return 100 * load_json(f"{output_directory}/metrics.json")["map50"]


def read_csv_rows(path):
    return list(csv.DictReader(Path(path).read_text("utf-8").splitlines()))


def test_report_groups_seeds_and_compares_with_baseline(dataset):
    weak_scores = [evaluate_at_recall("runs/0", "weak", 0.4), evaluate_at_recall("runs/1", "weak", 0.5)]
    strong_scores = [evaluate_at_recall("runs/2", "strong", 1), evaluate_at_recall("runs/10", "strong", 0.95)]
    evaluate_at_recall("runs/11", "single", 0.5)
    run_command("report", "runs=runs", "plots=false", "output_dir=out")
    weak, strong, single = read_csv_rows("out/scores.csv")
    assert (weak["Model"], weak["Runs"], weak["Δ mAP50"], strong["Model"]) == ("weak", "2", "", "strong")
    assert float(weak["mAP50"]) == pytest.approx(np.mean(weak_scores))
    assert float(weak["mAP50 deviation"]) == pytest.approx(np.std(weak_scores, ddof=1))
    assert float(strong["Δ mAP50"]) == pytest.approx(np.mean(strong_scores) - np.mean(weak_scores))
    assert 0 < float(strong["Δ mAP50 low"]) < float(strong["Δ mAP50"]) < float(strong["Δ mAP50 high"])
    assert float(single["Δ mAP50 low"]) < 0 < float(single["Δ mAP50 high"])
    assert (strong["Δ mAP50 covers_seeds"], single["Δ mAP50 covers_seeds"]) == ("True", "False")

    run_command("report", "runs=runs/*", "baseline=runs/2", "plots=false", "output_dir=other")
    assert float(read_csv_rows("other/scores.csv")[0]["Δ mAP50"]) == pytest.approx(-float(strong["Δ mAP50"]))


def test_report_escapes_names_in_every_format(dataset):
    evaluate_at_recall("runs/0", "@me", 0.5, "plots=true", "gflops=8", "latency_ms=2", "params=3e6")
    run_command("report", "runs=runs", "output_dir=out")
    (scores,) = read_csv_rows("out/scores.csv")
    assert [float(scores[key]) for key in ("Params (M)", "GFLOPs", "Latency (ms)")] == [3, 8, 2]
    page = Path("out/report.html").read_text("utf-8")
    assert "<th>&lt;b&gt;&amp;</th>" in page
    assert "<b>&" not in page
    assert all(url.startswith(("#", "data:")) for url in re.findall(r'(?:src|href)="([^"]*)', page))
    stems = {"scores", "classes", "errors", "pr_curves", "accuracy_flops", "accuracy_latency"}
    assert (
        {path.stem for path in Path("out").glob("*.pdf")} == {path.stem for path in Path("out").glob("*.png")} == stems
    )
    assert page.count("data:image/png") == len(stems)
    (row,) = read_csv_rows("out/classes.csv")
    assert row["Model"] == "'@me"
    assert {"'=1+1", "a|b *c*"} <= row.keys()
    markdown = Path("out/report.md").read_text("utf-8")
    assert r"| =1+1 | a\|b \*c\* | 50% \$x_1\$ \\input{y} | \<b\>\& | \_hidden |" in markdown
    latex = Path("out/classes.tex").read_text()
    assert r"50\% \$x\_1\$ \textbackslash{}input\{y\} & \textless{}b\textgreater{}\& &" in latex


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("protocol=voc", "different protocols"),
        ("split=val", "different splits"),
        ("data.limit=5", "different images or annotations"),
    ],
)
def test_report_rejects_incomparable_results(dataset, override, message):
    evaluate_at_recall("runs/0", "a", 0.5)
    evaluate_at_recall("runs/1", "b", 0, override)
    assert message in get_error_message("report", "runs=runs")


def test_report_counts_run_and_its_evaluation_as_one_seed(trained):
    run_command("eval", f"checkpoint={trained}/best.pt", "split=test", "plots=false", "output_dir=again")
    run_command("report", f"runs=[{trained},again]", "plots=false", "output_dir=out")
    (evaluation,) = find_runs(["again"])
    assert all(read_training_history(evaluation.training_directory, (MAP50_TAG, LOSS_TAG)).values())
    assert [row["Runs"] for row in read_csv_rows("out/scores.csv")] == ["1"]
