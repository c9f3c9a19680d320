"""The misses and false alarms in `report.html`."""

import json
import re
from pathlib import Path

import numpy as np

from tests.analysis.report_runs import write_report, write_run
from xraydet.analysis.error_browser import MAX_DETECTIONS_PER_SCAN
from xraydet.data.images import write_image
from xraydet.files import write_json

BOX = [1, 2, 11, 12]


def build_entry(file, *, missed=(), false_alarms=()):
    """Return an image of `errors.json`, from the labels of its misses and the (label, score) of its false alarms."""
    path = Path("scans", Path(file).name).absolute()
    write_image(path, np.zeros((20, 30, 3), np.uint8))
    annotations = [{"label": label, "box": BOX, "missed": True} for label in missed]
    detections = [{"label": label, "score": score, "box": BOX, "error": "background"} for label, score in false_alarms]
    size = {"width": 30, "height": 20}
    return {"file": file, "path": str(path), **size, "annotations": annotations, "detections": detections}


def write_listed_run(name, entries, fold=None):
    write_json(write_run(name, fold, 50) / "errors.json", {"threshold": {}, "images": entries})


def read_browser(**options):
    write_report(**options)
    page = Path("out/report.html").read_text("utf-8")
    return page, json.loads(re.search(r'id="data">(.*?)</script>', page)[1])


def test_browser_embeds_scan_once_for_models_with_other_paths_and_spellings():
    label = "</script><!--<b>"
    write_listed_run("<i>a", [build_entry("test/1.png", missed=[label])])
    write_listed_run("b", [build_entry("images/1.png", missed=[label.upper()])])
    page, data = read_browser()
    (scan,) = data["scans"]
    assert data["classes"] == [label]
    assert [model["boxes"][0]["error"] for model in scan["models"]] == ["miss", "miss"]
    assert page.count("data:image/jpeg") == 1
    assert label not in page
    assert "<i>" not in page


def test_browser_limit_keeps_rare_errors_and_counts_all():
    entries = [build_entry(f"{index}.png", false_alarms=[("a", index / 10)] * 25) for index in range(8)]
    write_listed_run("a", [*entries, build_entry("rare.png", missed=["b"])])
    page, data = read_browser(max_scans=3)
    assert [scan["file"] for scan in data["scans"]] == ["7.png", "rare.png", "6.png"]
    assert [count["count"] for count in data["models"][0]["counts"]] == [200, 1]
    assert data["scans"][0]["models"][0]["omitted"] == 25 - MAX_DETECTIONS_PER_SCAN
    assert "3 of the 9 scans with an error" in page


def test_browser_reports_moved_scans_old_runs_and_other_folds():
    write_listed_run("a", [build_entry("0.png", missed=["a"])], fold=0)
    write_listed_run("b", [build_entry("1.png", missed=["a"])], fold=1)
    write_run("old", 0, 50)
    Path("scans/0.png").unlink()
    page, data = read_browser()
    assert [scan["image"] is None for scan in data["scans"]] == [True, False]
    assert [model is None for model in data["scans"][0]["models"]] == [False, True]
    assert "1 of the 2 selected scans have been moved" in page
    assert "The errors of old are not shown" in page
