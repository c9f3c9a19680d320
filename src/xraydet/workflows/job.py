"""One run of one command: its config, output directory, log and plugins."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from xraydet.config.schema import CommandConfig
from xraydet.engine.run_directory import LOG_FILE
from xraydet.workflows.plugins import activate_plugins

log = logging.getLogger("xraydet")


@dataclass(frozen=True)
class Job[Config: CommandConfig]:
    """The argument of a workflow.

    Attributes:
        config: The validated options.
        output_directory: The directory for all results. It exists, and this job holds its lock.
        override_keys: The dotted keys and the groups that the user set explicitly.
        start_time: When the command started, by `time.time()`.
    """

    config: Config
    output_directory: Path
    override_keys: frozenset[str]
    start_time: float

    @contextmanager
    def activate_logging_and_plugins(self, *, is_main_process: bool = True) -> Iterator[None]:
        """Set up logging and import the plugins in this process. Calls may be nested.

        Args:
            is_main_process: Whether this rank writes `log.txt`. The other ranks log only errors.
        """
        log_file = self.output_directory / LOG_FILE if is_main_process else None
        with _configure_logging(log_file), activate_plugins(self.config.plugins):
            yield


@contextmanager
def _configure_logging(log_file: Path | None) -> Iterator[None]:
    """Temporarily add a handler for `log_file`, and one for stderr unless the application has its own handlers."""
    handlers: list[logging.Handler] = [] if log.hasHandlers() else [logging.StreamHandler()]
    open_log_files = [handler.baseFilename for handler in log.handlers if isinstance(handler, logging.FileHandler)]
    if log_file and os.path.abspath(log_file) not in open_log_files:
        file_handler = logging.FileHandler(log_file, encoding="utf-8", errors="backslashreplace", delay=True)
        file_handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        handlers.append(file_handler)
    previous_level = log.level
    if log_file is None:
        log.setLevel(logging.ERROR)
    elif previous_level == logging.NOTSET and not log.isEnabledFor(logging.INFO):
        log.setLevel(logging.INFO)
    for handler in handlers:
        log.addHandler(handler)
    try:
        yield
    finally:
        for handler in handlers:
            log.removeHandler(handler)
            handler.close()
        log.setLevel(previous_level)
