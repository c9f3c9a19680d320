"""Running a function in every rank of a job: in processes that are started here, or in those of torchrun."""

import gc
import importlib
import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

from xraydet.acceleration.runtime import resolve_device
from xraydet.distributed import synchronize_ranks
from xraydet.engine import rank_imports, signals
from xraydet.errors import TrainingInterrupted, UserError
from xraydet.files import open_atomic
from xraydet.job_signals import block_job_signals, ignore_job_signals
from xraydet.threads import get_cpu_count

COLLECTIVE_TIMEOUT = timedelta(hours=1)  # for a rank that hangs; rank 0 may take minutes to write its results
POLL_SECONDS = 0.05
EXIT_GRACE_SECONDS = 0.2


@dataclass(frozen=True)
class _RankArguments:
    device: str
    world_size: int
    directory: Path  # temporary; holds the rendezvous store, the pickled function and each rank's outcome
    stop_event: Any
    save_event: Any
    components: rank_imports.ComponentModules

    @property
    def function_path(self) -> Path:
        return self.directory / "function.pickle"

    def get_outcome_path(self, rank: int) -> Path:
        return self.directory / f"outcome_{rank}.pickle"


def init_torchrun_process_group(device: str) -> None:
    """Join the process group that torchrun's environment variables describe."""
    # If it were imported later, as PyTorch does, it would keep the group alive as a default argument.
    importlib.import_module("torch.distributed.nn")
    _init_process_group(device, int(os.environ.get("LOCAL_RANK", 0)))


def destroy_process_group() -> None:
    """Wait for all ranks and destroy the process group, if there is one.

    No reference to the group may remain: its threads would keep running, and can abort the interpreter at shutdown.
    """
    if dist.is_initialized():
        synchronize_ranks()
        gc.collect()
        dist.destroy_process_group()


def launch[Result](
    function: Callable[[], Result], device: str, devices: int, *, handles_stop_signal: bool = False
) -> Result:
    """Call `function` in each of `devices` ranks. If one rank fails, all are killed, and its error is raised.

    With one device, or under torchrun, it is called in this process. Otherwise the ranks are new processes, which
    import the main script and the modules that have registered components.

    Args:
        function: The work of one rank. With several devices, it and the result of rank 0 must be picklable.
        device: The `device` option.
        devices: The number of ranks.
        handles_stop_signal: Whether signals set the events of `signals` in the ranks, instead of ending them.

    Returns:
        The result of rank 0, or under torchrun that of this rank.
    """
    if dist.is_initialized() and devices not in (1, dist.get_world_size()):
        raise UserError(f"torchrun started {dist.get_world_size()} ranks, not devices={devices}. Omit `devices`.")
    if dist.is_initialized() or devices == 1:
        return function()
    if resolve_device(device).type == "cuda" and devices > torch.cuda.device_count():
        raise UserError(f"devices={devices} needs as many GPUs, and PyTorch sees {torch.cuda.device_count()}.")

    with block_job_signals():  # the first event starts multiprocessing's resource tracker
        stop_event = multiprocessing.get_context("spawn").Event()
        save_event = multiprocessing.get_context("spawn").Event()
    components = rank_imports.get_component_modules()
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,  # Windows deletes no open file
        signals.defer_stop_signals(stop_event.set, save_event.set) if handles_stop_signal else nullcontext(),
    ):
        arguments = _RankArguments(device, devices, Path(directory), stop_event, save_event, components)
        _save_function(function, arguments)
        with block_job_signals():  # a rank imports for seconds before it can ignore them
            context = start_processes(_run_rank, (arguments,), nprocs=devices, join=False)
        try:
            return _wait_for_ranks(context.processes, arguments)
        finally:
            for process in context.processes:
                process.kill()
                process.join()


def _wait_for_ranks(processes: Sequence[BaseProcess], arguments: _RankArguments) -> Any:
    """Return the result of rank 0 once all ranks have succeeded, or raise the first failure.

    `ProcessContext.join` does not serve: it loses the exception's type, ends ranks with SIGTERM, which they ignore, and
    waits on pipes that a dead rank's loader workers keep open.
    """
    results: dict[int, Any] = {}
    while len(results) < len(processes):
        time.sleep(POLL_SECONDS)
        _check_ranks_alive(processes)
        for rank in range(len(processes)):
            outcome_path = arguments.get_outcome_path(rank)
            if rank in results or not outcome_path.exists():
                continue
            results[rank], error = pickle.loads(outcome_path.read_bytes())
            if error is not None:
                # The peers of a killed rank fail too, and may report that before its exit code is available.
                time.sleep(EXIT_GRACE_SECONDS)
                _check_ranks_alive(processes)
                raise error
    return results[0]


def _check_ranks_alive(processes: Sequence[BaseProcess]) -> None:
    for rank, process in enumerate(processes):
        if process.exitcode is None:
            continue
        if process.exitcode < 0:
            signal_name = signal.Signals(-process.exitcode).name
            raise UserError(f"Rank {rank} died ({signal_name}). SIGKILL often means that memory ran out.")
        raise UserError(
            f"Rank {rank} died (exit {process.exitcode}); see its output above. Each rank imports the main script, "
            'so a script must be a file, and must call xraydet under `if __name__ == "__main__":`.'
        )


def _run_rank(rank: int, arguments: _RankArguments) -> None:
    """Run one rank, write its outcome, and wait to be killed, so that no peer fails first on a closed connection."""
    ignore_job_signals()
    signals.stop_event = arguments.stop_event
    signals.save_event = arguments.save_event
    parent_watcher = threading.Thread(target=_exit_with_parent, daemon=True)
    parent_watcher.start()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, get_cpu_count() // arguments.world_size))
    os.environ["LOCAL_WORLD_SIZE"] = str(arguments.world_size)
    outcome = _call_function(rank, arguments)
    with open_atomic(arguments.get_outcome_path(rank)) as file:
        file.write(outcome)
    parent_watcher.join()


def _call_function(rank: int, arguments: _RankArguments) -> bytes:
    """Join the process group, call the function, and return the pickled pair of its result and its error."""
    failure: BaseException | None
    try:
        store = dist.FileStore(str(arguments.directory / "store"), arguments.world_size)
        store.set_timeout(COLLECTIVE_TIMEOUT)
        _init_process_group(arguments.device, rank, store=store, rank=rank, world_size=arguments.world_size)
        rank_imports.import_component_modules(arguments.components)
        result = _load_function(arguments)()
        return pickle.dumps((result if rank == 0 else None, None))
    except UserError as error:
        failure = rank_imports.explain_missing_component(error, arguments.components)
    except TrainingInterrupted as interruption:
        failure = interruption if rank == 0 else None  # the others must not end rank 0 while it saves
    except Exception:
        failure = RuntimeError(f"Rank {rank} failed.\n\n{traceback.format_exc()}")
    return pickle.dumps((None, failure))


def _save_function(function: Callable[[], Any], arguments: _RankArguments) -> None:
    try:
        arguments.function_path.write_bytes(pickle.dumps(function))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(
            f"devices={arguments.world_size} sends the job to new processes, and an object in it cannot be pickled: "
            f"{error}. {rank_imports.IMPORT_REMEDY}"
        ) from None


def _load_function(arguments: _RankArguments) -> Callable[[], Any]:
    try:
        return pickle.loads(arguments.function_path.read_bytes())
    except (AttributeError, ImportError) as error:
        raise UserError(
            f"devices={arguments.world_size} sends the job to new processes, which cannot import an object in it: "
            f"{error}. {rank_imports.IMPORT_REMEDY}"
        ) from None


def _exit_with_parent() -> None:
    """Block until the parent has ended, and exit. torch's parent-death signal is SIGINT, which a rank ignores."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _init_process_group(device: str, local_rank: int, **rendezvous_options: Any) -> None:
    is_cuda = resolve_device(device).type == "cuda"
    if is_cuda:
        if device not in ("auto", "cuda"):
            raise UserError(f"Several ranks cannot share device={device}. Choose GPUs with CUDA_VISIBLE_DEVICES.")
        if local_rank >= torch.cuda.device_count():
            raise UserError(
                f"Local rank {local_rank} has no GPU: PyTorch sees {torch.cuda.device_count()}. Lower --nproc-per-node."
            )
        torch.cuda.set_device(local_rank)
    # Windows has no NCCL. gloo also reduces CUDA tensors, through host memory.
    backend = "cpu:gloo,cuda:nccl" if is_cuda and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT, **rendezvous_options)
