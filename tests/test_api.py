"""The functions of the `xraydet` package."""

import logging
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import xraydet
from tests.helpers import (
    DATA_OVERRIDES,
    FORMAT_1_CHECKPOINT,
    FORMAT_1_IMAGE,
    MODEL_OVERRIDES,
    REPOSITORY_ROOT,
    SHORT_RUN_OVERRIDES,
    generate_benign_scans,
    get_tiny_overrides,
    load_json,
    write_file,
)
from xraydet.cli import COMMANDS
from xraydet.data.images import write_image
from xraydet.errors import TrainingInterrupted
from xraydet.files import read_yaml
from xraydet.workflows.dispatch import WORKFLOWS

CHECKPOINT_OVERRIDE = f"checkpoint={FORMAT_1_CHECKPOINT}"
PREDICT_OVERRIDES = [CHECKPOINT_OVERRIDE, f"source={FORMAT_1_IMAGE}", "draw=false"]


def test_every_command_has_a_workflow():
    assert COMMANDS.keys() == WORKFLOWS.keys()


def test_docs_example_trains_evaluates_and_plots(monkeypatch):
    load_config = xraydet.load_config
    tiny_overrides = [*DATA_OVERRIDES, *SHORT_RUN_OVERRIDES, "solver.epochs=1", "model.backbone.scale=t"]

    def load_tiny_config(overrides, command="train"):
        return load_config([*overrides, *tiny_overrides] if command == "train" else overrides, command)

    monkeypatch.setattr(xraydet, "load_config", load_tiny_config)
    monkeypatch.setenv("MPLBACKEND", "agg")
    page = (REPOSITORY_ROOT / "docs" / "python.md").read_text("utf-8")
    variables = {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), variables)
    assert Path("ap50.png").stat().st_size
    assert variables["metrics"] == load_json(max(Path("outputs/eval").glob("*/metrics.json")))
    result = variables["result"]
    assert result.metrics == load_json(result.output_directory / "metrics.json")
    assert (result.metrics["seed"], result.metrics["settings"]["solver"]["lr"]) == (1, 0.001)


def test_api_leaves_process_state_unchanged():
    script = REPOSITORY_ROOT / "tests" / "process_state.py"
    process = subprocess.run([sys.executable, script, *get_tiny_overrides()], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_commands_return_what_they_write():
    audit = xraydet.audit_dataset([*DATA_OVERRIDES, "output_dir=audit"])
    assert audit["splits"] == load_json("audit/audit.json")["splits"]
    profile = xraydet.profile_model([CHECKPOINT_OVERRIDE, "image_size=64", "repeats=1", "output_dir=profile"])
    assert profile == load_json("profile/profile.json")
    assert xraydet.write_report(["runs=profile", "output_dir=report"]).samefile("report/report.md")
    (picture,) = xraydet.explain_model([CHECKPOINT_OVERRIDE, f"source={FORMAT_1_IMAGE}", "output_dir=explain"])
    assert picture.samefile("explain/images/format_1.png")
    for index, image in enumerate(generate_benign_scans(8)):
        write_image(Path(f"benign/{index}.png"), image)
    calibration = xraydet.calibrate([CHECKPOINT_OVERRIDE, "source=benign", "false_alarm_rate=0.5", "output_dir=out"])
    assert calibration.report == load_json("out/calibration.json")
    assert calibration.calibrated_path.samefile("out/calibrated.pt")


def test_predict_with_unreadable_scan_raises_with_result():
    write_file("corrupt.png", "text")
    with pytest.raises(xraydet.IncompleteResultError, match="1 scan gave no result") as raised:
        xraydet.predict([CHECKPOINT_OVERRIDE, f"source=[{FORMAT_1_IMAGE},corrupt.png]", "draw=false"])
    result = raised.value.result
    assert [entry["status"] for entry in result.predictions] == ["alarm", "error"]
    assert result.summary == load_json(result.output_directory / "summary.json")


def test_evaluate_with_failed_scans_raises_with_metrics():
    metrics = xraydet.evaluate([CHECKPOINT_OVERRIDE, *DATA_OVERRIDES, "plots=false", "output_dir=first"])
    assert metrics["errors"] == 0
    content = torch.load(FORMAT_1_CHECKPOINT, weights_only=True)
    next(iter(content["model"].values())).fill_(torch.nan)
    torch.save(content, "nan.pt")
    with pytest.raises(xraydet.IncompleteResultError, match="5 scans gave no result") as raised:
        xraydet.evaluate(["checkpoint=nan.pt", *DATA_OVERRIDES, "plots=false", "output_dir=second"])
    assert raised.value.result == load_json("second/metrics.json")


def test_reused_config_gets_new_default_output_directory():
    config = xraydet.load_config(PREDICT_OVERRIDES, "predict")
    directories = [xraydet.predict(config).output_directory for _ in range(2)]
    assert directories == [Path(config.output_dir).absolute(), Path(f"{config.output_dir}_2").absolute()]
    continued = xraydet.predict(config.model_copy(update={"output_dir": directories[0]}))
    assert (continued.output_directory, len(continued.predictions)) == (directories[0], 1)


def test_model_copy_updates_count_as_overrides_and_are_validated():
    config = xraydet.load_config([CHECKPOINT_OVERRIDE, "repeats=1"], "profile")
    assert config.get_override_keys() == {"checkpoint", "repeats"}
    assert "image_size" in config.model_copy(update={"image_size": config.image_size}).get_override_keys()
    variant = config.model_copy(update={"solver": config.solver.model_copy(update={"epochs": 3})})
    assert variant.get_override_keys() == {"checkpoint", "repeats", "solver.epochs"}
    profile = xraydet.profile_model(config.model_copy(update={"image_size": np.int64(64), "output_dir": Path("out")}))
    assert profile["settings"]["image_size"] == [64, 64]
    assert read_yaml("out/config.yaml").keys() == type(config).model_fields.keys()
    with pytest.raises(xraydet.UserError, match="repeats cannot be 0"):
        xraydet.profile_model(config.model_copy(update={"repeats": 0}))


def test_resume_config_has_stored_options_and_accepts_mutable_changes():
    stored = xraydet.load_config([*get_tiny_overrides(), "solver.epochs=1", "output_dir=run"])
    xraydet.train(stored)
    config = xraydet.load_config(["resume=run"])
    assert (config.model, config.solver, config.data) == (stored.model, stored.solver, stored.data)
    with pytest.raises(xraydet.UserError, match="was trained with seed=0"):
        xraydet.train(config.model_copy(update={"seed": 1}))
    result = xraydet.train(config.model_copy(update={"solver": config.solver.model_copy(update={"epochs": 2})}))
    assert result.output_directory.samefile("run")
    assert read_yaml("run/config.yaml")["solver"]["epochs"] == 2


def test_build_model_imports_plugins_and_needs_no_dataset():
    write_file(
        "api_test_neck.py",
        "from xraydet.modeling import NECKS\n\n"
        "@NECKS.register('api_test_neck')\n"
        "def build_neck(input_shapes):\n"
        "    return NECKS.build({'name': 'ccfm', 'width': 32}, input_shapes)\n",
    )
    overrides = [*MODEL_OVERRIDES["yolo"], "image_size=64", "model.neck.name=api_test_neck"]
    model = xraydet.build_model(xraydet.load_config([*overrides, "plugins=api_test_neck.py"]), num_classes=3)
    assert isinstance(model, nn.Module)
    assert model.spec.neck == {"name": "api_test_neck"}
    with pytest.raises(xraydet.UserError, match="Did you mean 'nms_iou'"):
        xraydet.build_model([*overrides, "model.head.nms_io=0.5"], num_classes=3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: xraydet.load_config("experiment=demo"), "must be a list of strings"),
        (lambda: xraydet.load_config([], "evaluate"), "Did you mean 'eval'"),
        (lambda: xraydet.load_config(["--help"]), "Cannot parse --help"),
        (lambda: xraydet.load_config(["model.head.nms_iou=0.5,0.6"]), "Ambiguous value"),
        (lambda: xraydet.load_config(["name=${absent}"]), "'absent' not found"),
        (lambda: xraydet.train(xraydet.load_config()), "Choose the data"),
        (lambda: xraydet.evaluate(xraydet.load_config()), 'command="eval"'),
        (lambda: xraydet.predict([*PREDICT_OVERRIDES, f"output_dir={FORMAT_1_IMAGE}/out"]), "Not a directory"),
    ],
)
def test_invalid_input_raises_user_error(call, message):
    with pytest.raises(xraydet.UserError, match=message):
        call()


def test_train_raises_keyboard_interrupt_after_sigint(monkeypatch):
    def interrupt_training(job):
        raise TrainingInterrupted("Saved.")

    monkeypatch.setattr("xraydet.workflows.dispatch.Workflow.import_function", lambda _: interrupt_training)
    with pytest.raises(KeyboardInterrupt, match="Saved"):
        xraydet.train(["experiment=demo"])


def test_log_records_reach_application_handlers_instead_of_stderr(caplog, capsys):
    result = xraydet.predict(PREDICT_OVERRIDES)
    assert caplog.text.count("1 alarm") == 1
    assert (result.output_directory / "log.txt").read_text().count("1 alarm") == 1
    assert "1 alarm" not in capsys.readouterr().err
    assert not logging.getLogger("xraydet").handlers
