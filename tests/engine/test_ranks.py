"""Jobs of several real processes, on gloo."""

import importlib
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
from torch.multiprocessing.spawn import start_processes

from tests.engine.ranks import FINE_TUNING_OVERRIDES, assert_gradients_match_single_process, resolve_schedulers
from tests.helpers import (
    FORMAT_1_CHECKPOINT,
    assert_same_weights,
    get_error_message,
    get_tiny_overrides,
    load_json,
    run_command,
    start_command,
    write_file,
)
from xraydet.checkpoint import Checkpoint
from xraydet.engine.launch import launch
from xraydet.engine.rank_imports import get_component_modules
from xraydet.engine.training_engine import TrainingEngine
from xraydet.errors import UserError
from xraydet.solver import SCHEDULERS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these tests find processes through /proc")

STEP_HOOK_PLUGIN = """
import multiprocessing, os, pathlib, shutil, signal, time, torch
from xraydet.distributed import get_rank
from xraydet.engine.training_engine import TrainingEngine

run_step = TrainingEngine.run_step
def run_hooked_step(engine, batch, step, *arguments):
    for process in (multiprocessing.current_process(), *multiprocessing.active_children()):
        pathlib.Path(f"{{process.pid}}.pid").touch()
    if step == 5 and get_rank() == 0 and os.path.exists("run/last.pt"):
        shutil.copy("run/last.pt", "before_step_5.pt")
    if step == 4 and get_rank() == {rank}:
        {statement}
    return run_step(engine, batch, step, *arguments)
TrainingEngine.run_step = run_hooked_step
"""
THREAD_CHECK_PLUGIN = """
import atexit, os, pathlib

def read_thread_names():
    return "".join(path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm"))

assert "gloo" in read_thread_names()
atexit.register(lambda: "gloo" in read_thread_names() and os._exit(1))
"""


@pytest.fixture(autouse=True)
def _fork_preloaded_ranks():
    """Start this process's ranks from a fork server, which saves each the imports. Subprocesses still spawn theirs."""
    module_names = ["torch._dynamo", "xraydet.workflows.train", "tests.engine.ranks"]
    multiprocessing.set_forkserver_preload([*module_names, *get_component_modules().values()])
    with (
        patch("xraydet.engine.launch.start_processes", partial(start_processes, start_method="forkserver")),
        patch.object(TrainingEngine, "run_step", TrainingEngine.run_step),  # this process imports the hook too
    ):
        yield


def write_hook(statement, rank=1):
    """Return the option that makes `rank` execute `statement` before its fifth step, and all write .pid files."""
    path = write_file(f"hook_{Path.cwd().name}.py", STEP_HOOK_PLUGIN.format(rank=rank, statement=statement))
    return f"plugins={path}"


def list_running_processes():
    """Return the process group of each process, by its id."""
    group_ids = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):  # the process has just ended
            state, _parent_id, group_id, *_ = path.read_text().rpartition(")")[2].split()
            if state != "Z":
                group_ids[int(path.parent.name)] = int(group_id)
    return group_ids


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def test_two_ranks_compute_gradients_of_whole_batch():
    cases = [((3, 1, 2, 0), ()), ((2, 0, 5, 0), FINE_TUNING_OVERRIDES)]
    assert launch(partial(assert_gradients_match_single_process, cases), "cpu", 2) == 0


def test_ranks_import_registered_modules_and_explain_notebook_components(monkeypatch):
    monkeypatch.setattr(SCHEDULERS, "_factories", dict(SCHEDULERS._factories))
    monkeypatch.setattr(SCHEDULERS, "metadata", dict(SCHEDULERS.metadata))
    source = "from xraydet.solver import SCHEDULERS\nSCHEDULERS.register({!r})(lambda progress: 1)"
    monkeypatch.syspath_prepend(write_file("library/my_schedulers.py", source.format("importable")).parent.resolve())
    importlib.import_module("my_schedulers")
    exec(source.format("interactive"), {"__name__": "__main__"})
    with pytest.raises(UserError, match=r"scheduler 'interactive' is registered in __main__.*devices=1"):
        launch(partial(resolve_schedulers, "importable", "interactive"), "cpu", 2)


def test_launch_rejects_unpicklable_function():
    with pytest.raises(UserError, match=r"devices=2 .* cannot be pickled"):
        launch(lambda: None, "cpu", 2)


def test_two_ranks_stop_and_resume_exactly():
    hook = write_hook("os.killpg(0, signal.SIGTERM); time.sleep(1)")
    options = ["workers=1", "solver.epochs=3", "devices=2", "output_dir=run"]
    process = start_command("train", *get_tiny_overrides(), hook, *options)
    output = process.communicate(timeout=120)[1]
    assert (process.returncode, "Traceback" in output) == (143, False), output
    assert Checkpoint.load("run/last.pt").training["state"]["epoch"] < 3
    write_file("nothing.py", "")
    run_command("train", "resume=run", "plugins=nothing.py")
    run_command("train", *get_tiny_overrides(), "solver.epochs=3", "devices=2")
    (uninterrupted_directory,) = Path("outputs/train").iterdir()
    assert_same_weights("run", uninterrupted_directory)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "Rank 1 died (SIGKILL)"),
        ("raise ValueError('only on this rank')", "ValueError: only on this rank"),
        ("next(engine.model.parameters()).data.fill_(torch.nan)", "At step 5 the loss term"),
    ],
    ids=["killed", "error", "nan"],
)
def test_rank_failure_ends_job_with_its_error(statement, message):
    with pytest.raises((SystemExit, RuntimeError), match=re.escape(message)):
        run_command("train", *get_tiny_overrides(), write_hook(statement), "workers=1", "devices=2", "output_dir=run")
    assert message in Path("run/error.txt").read_text()
    process_ids = {int(path.stem) for path in Path().glob("*.pid")}
    assert len(process_ids) == 4  # two ranks and their loader workers
    wait_until(lambda: process_ids.isdisjoint(list_running_processes()))


def test_ranks_exit_when_parent_is_killed():
    code = """
import functools, os
from xraydet.engine.launch import launch
statement = f"import os, time; os.kill({os.getpid()}, 9); time.sleep(600)"
launch(functools.partial(exec, statement), "cpu", 2)
"""
    process = subprocess.Popen([sys.executable, "-c", code], start_new_session=True)
    assert process.wait(timeout=120) == -signal.SIGKILL
    wait_until(lambda: process.pid not in list_running_processes().values())


@pytest.fixture
def requeued_checkpoints(monkeypatch):
    """Sets the handlers of a submitit job. A requeue appends the current last.pt to the returned list, and exits."""
    checkpoints = []

    def requeue_job(*_arguments):
        checkpoints.append(Checkpoint.load("run/last.pt"))
        sys.exit("requeued")

    monkeypatch.setenv("SUBMITIT_FOLDER", "submitit")
    handlers = {signal.SIGTERM: lambda *_: None, signal.SIGUSR2: requeue_job}
    previous_handlers = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    yield checkpoints
    for signal_number, handler in previous_handlers.items():
        signal.signal(signal_number, handler)


def train_with_job_signal(signal_name):
    """Train in two ranks. At step 4, send a signal to them and to this process, as Slurm does to a whole job."""
    process_ids = f"[{os.getpid()}, *(int(path.stem) for path in pathlib.Path().glob('*.pid'))]"
    hook = write_hook(f"[os.kill(pid, signal.{signal_name}) for pid in {process_ids}]; time.sleep(0.5)")
    run_command("train", *get_tiny_overrides(), hook, "workers=0", "devices=2", "output_dir=run")


def test_requeue_signal_saves_ranks_before_the_requeue(requeued_checkpoints):
    with pytest.raises(SystemExit, match="requeued"):
        train_with_job_signal("SIGUSR2")
    (checkpoint,) = requeued_checkpoints
    assert checkpoint.training["state"]["position"] == 2


def test_preemption_signal_saves_ranks_and_continues(requeued_checkpoints):
    train_with_job_signal("SIGTERM")
    assert not requeued_checkpoints
    assert Checkpoint.load("before_step_5.pt").training["state"]["position"] == 2
    assert Checkpoint.load("run/last.pt").training["state"]["epoch"] == 2


@pytest.mark.parametrize(("image_count", "devices"), [(21, 4), (1, 2)])
def test_eval_metrics_are_independent_of_rank_count(image_count, devices):
    arguments = (
        "eval",
        f"checkpoint={FORMAT_1_CHECKPOINT}",
        "data=synthetic",
        "data.train=1",
        f"data.val={image_count}",
        "data.test=0",
        "plots=false",
    )
    run_command(*arguments, "device=cpu", "output_dir=one")
    run_command(*arguments, "device=cpu", f"devices={devices}", "output_dir=several")
    assert load_json("several/metrics.json") == load_json("one/metrics.json")
    assert load_json("one/metrics.json")["map50"] > 0.2
    assert len(load_json("several/predictions.json")) == image_count


def test_train_rejects_batch_size_not_divisible_by_ranks():
    assert "must divide among 3 ranks" in get_error_message("train", *get_tiny_overrides(), "devices=3")


def test_two_torchrun_nodes_train_and_evaluate():
    write_file("threads.py", THREAD_CHECK_PLUGIN)

    def run_on_two_nodes(*arguments):
        arguments += ("plugins=threads.py",)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        torchrun = (
            f"-m torch.distributed.run --nnodes=2 --nproc-per-node=1 --master-addr=127.0.0.1 --master-port={port}"
        )
        nodes = [
            subprocess.Popen([sys.executable, *torchrun.split(), f"--node-rank={node}", "-m", "xraydet", *arguments])
            for node in (0, 1)
        ]
        assert [node.wait(timeout=180) for node in nodes] == [0, 0]

    run_on_two_nodes("train", *get_tiny_overrides())
    (run_directory,) = Path("outputs/train").iterdir()
    assert "2 x CPU" in (run_directory / "log.txt").read_text()
    run_on_two_nodes("eval", f"checkpoint={run_directory}/best.pt", "device=cpu", "output_dir=scored")
    assert load_json("scored/predictions.json") == load_json(run_directory / "predictions.json")


def test_requeued_submitit_job_resumes_automatically_and_sees_the_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    write_devices = "pathlib.Path('devices').write_text(os.environ['CUDA_VISIBLE_DEVICES'])"
    hook = write_hook(f"os.path.exists('devices') or ({write_devices}, signal.raise_signal(signal.SIGUSR2))", rank=0)
    run_command("train", "--multirun", *get_tiny_overrides(), "cluster=local", hook, "output_dir=sweep")
    assert Path("devices").read_text() == "3,5"
    assert "Resuming after step" in Path("sweep/0/log.txt").read_text()
    run_command("train", *get_tiny_overrides(), "output_dir=uninterrupted")
    assert_same_weights("sweep/0", "uninterrupted")
