"""Train Ultralytics' YOLO11n from scratch, for ten epochs at 416 pixels.

.venv-peers/bin/python -m benchmarks.reference_run OPIXRAY/quick.yaml outputs/reference

It prints the run's wall time, and its mAP under the `coco` protocol.
"""

import argparse
import time
from pathlib import Path

import torch

from benchmarks.peer_training import SHORT_RUN_OPTIONS, copy_dataset, score_ultralytics, train_ultralytics
from xraydet.threads import get_cpu_count

IMAGE_SIZE = 416


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the YAML file of a YOLO-format dataset")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--threads", type=int, default=get_cpu_count())
    options = parser.parse_args()
    output_directory = options.output_directory.absolute()
    dataset_path = copy_dataset(options.data, output_directory / "data")
    torch.set_num_threads(options.threads)
    peer_options = {"device": "cpu", "imgsz": IMAGE_SIZE, "project": output_directory}

    start_time = time.perf_counter()
    model = train_ultralytics("yolo11n", dataset_path, deterministic=True, iou=0.5, **peer_options, **SHORT_RUN_OPTIONS)
    print(f"{time.perf_counter() - start_time:.0f} s on {options.threads} threads", flush=True)
    metrics = score_ultralytics(model, dataset_path, "val", **peer_options)
    print(f"mAP50 {metrics['map50']:.4f}, mAP50:95 {metrics['map50_95']:.4f}")


if __name__ == "__main__":
    main()
