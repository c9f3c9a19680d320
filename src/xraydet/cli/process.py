"""Process-wide tuning and console logging, which the library leaves to the application."""

import gc
import logging
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from xraydet.config.compose import Composition
from xraydet.workflows.dispatch import WORKFLOWS, build_command_config, require_data, run_workflow

INFERENCE_COMMANDS = ("eval", "predict", "calibrate", "explain")
KINETO_SILENT_LEVEL = "6"
ONEDNN_CACHE_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
ONEDNN_CACHE_CAPACITY = "8192"
"""oneDNN generates a kernel for each layer and input shape, and by default keeps too few for crops of many shapes."""

log = logging.getLogger(__name__)


def run_tuned_workflow(command: str, composition: Composition, *, keep_failed_run: bool = False) -> Any:
    """Validate `composition`, tune this process for `command`, and return the result of `run_workflow`."""
    start_time = time.time()
    config = build_command_config(command, composition)
    require_data(config)  # Invalid options are reported before torch is imported.
    if command == "profile":
        os.environ.setdefault("KINETO_LOG_LEVEL", KINETO_SILENT_LEVEL)
    for variable in ONEDNN_CACHE_VARIABLES:
        os.environ.setdefault(variable, ONEDNN_CACHE_CAPACITY)
    _import_workflow_without_gc(command)
    if command in INFERENCE_COMMANDS:
        import cv2

        cv2.setNumThreads(0)  # After a resize, OpenCV's idle threads spin on the cores that the network needs.
    with _log_to_stderr():
        if getattr(config, "device", "cpu") != "cpu":
            _warn_about_cpu_only_torch()
        return run_workflow(command, config, start_time=start_time, keep_failed_run=keep_failed_run)


def _warn_about_cpu_only_torch() -> None:
    """PyPI's torch for Windows has no CUDA, so `device=auto` would choose the CPU without notice."""
    import torch

    if not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
        log.warning(
            "This machine has an NVIDIA driver, but torch %s was built without CUDA. To use the GPU, install the build "
            "that https://pytorch.org/get-started/locally/ names. device=cpu hides this warning.",
            torch.__version__,
        )


def _import_workflow_without_gc(command: str) -> None:
    """Importing torch creates a million permanent objects, which the garbage collector would traverse repeatedly."""
    workflow = WORKFLOWS[command]
    if workflow.module_name in sys.modules:
        return
    gc.disable()
    try:
        workflow.import_function()
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    """Print each record once, even if an imported library has added a handler to the root logger."""
    logger = logging.getLogger("xraydet")
    handler = logging.StreamHandler()
    previous_propagate = logger.propagate
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = previous_propagate
