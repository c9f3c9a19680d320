import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.helpers import (
    DATA_OVERRIDES,
    FORMAT_1_CHECKPOINT,
    FORMAT_1_IMAGE,
    MODEL_OVERRIDES,
    REPOSITORY_ROOT,
    SHORT_RUN_OVERRIDES,
    get_error_message,
    get_tiny_overrides,
    load_json,
    run_command,
    write_file,
)
from xraydet.cli import COMMANDS
from xraydet.files import read_yaml

PROFILE_ARGUMENTS = ("profile", *MODEL_OVERRIDES["yolo"], "image_size=64", "repeats=1")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean 'train'?"),
        ("train", "Choose the data"),
        ("train experiment=dmeo", "Did you mean 'demo'?"),
        ("train experiment=demo solver.epoch=3", "no option 'solver.epoch'. Did you mean 'epochs'?"),
        ("train experiment=demo +solver.epoch=3", "no option 'solver.epoch'"),
        ("train experiment=demo model.head.assigner.topk=3", "Did you mean 'top_k'?"),
        ("train experiment=demo model.haed.nms_iou=0.5", "Did you mean 'head'?"),
        ("train experiment=demo solver.optimizer=adam", "Did you mean 'adamw'?"),
        ("train experiment=demo +data.size2=3", "has no option 'size2'"),
        ("train experiment=demo model.backbone=resnet18", "model/backbone=resnet18"),
        ("train experiment=demo solver.epochs=0", "solver.epochs cannot be 0"),
        ("train experiment=demo image_size=[64]", "image_size"),
        ("train experiment=demo seed=1,2", "--multirun"),
        ("train experiment=demo --config-dir nowhere", "does not exist"),
        ("train experiment=demo --config-dir", "expected one argument"),
        ("eval --multirun hydra/sweeper=optuna split=test min_score=interval(0.1,0.2)", "Use split=val"),
        ("predict --multirun hydra/sweeper=optuna threshold=interval(0.1,0.2)", "needs a score"),
        ("train experiment=demo epochs", "Options are key=value"),
        ("train experiment=demo plugins=absent", "plugin 'absent' cannot be imported"),
        ("train resume=nowhere", "not the directory of a training run"),
        ("predict source=.", "'checkpoint' needs a value"),
        ("eval", "either checkpoint=FILE or predictions=FILE"),
        ("convert format=yolo", "Give either the data"),
        ("convert data=yolo", "'format' needs a value"),
        ("convert run=nowhere format=coco", "not the directory of a training run"),
        ("report runs=nowhere", "There is no run"),
    ],
)
def test_invalid_arguments_exit_without_traceback(arguments, message):
    error_message = get_error_message(*arguments.split())
    assert message in error_message
    assert len(error_message.splitlines()) <= 4
    assert not list(Path().rglob("config.yaml"))


@pytest.mark.parametrize("command", COMMANDS)
def test_help_through_tools_does_not_import_torch(command):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", REPOSITORY_ROOT / f"tools/{command}.py", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert COMMANDS[command] in result.stdout
    assert " torch\n" not in result.stderr


def test_help_lists_config_dir_choices_and_applies_overrides(capsys):
    write_file("mine/solver/gentle.yaml", "defaults: [sgd, _self_]\nlr: 0.00123")
    run_command("train", "--config-dir", "mine", "solver=gentle", "--multirun", "--help")
    text = capsys.readouterr().out
    assert "\nsolver: adamw, gentle, muon, sgd, short\n" in text
    assert "\nmodel/head: rtdetr, yolo11, yolov10, yolov8\n" in text
    assert "lr: 0.00123" in text


@pytest.mark.parametrize("name", ["a=b", "a,b", "安检 数据", "it's (1) [x]", "2024", "null2"])
@pytest.mark.parametrize("flags", [[], ["--multirun"]])
def test_paths_with_special_characters_need_no_quoting(name, flags):
    os.mkdir(name)
    shutil.copy(FORMAT_1_CHECKPOINT, f"{name}/model.pt")
    shutil.copy(FORMAT_1_IMAGE, f"{name}/é 1.PNG")
    run_command("predict", *flags, f"checkpoint={name}/model.pt", f"source={name}", f"output_dir={name} out")
    output_directory = Path(f"{name} out", "0" if flags else "")
    assert [entry["file"] for entry in load_json(output_directory / "predictions.json")] == ["é 1.PNG"]
    assert (output_directory / "images/é 1.PNG").exists()


def test_default_output_directories_differ_within_one_second():
    for _ in range(3):
        run_command("predict", f"checkpoint={FORMAT_1_CHECKPOINT}", f"source={FORMAT_1_IMAGE}")
    assert len(list(Path("outputs/predict").glob("*/predictions.json"))) == 3


def test_sweep_lists_each_failure_and_finishes_other_jobs(capsys):
    message = get_error_message(
        "train", "--multirun", *get_tiny_overrides(), "model.encoder.attention=one,two,se", "output_dir=sweep"
    )
    stderr = capsys.readouterr().err
    for text in (message, stderr):
        assert "attention block 'one'" in text
        assert "attention block 'two'" in text
    assert Path("sweep/2/metrics.json").exists()
    run_command("report", "runs=sweep", "plots=false", "output_dir=report")
    table = Path("report/report.md").read_text()
    assert "| YOLO11t + BRSP + one | 0, 1 failed | n/a" in table
    assert "| YOLO11t + BRSP + SE | 1 |" in table

    # A second sweep may reuse the directories of the failed jobs.
    get_error_message("train", "--multirun", *get_tiny_overrides(), "solver.epochs=0,1", "output_dir=sweep")
    run_command("report", "runs=sweep", "plots=false", "output_dir=second")
    assert Path("second/scores.csv").read_text().count("1 failed") == 1
    assert Path("sweep/1/metrics.json").exists()


def test_sweep_jobs_are_independent_and_support_several_ranks():
    run_command("train", "--multirun", *get_tiny_overrides(), "devices=2,1", "output_dir=sweep")
    run_command("train", *get_tiny_overrides(), "output_dir=alone")
    assert load_json("sweep/1/predictions.json") == load_json("alone/predictions.json")
    assert "2 x CPU" in Path("sweep/0/log.txt").read_text()


def test_sweep_sets_nested_options_and_interpolates_job_number():
    overrides = ["model.head.assigner.top_k=3,5", "+solver.lr_multipliers.backbone=0.1", "name=job${hydra:job.num}"]
    # Each job stores its config and then fails, which saves the time for training.
    get_error_message("train", "-m", *get_tiny_overrides(), *overrides, "plugins=absent", "output_dir=sweep")
    config = read_yaml("sweep/1/config.yaml")
    assert config["model"]["head"]["assigner"] == {"name": "task_aligned", "top_k": 5}
    assert config["solver"]["lr_multipliers"] == {"backbone": 0.1}
    assert config["name"] == "job1"


def test_optuna_sweep_returns_validation_score_of_train():
    overrides = [*get_tiny_overrides(), f"weights={FORMAT_1_CHECKPOINT}", "solver.epochs=1", "output_dir=study"]
    study = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "solver.lr=interval(1e-4,1e-2)"]
    study.append("hydra.sweeper.sampler.seed=5")  # It draws two rates that are far enough apart to score differently.
    run_command("train", "--multirun", *overrides, *study)
    scores = [load_json(f"study/{index}/metrics.json")["map50_95"] for index in range(2)]
    assert read_yaml("study/optimization_results.yaml")["best_value"] == max(scores) > min(scores)


def test_optuna_sweep_continues_after_failed_trial():
    arguments = ["eval", "--multirun", f"checkpoint={FORMAT_1_CHECKPOINT}", *DATA_OVERRIDES, "plots=false"]
    arguments += ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=1"]
    arguments += ["hydra/sweeper/sampler=random", "hydra.sweeper.sampler.seed=0"]  # It draws the last choice first.
    assert "image_size cannot be 1" in get_error_message(*arguments, "image_size=64,1", "output_dir=study")
    assert read_yaml("study/optimization_results.yaml")["best_params"] == {"image_size": 64}
    assert "image_size cannot be 2" in get_error_message(*arguments, "image_size=2,1", "output_dir=all_failed")


@pytest.mark.parametrize(
    ("arguments", "num_classes"),
    [(["data=dvxray"], 15), (["classes=2"], 2), ([f"checkpoint={FORMAT_1_CHECKPOINT}"], 3)],
)
def test_profile_needs_no_dataset(arguments, num_classes):
    run_command(*PROFILE_ARGUMENTS, *arguments, "output_dir=out")
    result = load_json("out/profile.json")
    assert result["settings"]["classes"] == num_classes
    for key in ("params", "params_fused", "gflops"):
        assert sum(stage[key] for stage in result["stages"].values()) == pytest.approx(result[key])
    assert result["params_fused"] * 4 / 1e6 < result["peak_memory_mb"] < 20
    assert result["fps"] == pytest.approx(1000 / result["latency_ms"])


def test_wheel_runs_demo_outside_repository():
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path("dist").absolute()],
        cwd=REPOSITORY_ROOT,
        check=True,
    )
    zipfile.ZipFile(next(Path("dist").iterdir())).extractall("site")
    program = "import xraydet; assert 'site' in xraydet.__file__; from xraydet.cli import main; main()"
    arguments = [
        "train",
        "experiment=demo",
        *SHORT_RUN_OVERRIDES,
        "plots=true",
        "data.train=4",
        "data.val=2",
        "data.test=2",
        "output_dir=run",
    ]
    subprocess.run(
        [sys.executable, "-c", program, *arguments],
        env=os.environ | {"PYTHONPATH": os.path.abspath("site")},
        check=True,
    )
    assert read_yaml("run/config.yaml")["data"]["name"] == "synthetic"
    assert Path("run/detections.png").exists()
