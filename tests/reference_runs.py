"""Short seeded runs whose losses and detections were recorded with release 0.1.0.

The module uses only the command line, so it can record any checkout:

    PYTHONPATH=CHECKOUT/src python -m tests.reference_runs > tests/fixtures/reference_runs.json
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from xraydet import cli

COMMON_OVERRIDES = [
    *("data=synthetic", "data.train=8", "data.val=3", "data.test=0", "data.size=96", "image_size=96"),
    *("solver.epochs=3", "solver.batch_size=4", "solver.warmup_steps=2", "solver.warmup_epochs=0"),
    *("validate_every=3", "device=cpu", "precision=fp32", "test=false", "plots=false", "seed=0"),
]
SMALL_YOLO = ["model.backbone.scale=t"]
SMALL_DETR = [
    *("model/backbone=yolo11", "model.backbone.scale=t", "model.head.layers=2", "model.head.denoising=8"),
    *(f"model.{stage}.width=32" for stage in ("encoder", "neck", "head")),
]
# Release 0.1.0 has only the first of these options, and behaves as if the others were 0.
FIXED_WINDOWS = [f"augment.{option}=0" for option in ("mined", "balance", "curriculum", "fade_epochs", "jitter_delay")]
RUN_OVERRIDES = {
    "yolo11_ors": [
        *("experiment=yolo11_ors_opixray", *SMALL_YOLO),
        *("solver.lr=0.0001", "solver.nominal_batch_size=8", "augment.close_mosaic=1"),
    ],
    "rpr_detr": ["experiment=rpr_detr_opixray", *SMALL_DETR],
    "yolo11_ors_plus": ["experiment=yolo11_ors_plus", *SMALL_YOLO, "solver.lr=0.0001", *FIXED_WINDOWS],
    "rpr_detr_plus": [
        *("experiment=rpr_detr_plus", *SMALL_DETR, *FIXED_WINDOWS),
        *("solver.lr=0.0001", "model.head.dense_weight=0"),
    ],
}


def record_run(name):
    """Train in the working directory. Return the loss and learning rate curves, and each image's top detections."""
    with patch.object(sys, "argv", ["xraydet", "train", *RUN_OVERRIDES[name], *COMMON_OVERRIDES, f"output_dir={name}"]):
        cli.main()
    events = EventAccumulator(name).Reload()
    tags = [tag for tag in events.Tags()["scalars"] if tag.startswith(("loss/", "lr/"))]
    curves = {tag: [event.value for event in events.Scalars(tag)] for tag in tags}
    entries = json.loads(Path(name, "predictions.json").read_text("utf-8"))
    return {"curves": curves, "detections": [entry["detections"][:3] for entry in entries]}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        print(json.dumps({name: record_run(name) for name in RUN_OVERRIDES}))
