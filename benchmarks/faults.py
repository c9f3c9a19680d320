"""Inject faults into real scans that alarm when intact, and count the intact scans that get the status `error`.

python -m benchmarks.faults RUN_DIRECTORY/best.pt

The scans are those of the run's test split. The benchmark fails if a faulty scan is `clear`, or if more than 0.1% of
the intact scans are rejected.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

import xraydet
from benchmarks.fault_injection import CONTROL_NAME, FAULT_INJECTORS
from xraydet.data import DatasetIndex, Split
from xraydet.data.images import read_image
from xraydet.inference.predictor import Predictor
from xraydet.workflows.run_data import resolve_data_config

MAX_REJECTED_FRACTION = 0.001


class IntactResults(NamedTuple):
    """The results of screening a split without injected faults.

    Attributes:
        alarm_boxes: For the path of each image that alarms, the integer xyxy bounding box of all its alarms.
        fault_counts: By cause, the number of images that fail an input check.
        error_counts: The same for the images without an alarm, which get the status `error`.
    """

    alarm_boxes: dict[str, np.ndarray]
    fault_counts: Counter[str]
    error_counts: Counter[str]


def screen_intact_images(predictor: Predictor, split: Split) -> IntactResults:
    results = IntactResults(alarm_boxes={}, fault_counts=Counter(), error_counts=Counter())
    image_paths = map(split.get_image_path, range(len(split)))
    for prediction in predictor.predict_stream(image_paths, min(predictor.thresholds)):
        boxes = prediction.detections.filter_by_score(predictor.thresholds).boxes
        has_alarm = len(boxes) > 0
        if has_alarm:
            bounding_box = np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])
            results.alarm_boxes[str(prediction.source)] = bounding_box.astype(int)
        if prediction.fault:
            results.fault_counts[prediction.fault.cause] += 1
            if not has_alarm:
                results.error_counts[prediction.fault.cause] += 1
    return results


def screen_faulty_images(predictor: Predictor, fault_name: str, alarm_boxes: dict[str, np.ndarray]) -> dict[str, Any]:
    """Inject one fault into each image of `alarm_boxes`, and return a table row with the count of each status."""
    inject_fault = FAULT_INJECTORS[fault_name]
    decisions = []
    with tempfile.TemporaryDirectory() as directory:
        faulty_path = Path(directory, "scan")
        for image_path, alarm_box in alarm_boxes.items():
            faulty_path.write_bytes(inject_fault(read_image(image_path), alarm_box))
            decisions.append(predictor.screen([faulty_path]))
    status_counts = Counter(decision.status for decision in decisions)
    return {
        "Fault": fault_name,
        "alarm": status_counts["alarm"],
        "error": status_counts["error"],
        "clear": status_counts["clear"],
        "Causes": ", ".join(sorted({decision.cause for decision in decisions if decision.cause})),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path, help="a checkpoint in its run directory")
    parser.add_argument("--split", default="test")
    parser.add_argument("--scans", type=int, default=25, dest="image_count", help="number of images for each fault")
    options = parser.parse_args()
    predictor = xraydet.load(options.checkpoint)
    data_config = resolve_data_config({}, frozenset(), options.checkpoint.parent)
    split = DatasetIndex(data_config).get_split(options.split)

    intact = screen_intact_images(predictor, split)
    sampled_paths = np.random.default_rng(0).choice(list(intact.alarm_boxes), options.image_count, replace=False)
    sampled_boxes = {path: intact.alarm_boxes[path] for path in sampled_paths.tolist()}
    rows = [screen_faulty_images(predictor, fault_name, sampled_boxes) for fault_name in FAULT_INJECTORS]

    clear_counts = [row["clear"] for row in rows if row["Fault"] != CONTROL_NAME]
    rejected_count = intact.error_counts.total()
    print(tabulate(rows, "keys", "github"))
    print(f"Clear: {sum(clear_counts)} of {len(clear_counts) * options.image_count} faulty scans.")
    print(f"Rejected: {rejected_count} of {len(split):,} intact scans {dict(intact.error_counts)}.")
    print(f"Failing a check, with or without an alarm: {intact.fault_counts.total()} {dict(intact.fault_counts)}.")
    if any(clear_counts) or rejected_count > MAX_REJECTED_FRACTION * len(split):
        sys.exit("FAILED")


if __name__ == "__main__":
    main()
