"""What differs on Windows, simulated."""

import io
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from tests.helpers import FORMAT_1_CHECKPOINT, FORMAT_1_IMAGE, run_command, write_file
from xraydet import cli, files
from xraydet.engine import launch, signals
from xraydet.errors import FileError


def test_write_text_retries_while_the_file_is_open(monkeypatch):
    monkeypatch.setattr(files, "REPLACE_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(files, "REPLACE_RETRY_SECONDS", 0.001)
    path = write_file("result.txt", "old")
    with patch.object(Path, "replace", side_effect=PermissionError(13, "Access is denied")):
        with pytest.raises(FileError, match="another program has it open"):
            files.write_text(path, "new")
        assert path.read_text() == "old"
    replace_path = Path.replace
    errors = [PermissionError(13, "Access is denied")]

    def replace_after_error(source, destination):
        if errors:
            raise errors.pop()
        replace_path(source, destination)

    with patch.object(Path, "replace", replace_after_error):
        files.write_text(path, "new")
    assert path.read_text() == "new"


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "cpu:gloo,cuda:nccl"), (False, "gloo")])
def test_gpu_ranks_use_nccl_only_if_torch_has_it(has_nccl, backend):
    with (
        patch.multiple(torch.cuda, device_count=lambda: 2, current_device=lambda: 0, set_device=lambda _: None),
        patch.object(dist, "is_nccl_available", return_value=has_nccl),
        patch.object(dist, "init_process_group") as init_process_group,
    ):
        launch.init_torchrun_process_group("cuda")
    assert init_process_group.call_args.args == (backend,)


def test_stop_signals_are_deferred_without_sigusr2(monkeypatch):
    monkeypatch.delattr(signal, "SIGUSR2", raising=False)
    requests = []
    with signals.defer_stop_signals(lambda: requests.append("stop")):
        signal.raise_signal(signal.SIGTERM)
    assert requests == ["stop"]


def test_cpu_only_torch_beside_nvidia_driver_gets_a_warning(capsys):
    arguments = ["predict", f"checkpoint={FORMAT_1_CHECKPOINT}", f"source={FORMAT_1_IMAGE}", "draw=false"]
    with patch("torch.backends.cuda.is_built", return_value=False), patch("shutil.which", return_value="nvidia-smi"):
        run_command(*arguments, "device=cpu")
        assert "without CUDA" not in capsys.readouterr().err
        run_command(*arguments)
        assert "without CUDA" in capsys.readouterr().err


def test_main_escapes_text_that_stdout_cannot_encode(monkeypatch):
    output = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output, "cp1252", write_through=True))
    monkeypatch.setattr(sys, "argv", ["xraydet"])
    monkeypatch.setitem(cli.COMMANDS, "train", "刀")
    cli.main()
    assert rb"\u5200" in output.getvalue()
