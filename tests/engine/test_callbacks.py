"""Users' callbacks, and the train workflow as a Python function."""

import re
import runpy
import shlex
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock, call, patch

import numpy as np
import pytest
import torch

from tests.helpers import (
    REPOSITORY_ROOT,
    get_error_message,
    get_tiny_overrides,
    load_json,
    load_train_config,
    run_command,
    write_file,
)
from xraydet.checkpoint import Checkpoint
from xraydet.engine import CALLBACKS, Callback, signals
from xraydet.errors import UserError
from xraydet.workflows import train
from xraydet.workflows.job import Job

hook_calls = []


@CALLBACKS.register("test_recorder")
class Recorder(Callback):
    """Appends its hook calls to `hook_calls`, and counts steps in its state."""

    def __init__(self):
        self.step_count = torch.tensor(0)

    def before_train(self, trainer):
        hook_calls.append(f"before_train {int(self.step_count)}")

    def before_epoch(self, trainer):
        hook_calls.append(f"before_epoch {trainer.epoch}")

    def after_step(self, trainer):
        self.step_count += 1
        hook_calls.append(f"after_step {trainer.step}")

    def log_scalars(self, trainer, scalars):
        assert {"loss/total", "lr/weights", "speed/data_wait"} <= scalars.keys()
        hook_calls.append(f"log_scalars {trainer.step}")

    def after_validation(self, trainer, metrics):
        assert {"map50", "per_class", "fitness", "is_best"} <= metrics.keys()
        hook_calls.append(f"after_validation {trainer.step}")

    def after_epoch(self, trainer):
        hook_calls.append(f"after_epoch {trainer.epoch}")

    def after_train(self, trainer):
        hook_calls.append(f"after_train {trainer.is_finished}")

    def state_dict(self):
        return {"step_count": self.step_count}

    def load_state_dict(self, state):
        self.step_count = state["step_count"]


@CALLBACKS.register("test_interrupt")
class Interrupter(Callback):
    def __init__(self, *, step: int):
        self.step = step

    def after_step(self, trainer):
        if trainer.step == self.step:
            signals.stop_event.set()


@CALLBACKS.register("test_stop")
class Stopper(Callback):
    def __init__(self, *, hook: str):
        setattr(self, hook, lambda trainer: trainer.request_stop())


@CALLBACKS.register("test_numpy_state")
class NumPyState(Callback):
    def state_dict(self):
        return {"count": 1, "scores": np.zeros(2)}


CALLBACKS.register("test_not_a_callback")(lambda: print)


@pytest.fixture(autouse=True)
def _clear_hook_calls():
    hook_calls.clear()


def run_train_workflow(*overrides):
    Path("run").mkdir(exist_ok=True)
    config = load_train_config(*get_tiny_overrides(), "solver.epochs=1", *overrides)
    return train.train_model(Job(config, Path("run"), frozenset(), time.time()))


def test_hooks_run_in_order_and_state_survives_resume():
    callbacks = "callbacks=[test_recorder,{name:test_interrupt,step:1},test_recorder]"
    with pytest.raises(SystemExit):
        run_command("train", *get_tiny_overrides(), "solver.epochs=1", callbacks, "output_dir=run")
    stored_states = Checkpoint.load("run/last.pt").training["callbacks"]
    assert stored_states["test_recorder"] == stored_states["test_recorder#2"] == {"step_count": 1}
    run_command("train", "resume=run")
    assert hook_calls[::2] == [
        *("before_train 0", "before_epoch 0", "after_step 1", "log_scalars 1", "after_train False"),
        *("before_train 1", "before_epoch 0", "after_step 2", "log_scalars 3", "after_step 3"),
        *("after_validation 3", "after_epoch 1", "after_train True"),
    ]


@pytest.mark.parametrize(("hook", "last_step"), [("before_train", 1), ("after_epoch", 3)])
def test_request_stop_finishes_run_with_validation(hook, last_step, capsys):
    callbacks = f"callbacks=[{{name:test_stop,hook:{hook}}},test_recorder]"
    run_command("train", *get_tiny_overrides(), "validate_every=2", callbacks, "output_dir=run")
    assert [entry for entry in hook_calls if "validation" in entry] == [f"after_validation {last_step}"]
    assert load_json("run/metrics.json")["images"] == 5
    run_command("train", "resume=run")
    log = capsys.readouterr().err
    assert "as a callback requested" in log
    assert "This run finished" in log


def test_unloadable_state_is_refused_when_saving():
    message = get_error_message("train", *get_tiny_overrides(), "callbacks=[test_numpy_state]", "output_dir=run")
    assert "The callback 'test_numpy_state' has state under 'scores' that" in message
    assert not Path("run/last.pt").exists()


def test_callback_of_wrong_type_is_refused():
    message = get_error_message("train", *get_tiny_overrides(), "callbacks=[test_not_a_callback]")
    assert "xraydet.engine.Callback" in message


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("callbacks=[missing]", "Unknown callback 'missing'"),
        ("callbacks=[{name:epoch_checkpoints,period:0}]", "period=0"),
        ("augment.transforms=[missing]", "Unknown transform 'missing'"),
        ("model.neck.name=missing", "Unknown neck 'missing'"),
    ],
)
def test_invalid_spec_is_refused_before_data_is_read(override, expected):
    with patch.object(train, "DatasetIndex", side_effect=AssertionError):
        assert expected in get_error_message("train", *get_tiny_overrides(), override)


def test_epoch_checkpoints_keeps_every_nth_epoch():
    result = run_train_workflow("solver.epochs=2", "callbacks=[{name:epoch_checkpoints,period:2}]")
    assert [path.name for path in Path("run").glob("epoch_*")] == ["epoch_2.pt"]
    torch.testing.assert_close(Checkpoint.load("run/epoch_2.pt").model, Checkpoint.load(result.last_checkpoint).model)


def test_documented_mlflow_logger_continues_its_run_after_resume(monkeypatch):
    page = (REPOSITORY_ROOT / "docs/callbacks.md").read_text("utf-8")
    code, command = re.search(r"```python\n(import mlflow.*?)```\n\n```sh\n(.*?)\n```", page, re.DOTALL).groups()
    mlflow = Mock(spec=["set_experiment", "start_run", "log_metrics", "end_run"])
    mlflow.start_run.return_value.info.run_id = "abc"
    monkeypatch.setitem(sys.modules, "mlflow", mlflow)
    runpy.run_path(str(write_file("mlflow_logger.py", code)))

    run_command("train", *get_tiny_overrides(), "solver.epochs=1", shlex.split(command)[-1], "output_dir=run")
    run_command("train", "resume=run", "solver.epochs=2")
    mlflow.set_experiment.assert_called_with("bags")
    assert mlflow.start_run.call_args_list == [call(run_id=None), call(run_id="abc")]
    assert mlflow.end_run.call_args_list == [call("FINISHED")] * 2
    logged = [(name, entry.kwargs["step"]) for entry in mlflow.log_metrics.call_args_list for name in entry.args[0]]
    assert {("loss/total", 3), ("val/fitness", 3), ("loss/total", 6), ("val/fitness", 6)} <= set(logged)


def test_train_workflow_returns_results_also_for_finished_run():
    result = run_train_workflow("test=true")
    assert result == train.TrainResult(
        metrics=load_json("run/metrics.json"),
        test_metrics=load_json("run/test/metrics.json"),
        best_checkpoint=Path("run/best.pt"),
        last_checkpoint=Path("run/last.pt"),
        output_directory=Path("run"),
    )
    assert run_train_workflow("test=true") == result


@pytest.mark.parametrize("cudnn_benchmark", [False, True])
def test_train_workflow_restores_global_state_after_error(cudnn_benchmark, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", cudnn_benchmark)
    torch.manual_seed(7)
    torch.rand(3)
    rng_state = torch.get_rng_state()
    with patch.object(Recorder, "after_step", side_effect=UserError("failure")), pytest.raises(UserError):
        run_train_workflow("callbacks=[test_recorder]")
    assert hook_calls[-1] == "after_train False"
    assert torch.backends.cudnn.benchmark is cudnn_benchmark
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_engine_package_does_not_import_torch():
    code = (
        "import sys, xraydet.engine.run_directory; from xraydet.engine import Callback; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
