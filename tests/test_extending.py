"""The examples of docs/extending.md, at a tiny size."""

import re
import shlex
from pathlib import Path

import pytest

from tests.data import formats
from tests.helpers import (
    DATA_OVERRIDES,
    REPOSITORY_ROOT,
    SHORT_RUN_OVERRIDES,
    get_error_message,
    load_json,
    run_command,
    start_command,
    write_file,
)
from xraydet.checkpoint import Checkpoint

TINY_OVERRIDES = [*DATA_OVERRIDES, *SHORT_RUN_OVERRIDES, "solver.epochs=1", "model.backbone.scale=t", "test=false"]

RELEASED_ENCODER_EXAMPLE = """
from torch import nn
from xraydet.modeling import ENCODERS, Stage

@ENCODERS.register("dilated")
class Dilated(Stage):
    def __init__(self, inputs, *, dilation: int = 2):
        super().__init__()
        self.conv = nn.Conv2d(inputs[-1].channels, inputs[-1].channels, 3, padding=dilation, dilation=dilation)
        self.shapes = inputs

    def forward(self, maps):
        return [*maps[:-1], maps[-1] + self.conv(maps[-1])]
"""


def run_section(heading, *train_overrides):
    """Write the files of a section into the working directory, and run its commands."""
    page = (REPOSITORY_ROOT / "docs" / "extending.md").read_text("utf-8")
    section = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    for path, content in re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", section, re.DOTALL):
        write_file(path, content)
    for line in re.findall(r"^xraydet (.*)", section, re.MULTILINE):
        arguments = shlex.split(line)
        run_command(*arguments, *([*TINY_OVERRIDES, *train_overrides] if arguments[0] == "train" else []))


def load_weights(run_directory):
    return Checkpoint.load(Path(run_directory, "best.pt")).model


@pytest.fixture(scope="module")
def baseline_weights(tmp_path_factory):
    directory = tmp_path_factory.mktemp("baseline")
    run_command("train", "experiment=demo", *TINY_OVERRIDES, f"data.root={directory}", f"output_dir={directory}/run")
    return load_weights(directory / "run")


@pytest.mark.parametrize(
    ("heading", "run_directory", "key", "shape"),
    [
        ("An attention block", "attention", "attention.neck.blocks.2.conv.weight", (1, 128, 3, 3)),
        ("A neck", "neck", "neck.laterals.2.conv.weight", (96, 128, 1, 1)),
        ("A P2 model", "p2", "head.box.3.2.bias", (64,)),
    ],
)
def test_example_adds_its_parameters(heading, run_directory, key, shape):
    run_section(heading)
    assert load_weights(run_directory)[key].shape == shape


@pytest.mark.parametrize(
    ("heading", "run_directory"), [("A box loss", "loss"), ("An assigner", "assigner"), ("A transform", "transform")]
)
def test_example_changes_trained_weights(heading, run_directory, baseline_weights):
    run_section(heading)
    key = "head.box.0.2.weight"
    assert not load_weights(run_directory)[key].equal(baseline_weights[key])


def test_callback_example_stops_run_once_target_is_reached():
    run_section("A callback", "solver.epochs=2")
    run_section("A callback", "solver.epochs=2", "callbacks=[{name:stop_at_target,map50:0}]", "output_dir=stopped")
    assert Checkpoint.load("callback/last.pt").training["state"]["epoch"] == 2
    assert Checkpoint.load("stopped/last.pt").training["state"]["epoch"] == 1


def test_dataset_reader_example_lists_annotations():
    for index in range(4):
        formats.write_random_image(f"scans/{index}.png")
    write_file("scans/boxes.csv", "0.png,Gun,1,2,30,40\n1.png,gun,1,2,30,40\n")
    run_section("A dataset reader")
    counts = load_json("audit/audit.json")["splits"]["train"]
    assert (counts["images"], counts["benign"], counts["boxes"]) == (2, 1, {"Gun": 1})


def test_encoder_example_of_release_0_1_trains_in_new_process():
    write_file("my_parts.py", RELEASED_ENCODER_EXAMPLE)
    write_file("my_conf/model/encoder/dilated.yaml", "name: dilated\ndilation: 3\n")
    options = ["--config-dir", "my_conf", "plugins=[my_parts]", "experiment=demo", "model/encoder=dilated"]
    process = start_command("train", *options, *TINY_OVERRIDES, "output_dir=mine")
    _, output = process.communicate()
    assert process.returncode == 0, output
    assert load_json("mine/metrics.json")["settings"]["model"]["encoder"] == {"name": "dilated", "dilation": 3}
    assert "add plugins=my_parts" in get_error_message("train", "resume=mine")
