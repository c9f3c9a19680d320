"""Check that Ultralytics trains on what `convert` writes, with the same counts, and that `eval` scores its predictions.

make peers
.venv-peers/bin/python -m benchmarks.ultralytics_round_trip OUTPUT_DIR data=opixray data.root=DIR data.limit=64

So short a training detects next to nothing. To check the ids and the coordinates, the labels as Ultralytics loads them
are therefore also saved by its validator, as predictions that must score an mAP50 of 1.
"""

import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

import benchmarks.peers  # noqa: F401  # puts Ultralytics in offline mode
import xraydet

MIN_LABEL_MAP50 = 0.99


def build_label_validator() -> Any:
    """Return a validator class whose predictions are the labels of each batch."""
    from ultralytics.models.yolo.detect import DetectionValidator

    class LabelValidator(DetectionValidator):
        def update_metrics(self, predictions: Any, batch: dict[str, Any]) -> None:
            labels = [self._prepare_batch(index, batch) for index in range(len(predictions))]
            label_predictions = [
                {"bboxes": label["bboxes"], "cls": label["cls"], "conf": torch.full_like(label["cls"], 0.9)}
                for label in labels
            ]
            super().update_metrics(label_predictions, batch)

    return LabelValidator


def main() -> None:
    from ultralytics import YOLO

    parser = ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("data_overrides", nargs="+")
    parser.add_argument("--image-size", type=int, default=160)
    arguments = parser.parse_args()
    directory = arguments.output_directory.absolute()
    summary = xraydet.convert_dataset([*arguments.data_overrides, "format=yolo", f"output_dir={directory}/dataset"])

    options = {"data": f"{directory}/dataset/data.yaml", "project": str(directory), "imgsz": arguments.image_size}
    options |= {"device": "cpu", "workers": 0, "plots": False}
    model = YOLO("yolo11n.yaml")
    model.train(**options, epochs=1, pretrained=False, amp=False)
    rows = []
    for split, loader in (("train", model.trainer.train_loader), ("val", model.trainer.test_loader)):
        labels = loader.dataset.labels
        counts = summary["splits"][split]
        rows.append([f"{split} images", counts["images"], len(labels)])
        rows.append([f"{split} boxes", sum(counts["boxes"].values()), sum(len(label["cls"]) for label in labels)])
    print(tabulate(rows, ["", "xraydet", "Ultralytics"]))

    map50_by_name = {}
    for name, validator in (("trained", None), ("labels", build_label_validator())):
        model.val(validator, **options, name=name, save_json=True, conf=1e-5)
        overrides = [f"predictions={directory}/{name}/predictions.json", "first_category_id=1", "plots=false"]
        metrics = xraydet.evaluate([*arguments.data_overrides, *overrides, f"output_dir={directory}/eval_{name}"])
        map50_by_name[name] = metrics["map50"]
        print(f"{name}: mAP50 {metrics['map50']:.4f}, mAP50:95 {metrics['map50_95']:.4f}")
    if any(count != peer_count for _, count, peer_count in rows) or map50_by_name["labels"] < MIN_LABEL_MAP50:
        sys.exit("Ultralytics read other images or boxes than xraydet wrote.")


if __name__ == "__main__":
    main()
