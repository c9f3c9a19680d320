"""The table of workflows, and the steps that all of them share: validation, the output directory and the ranks."""

import importlib
import logging
import os
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from xraydet.config import schema
from xraydet.config.base import validate_config
from xraydet.config.compose import Composition
from xraydet.config.convert import ConvertConfig
from xraydet.config.data import DataConfig
from xraydet.config.report import ReportConfig
from xraydet.config.schema import CommandConfig
from xraydet.engine.run_directory import holds_predict_journal, lock_run_directory
from xraydet.errors import UserError, format_suggestions
from xraydet.workflows.job import Job
from xraydet.workflows.resume import find_resumed_config

log = logging.getLogger(__name__)


class Workflow(NamedTuple):
    """The implementation of a command. It is named and not imported, so that validation does not wait for torch."""

    config_class: type[CommandConfig]
    module_name: str
    function_name: str
    check_name: str | None = None

    def import_function(self) -> Callable[[Job[Any]], Any]:
        """Return the function that takes a `Job` and returns the command's result."""
        return getattr(importlib.import_module(self.module_name), self.function_name)

    def check_config(self, config: CommandConfig, override_keys: frozenset[str]) -> None:
        """Call the function `check_name`, if any, which rejects a config before the output directory is created."""
        if self.check_name:
            getattr(importlib.import_module(self.module_name), self.check_name)(config, override_keys)


WORKFLOWS = {
    "train": Workflow(schema.TrainConfig, "xraydet.workflows.train", "train_model"),
    "eval": Workflow(schema.EvalConfig, "xraydet.workflows.evaluate", "evaluate_model"),
    "predict": Workflow(schema.PredictConfig, "xraydet.workflows.predict", "predict_sources"),
    "calibrate": Workflow(schema.CalibrateConfig, "xraydet.workflows.calibrate", "calibrate_model"),
    "export": Workflow(schema.ExportConfig, "xraydet.workflows.export", "export_model"),
    "audit": Workflow(schema.AuditConfig, "xraydet.workflows.audit", "audit_dataset"),
    "convert": Workflow(ConvertConfig, "xraydet.workflows.convert", "convert_dataset", "check_output_directory"),
    "profile": Workflow(schema.ProfileConfig, "xraydet.workflows.profile", "profile_model"),
    "explain": Workflow(schema.ExplainConfig, "xraydet.workflows.explain", "explain_model"),
    "report": Workflow(ReportConfig, "xraydet.workflows.report", "write_report"),
}
DISTRIBUTED_COMMANDS = ("train", "eval")


def require_command(command: str) -> None:
    """Raise UserError, with a suggestion, unless `command` is a key of `WORKFLOWS`."""
    if command not in WORKFLOWS:
        raise UserError(f"There is no command '{command}'. {format_suggestions(command, WORKFLOWS)}")


def is_under_torchrun() -> bool:
    """Return whether torchrun, or a launcher with the same variables, started this process."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def build_command_config(command: str, composition: Composition) -> CommandConfig:
    """Validate `composition`. With `resume`, the result has the options of the stored run."""
    config = validate_config(WORKFLOWS[command].config_class, composition.values)
    if type(config) is schema.TrainConfig:
        resumed_config = find_resumed_config(config, composition.override_keys)
        if resumed_config is not None:
            config = resumed_config.model_copy(update={"resume": config.resume})
    config.record_override_keys(composition.override_keys, composition.generated_output_dir)
    return config


def revalidate_config(command: str, config: CommandConfig) -> Any:
    """Return a validated copy of `config`, which must be for `command`. `model_copy` does not validate its updates."""
    config_class = WORKFLOWS[command].config_class
    if type(config) is not config_class:
        raise UserError(
            f"Expected {config_class.__name__}, not {type(config).__name__}. "
            f'Create it with load_config(overrides, command="{command}").'
        )
    return validate_config(config_class, config.to_dict())


def run_workflow(
    command: str, config: CommandConfig, *, start_time: float | None = None, keep_failed_run: bool = False
) -> Any:
    """Run `command` in its output directory, and return its result.

    Args:
        command: A key of `WORKFLOWS`.
        config: Its options.
        start_time: When `solver.max_minutes` starts to count, by `time.time()`. By default, now.
        keep_failed_run: Record a failure in the output directory even if the job has written no result.

    Raises:
        UserError: For invalid options or input, and in place of an OSError.
    """
    start_time = start_time or time.time()
    override_keys = config.get_override_keys()
    if config.has_generated_output_dir():  # Each run of one config gets its own directory.
        config = config.model_copy(update={"output_dir": _find_unused_path(config.output_dir)})
    config = revalidate_config(command, config)
    resumed_config = find_resumed_config(config, override_keys) if type(config) is schema.TrainConfig else None
    config = resumed_config or config
    require_data(config)

    run_job = WORKFLOWS[command].import_function()
    try:
        WORKFLOWS[command].check_config(config, override_keys)
        with ExitStack() as stack:
            is_main, broadcast = stack.enter_context(_join_ranks(command, config))
            job = Job(config, Path(broadcast(config.output_dir)).expanduser(), override_keys, start_time)
            if is_main:
                continues_journal = command == "predict" and holds_predict_journal(job.output_directory)
                lock = lock_run_directory(
                    job.output_directory,
                    config.to_dict(),
                    is_resuming=resumed_config is not None or continues_journal,
                    keep_failed_run=keep_failed_run,
                    format_error=format_failure,
                )
                stack.enter_context(lock)
            broadcast(None)  # The other ranks wait until the main rank holds the lock.
            stack.enter_context(job.activate_logging_and_plugins(is_main_process=is_main))
            result = run_job(job)
            log.info("Results are in %s", job.output_directory)
    except OSError as error:
        raise UserError(str(error)) from error
    return result


def require_data(config: CommandConfig) -> None:
    """Raise UserError if `config` is for `train` or `audit`, and selects no dataset."""
    if not isinstance(data_config := getattr(config, "data", None), DataConfig) or data_config.name:
        return
    example = "data=yolo data.root=..."
    if isinstance(config, schema.TrainConfig):
        example = f"experiment=demo, or {example}"
    raise UserError(f"Choose the data, as in {example} --help lists the choices.")


def format_failure(error: Exception) -> str:
    """Return the content of `error.txt`: the message, and for an unexpected error also the traceback."""
    if isinstance(error, UserError | OSError):
        return str(error)
    return f"{type(error).__name__}: {error}\n\n{''.join(traceback.format_exception(error))}"


def _find_unused_path(path: str) -> str:
    """Return the first of `path`, `path_2`, `path_3`, ... that does not exist."""
    candidates = (path if index == 1 else f"{path}_{index}" for index in count(1))
    return next(candidate for candidate in candidates if not os.path.exists(os.path.expanduser(candidate)))


@contextmanager
def _join_ranks(command: str, config: Any) -> Iterator[tuple[bool, Callable[[Any], Any]]]:
    """Join torchrun's process group if the command is distributed. A group that the caller created is kept.

    Yields:
        Whether this is the main rank, and a function that returns the main rank's argument on every rank.
    """
    if command not in DISTRIBUTED_COMMANDS:
        yield True, lambda value: value
        return
    import torch.distributed as dist

    from xraydet.distributed import all_gather_object, is_main_process
    from xraydet.engine.launch import destroy_process_group, init_torchrun_process_group

    owns_process_group = is_under_torchrun() and not dist.is_initialized()
    if owns_process_group:
        init_torchrun_process_group(config.device)
    yield is_main_process(), lambda value: all_gather_object(value)[0]
    if owns_process_group:  # Not after a failure: it is a collective call, which the other ranks may never reach.
        destroy_process_group()
