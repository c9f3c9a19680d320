"""Run directories with chosen scores, and reports on them."""

import csv
from pathlib import Path

from tests.evaluation.detections import BOX, build_detections
from tests.helpers import build_split
from xraydet.analysis.report import write_report_files
from xraydet.analysis.runs import find_runs
from xraydet.config.report import ReportConfig
from xraydet.evaluation.matching import match_detections
from xraydet.files import write_json, write_yaml


def build_scores(percent, image_count=10):
    scores = dict.fromkeys(("map50", "map50_95", "precision", "recall"), percent / 100)
    return scores | {"images": image_count, "per_class": {"a": {"ap50": percent / 100, "boxes": image_count}}}


def write_run(name, fold, percent, *, data=None, settings=None, command_config=None, **metrics):
    """Write the files of a finished run, and return its directory. `fold` is one of three, or None."""
    directory = Path("runs", str(len(list(Path("runs").glob("*")))))
    data_options = {"name": "yolo", "folds": None if fold is None else 3, "fold": fold or 0} | (data or {})
    config = {"name": name, "seed": 0, "model": {}, "solver": {}, "data": data_options} | (settings or {})
    write_yaml(directory / "config.yaml", command_config or config)
    defaults = {"split": "val", "split_fingerprint": f"fold {fold}", "protocol": "coco", "subsets": {}}
    write_json(directory / "metrics.json", build_scores(percent) | defaults | {"settings": config} | metrics)
    matches = match_detections(build_split([[(*BOX, 0, 0)]]), [build_detections((*BOX, 0, 0.9))], "coco")
    matches.save(directory / "matches.npz")
    return directory


def write_report(split=None, **options):
    defaults = {"output_dir": "out", "plugins": [], "runs": "runs", "baseline": None, "resamples": 100, "plots": False}
    write_report_files(find_runs(["runs"]), Path("out"), ReportConfig(split=split, **defaults | options))
    return Path("out/report.md").read_text("utf-8")


def read_table(name):
    return list(csv.DictReader(Path(f"out/{name}.csv").read_text("utf-8").splitlines()))
