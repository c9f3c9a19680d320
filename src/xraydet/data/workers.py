"""How loader workers are started."""

import logging
import multiprocessing
import os
import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.context import BaseContext
from pathlib import Path
from types import ModuleType

import cv2
import torch.distributed as dist

from xraydet.data.transforms import Transform, TransformPipeline
from xraydet.job_signals import block_job_signals, ignore_job_signals

RANK_MAIN_MODULE = "__mp_main__"
"""The main script's name in a process that multiprocessing has started, which proves that it has a main guard."""
PRELOADED_MODULE = "xraydet.data.loader"

log = logging.getLogger(__name__)


def uses_nccl() -> bool:
    """Return whether this process is a rank of a job that communicates through NCCL."""
    return dist.is_initialized() and "nccl" in dist.get_backend_config()


def get_worker_context() -> BaseContext:
    """Return the multiprocessing context for loader workers.

    On Linux they are forked, which is instant and works for every transform. NCCL is not fork-safe, so its ranks have a
    fork server instead, which imports torch once for all of a rank's workers.
    """
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    if not uses_nccl():
        return multiprocessing.get_context("fork")
    _start_fork_server()
    return multiprocessing.get_context("forkserver")


def _start_fork_server() -> None:
    """Start the server with job signals blocked, which it inherits. If it died, its workers would count as dead."""
    from multiprocessing import forkserver, resource_tracker  # the fork server does not exist on Windows

    forkserver.set_forkserver_preload([PRELOADED_MODULE])
    resource_tracker.ensure_running()  # the server would start it, which may reset the signal mask
    with block_job_signals():
        forkserver.ensure_running()


def limit_worker_count(workers: int, pipeline: TransformPipeline) -> int:
    """Return `workers`, or 0 if the workers of an NCCL rank could not import a transform of `pipeline`."""
    names = [name for name, transform in pipeline.transforms if uses_nccl() and not _is_importable(transform)]
    if not workers or not names:
        return workers
    log.warning(
        "Training with workers=0, which may be slow: on several GPUs, loader workers are new processes, and cannot "
        "import the transform '%s'. Define it at the top level of an importable module.",
        names[0],
    )
    return 0


@contextmanager
def hide_main_script(pipeline: TransformPipeline) -> Iterator[None]:
    """Prevent the processes that start in this context from running the main script, unless it defines a transform.

    A worker that is not forked from this process would run it, and without a main guard it would start to train.
    """
    main_module = sys.modules["__main__"]
    pickled_pipeline = pickle.dumps(pipeline)  # has the module name of each class and function
    if not any(name.encode() in pickled_pipeline for name in ("__main__", RANK_MAIN_MODULE)):
        sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module


def initialize_worker(_worker_index: int) -> None:
    """Make OpenCV single-threaded, ignore job signals, and end with the trainer."""
    cv2.setNumThreads(0)
    ignore_job_signals()
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """End this worker once the trainer is dead. DataLoader watches only the direct parent, such as the fork server."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _is_importable(transform: Transform) -> bool:
    """Return whether a new interpreter can unpickle `transform` without running a script that may lack a main guard."""
    try:
        if b"__main__" in pickle.dumps(transform):
            return False
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    module_name = getattr(transform, "__module__", type(transform).__module__)
    path = Path(getattr(sys.modules[module_name], "__file__", None) or "")
    # A plugin whose file name is taken by another module has a name that `import` does not find.
    return module_name == RANK_MAIN_MODULE or module_name.rpartition(".")[2] in (path.stem, path.parent.name)
