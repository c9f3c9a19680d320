"""Tiny models and datasets, and functions that run commands on them."""

import itertools
import json
import signal
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import xraydet
from xraydet import cli
from xraydet.checkpoint import Checkpoint
from xraydet.config.data import DataConfig
from xraydet.data import DatasetIndex, Split
from xraydet.data.images import read_image
from xraydet.data.split import PackedStrings
from xraydet.data.synthetic_generator import generate_bag
from xraydet.inference.tiling import tile_image
from xraydet.structures import Batch, GroundTruth, Targets, stack_images

REPOSITORY_ROOT = Path(__file__).parents[1]
FORMAT_1_CHECKPOINT = REPOSITORY_ROOT / "tests" / "fixtures" / "format_1.pt"
FORMAT_1_IMAGE = FORMAT_1_CHECKPOINT.with_suffix(".png")

MODEL_OVERRIDES = {
    "yolo": ["model=yolo11_ors", "model.backbone.scale=t"],
    "detr": [
        *("model=rpr_detr", "model/backbone=yolo11", "model.backbone.scale=t", "model.head.layers=2"),
        *("model.head.queries=20", "model.head.denoising=8"),
        *(f"model.{stage}.width=32" for stage in ("encoder", "neck", "head")),
    ],
}
DENSE_MODEL_OVERRIDES = MODEL_OVERRIDES | {"detr": [*MODEL_OVERRIDES["detr"], "model.head.dense_weight=1"]}
"""The DETR has its auxiliary dense head, so that a training step runs all of its loss terms."""
SOLVER_OVERRIDES = {"yolo": ["solver=sgd", "solver.nominal_batch_size=8"], "detr": ["solver=adamw"]}
DATA_OVERRIDES = ["data=synthetic", "data.train=12", "data.val=5", "data.test=4", "data.size=64"]
SHORT_RUN_OVERRIDES = [
    "image_size=64",
    "solver.epochs=2",
    "solver.batch_size=4",
    "solver.warmup_steps=2",
    "solver.warmup_epochs=0",
    "plots=false",
]
TINY_OPTIONS = {"scale": "t", "width": 32, "layers": 2, "queries": 20, "denoising": 8}
TINY_OPTIONS |= {"samples": 16, "train_proposals": 60, "test_proposals": 30}


def shrink_model_spec(spec):
    """Give every component of a resolved model spec those of TINY_OPTIONS that it takes, in place. Return the spec."""
    for component in spec.values():
        if isinstance(component, dict):
            component.update({key: value for key, value in TINY_OPTIONS.items() if key in component})
    if spec["backbone"]["name"] == "resnet":
        spec["backbone"]["width"] = 8
    return spec


def get_tiny_overrides(family="yolo"):
    """Return the overrides of a training run of six steps. Its data is generated under the working directory."""
    return [
        *MODEL_OVERRIDES[family],
        *SOLVER_OVERRIDES[family],
        *DATA_OVERRIDES,
        *SHORT_RUN_OVERRIDES,
        "augment.close_mosaic=1",
        "device=cpu",
    ]


def run_command(*arguments):
    """Run a command in this process."""
    cli.run_cli(*map(str, arguments))


def get_error_message(*arguments):
    """Run a command that must fail, and return its error message."""
    try:
        run_command(*arguments)
    except SystemExit as system_exit:
        message = system_exit.code
    else:
        raise AssertionError("The command succeeded.")
    assert isinstance(message, str)
    assert "Traceback" not in message
    return message


def start_command(*arguments, **options):
    """Start a command in its own process group, with the default SIGINT disposition."""
    command = [sys.executable, "-m", "xraydet", *map(str, arguments)]
    # A background job ignores SIGINT, and its children inherit that. exec resets a handler to the default instead.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True, **options)
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def wait_for_output(process, text):
    """Read the stderr of `process` until it contains `text`."""
    output = ""
    while text not in output:
        line = process.stderr.readline()
        assert line, output
        output += line


def load_json(path):
    return json.loads(Path(path).read_text("utf-8"))


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, "utf-8", newline="")
    return Path(path)


def build_dataset(name, root, **options):
    return DatasetIndex(DataConfig(name=name, root=str(root), **options))


def preprocess_whole_image(image, preprocess, stride):
    (tile,) = tile_image(image, preprocess, stride).tiles
    return tile.preprocessed


def load_threat_scan():
    """Return a scan with two threats that FORMAT_1_CHECKPOINT detects, at `screening_checkpoint`'s 256 pixels."""
    return cv2.resize(read_image(FORMAT_1_IMAGE), (256, 256))


def generate_benign_scans(count, size=128, first_seed=0):
    bags = (generate_bag(np.random.default_rng(seed), size, 1, 0.3) for seed in itertools.count(first_seed))
    return list(itertools.islice((bag.image for bag in bags if not len(bag.labels)), count))


def build_split(image_annotations, classes=("a", "b"), size=(100, 100)):
    """Return a split without files. Each image has a list of rows (x1, y1, x2, y2, label, is_crowd)."""
    table = np.array([row for rows in image_annotations for row in rows], float).reshape(-1, 6)
    return Split(
        name="val",
        class_names=classes,
        root_directory="",
        files=PackedStrings(f"{index:03}.jpg" for index in range(len(image_annotations))),
        image_sizes=np.full((len(image_annotations), 2), size),
        has_threat=np.array([len(rows) > 0 for rows in image_annotations]),
        annotation_offsets=np.cumsum([0, *map(len, image_annotations)]),
        annotations=GroundTruth(table[:, :4].astype(np.float32), table[:, 4].astype(int), table[:, 5].astype(bool)),
        subsets={},
    )


def assert_same_weights(run_directory, expected_directory):
    """Assert that two runs have bit-identical checkpoints, apart from the elapsed time."""
    for name in ("last.pt", "best.pt"):
        actual = Checkpoint.load(Path(run_directory, name))
        expected = Checkpoint.load(Path(expected_directory, name))
        torch.testing.assert_close(actual.model, expected.model, rtol=0, atol=0)
        assert actual.thresholds == expected.thresholds
        if name == "last.pt":
            torch.testing.assert_close(
                actual.training["learner"]["weights"], expected.training["learner"]["weights"], rtol=0, atol=0
            )
            assert actual.training["state"] | {"seconds": 0} == expected.training["state"] | {"seconds": 0}


def assert_detections_close(detections, expected):
    assert detections.labels.tolist() == expected.labels.tolist()
    np.testing.assert_allclose(detections.boxes, expected.boxes, atol=0.01)
    np.testing.assert_allclose(detections.scores, expected.scores, atol=1e-4)


def load_train_config(*overrides):
    return xraydet.load_config(["output_dir=unused", *overrides])


def build_seeded_model(*overrides, num_classes=5):
    config = load_train_config("data=synthetic", *overrides)
    torch.manual_seed(config.seed)
    return xraydet.build_model(config, num_classes)


def make_synthetic_batch(size, count):
    bags = [generate_bag(np.random.default_rng(seed), size, 3, min(0.7, 96 / size)) for seed in range(count)]
    targets = Targets.collate([bag.boxes for bag in bags], [bag.labels for bag in bags])
    return Batch(stack_images([bag.image for bag in bags]), targets)


def read_tensorboard_events(run_directory):
    events = EventAccumulator(str(run_directory))
    events.Reload()
    return events


def randomize_batch_norm(model):
    """Give each BatchNorm random affine parameters and the statistics of one batch; return the model in eval mode."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.uniform_(module.weight, 0.5, 1.5)
            torch.nn.init.normal_(module.bias, std=0.1)
    with torch.no_grad():
        model.train()(make_synthetic_batch(128, 4).images)
    return model.eval()
