"""Sweeps. `hydra.main` expands them and launches the jobs, and each job composes its config from its overrides."""

import gc
import os
import sys
from argparse import ArgumentParser
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from xraydet.cli.cluster import request_resources_per_job
from xraydet.cli.process import run_tuned_workflow
from xraydet.config.compose import (
    CONFIG_DIRECTORY,
    HYDRA_VERSION_BASE,
    compose_config,
    format_hydra_error,
    register_resolvers,
)
from xraydet.config.overrides import get_override_key, is_spec_key, quote_override
from xraydet.engine.run_directory import CONFIG_FILE, ERROR_FILE
from xraydet.errors import UserError
from xraydet.files import write_text, write_yaml
from xraydet.workflows.dispatch import format_failure, is_under_torchrun

OBJECTIVE_METRIC = "map50_95"
OPTUNA_DEFAULTS = {"direction": "maximize", "max_failure_rate": 1.0}
OPTUNA_RESULTS_FILE = "optimization_results.yaml"
VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"


class JobFailedError(Exception):
    """A job has failed and has printed the cause. Hydra's basic sweeper raises the first one after all jobs end."""

    def __init__(self, sweep_directory: Path, cause: str) -> None:
        super().__init__(sweep_directory, cause)
        self.sweep_directory = sweep_directory
        self.cause = cause

    def __str__(self) -> str:
        return self.cause


@dataclass
class JobRunner:
    """Runs the jobs of `hydra.main`. A cluster launcher pickles it, and runs each job in a copy.

    Attributes:
        command: The name of the command.
        config_dir: The value of `--config-dir`.
        visible_devices: CUDA_VISIBLE_DEVICES in the command's own process.
        sweep_directory: The parent of the jobs' output directories, once a job has started in this process.
        failures: The errors of the jobs that failed in this process.
    """

    command: str
    config_dir: str | None
    visible_devices: str | None = field(default_factory=lambda: os.environ.get(VISIBLE_DEVICES_VARIABLE))
    sweep_directory: Path | None = None
    failures: list[JobFailedError] = field(default_factory=list)

    def run_job(self, hydra_job_config: DictConfig) -> float | None:
        """Run the current job, and return its score for the sweeper, or None if it has no score."""
        hydra_config = HydraConfig.get()
        overrides = [*hydra_config.overrides.task, *hydra_config.overrides.hydra]
        if hydra_config.mode != RunMode.MULTIRUN:
            run_tuned_workflow(self.command, compose_config(self.command, overrides, self.config_dir))
            return None

        has_score = self.command == "train" or (self.command == "eval" and hydra_job_config.split != "test")
        sweeper_name = hydra_config.runtime.choices["hydra/sweeper"]
        if sweeper_name != "basic" and not has_score:
            sys.exit(  # Unlike an Exception, this ends the sweep.
                f"Error: hydra/sweeper={sweeper_name} needs a score to optimize, which only train and eval return. "
                "eval returns none for split=test, since the test split must not select options. Use split=val."
            )
        launcher_name = hydra_config.runtime.choices["hydra/launcher"]
        if launcher_name == "submitit_local" and hydra_config.launcher.gpus_per_node is None:
            self._restore_visible_devices()
        self.sweep_directory = Path(hydra_config.sweep.dir).expanduser()
        output_directory = self.sweep_directory / str(hydra_config.job.num)
        description = " ".join(hydra_config.overrides.task)
        print(f"\nJob {output_directory.name}: {description}", file=sys.stderr)
        try:
            job_overrides = [f"hydra.job.num={hydra_config.job.num}", f"hydra.job.id='{hydra_config.job.id}'"]
            result = self._run_workflow([*overrides, *job_overrides], output_directory)
        except Exception as error:
            cause = format_failure(error)
        else:
            return self._get_score(result) if has_score else None
        finally:
            gc.collect()  # The next job needs this job's memory.
        # Raised outside the `except` block, so that no traceback keeps the failed job's tensors alive.
        _record_failure(output_directory, description, cause)
        self.failures.append(JobFailedError(self.sweep_directory, cause))
        raise self.failures[-1]

    def _restore_visible_devices(self) -> None:
        """Without `gpus_per_node`, submitit's local executor hides all GPUs, and the job would train on the CPU."""
        os.environ.pop(VISIBLE_DEVICES_VARIABLE, None)
        if self.visible_devices is not None:
            os.environ[VISIBLE_DEVICES_VARIABLE] = self.visible_devices

    def _run_workflow(self, overrides: list[str], output_directory: Path) -> Any:
        composition = compose_config(self.command, overrides, self.config_dir)
        values = composition.values | {"output_dir": str(output_directory)}
        return run_tuned_workflow(self.command, replace(composition, values=values), keep_failed_run=True)

    def _get_score(self, result: Any) -> float:
        metrics = result.metrics if self.command == "train" else result
        return float(metrics[OBJECTIVE_METRIC] or 0)


def run_hydra_main(command: str, arguments: list[str], config_dir: str | None, *, is_sweep: bool) -> None:
    """Run `hydra.main` with the command line `arguments`.

    Raises:
        UserError: If Hydra rejects the arguments, or after all jobs have ended if one has failed.
    """
    if is_sweep and is_under_torchrun():
        raise UserError("Under torchrun every rank would run the whole sweep. Use devices=N with --multirun instead.")
    register_resolvers()
    _set_optuna_defaults()
    runner = JobRunner(command, config_dir and os.path.abspath(os.path.expanduser(config_dir)))
    argv = [f"xraydet {command}", *(_adapt_argument(argument, is_sweep=is_sweep) for argument in arguments)]
    try:
        with (
            patch.object(sys, "argv", argv),
            patch.dict(os.environ, HYDRA_FULL_ERROR="1"),  # Hydra then raises errors instead of printing them.
            # One help text of Hydra 1.3 is not a string, which the argparse of Python 3.14 rejects.
            patch.object(ArgumentParser, "_check_help", lambda *_: None, create=True),
            request_resources_per_job(),
        ):
            hydra.main(str(CONFIG_DIRECTORY), command, HYDRA_VERSION_BASE)(runner.run_job)()
    except JobFailedError as failure:
        raise UserError(_format_failed_jobs(failure)) from None
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(format_hydra_error(error)) from None
    except (ValueError, RuntimeError):  # Optuna's errors if no trial completes, or if the last one of a grid fails
        if not runner.failures:
            raise
    else:
        _print_best_trial(runner.sweep_directory)
    if runner.failures:
        raise UserError(_format_failed_jobs(runner.failures[0]))


def _set_optuna_defaults() -> None:
    """If the Optuna sweeper is installed, make it maximize the score and continue after a failed trial.

    A file in `conf/` would hide the plugin's own config instead of extending it.
    """
    Plugins.instance()  # Discovers the plugins, which store their configs.
    store = ConfigStore.instance()
    if "optuna.yaml" in store.list("hydra/sweeper"):
        stored = store.load("hydra/sweeper/optuna.yaml")
        node = OmegaConf.merge(stored.node, OPTUNA_DEFAULTS)
        store.store("optuna", node, group="hydra/sweeper", provider=stored.provider)


def _adapt_argument(argument: str, *, is_sweep: bool) -> str:
    """Quote an override, and add `++` where Hydra may not know the key. The component or reader validates it.

    That holds for the options of components, and in a sweep for those of datasets, because Hydra first composes the
    config without the swept choices.
    """
    key = get_override_key(argument)
    override = quote_override(argument, is_sweep=is_sweep)
    may_be_unknown = is_spec_key(key) or (is_sweep and key.startswith("data."))
    return f"++{override.lstrip('+')}" if may_be_unknown and not argument.startswith("~") else override


def _record_failure(output_directory: Path, description: str, cause: str) -> None:
    """Print `cause`. If the job failed before it wrote its config, write the files by which `report` lists it."""
    print(f"Error in job {output_directory.name}: {cause}", file=sys.stderr)
    if not (output_directory / CONFIG_FILE).exists():
        write_yaml(output_directory / CONFIG_FILE, {"refused": description})
        write_text(output_directory / ERROR_FILE, cause)


def _format_failed_jobs(first_failure: JobFailedError) -> str:
    error_files = first_failure.sweep_directory.glob(f"*/{ERROR_FILE}")
    lines = [
        f"\n  {path.parent}: {path.read_text('utf-8').splitlines()[0]}"
        for path in sorted(error_files, key=lambda path: path.parent.name.zfill(9))
    ]
    details = "".join(lines) or f" {first_failure.cause}"
    return f"Not every job of the sweep finished.{details}"


def _print_best_trial(sweep_directory: Path | None) -> None:
    if sweep_directory is not None and (path := sweep_directory / OPTUNA_RESULTS_FILE).exists():
        print(f"\nThe best trial, from {path}:\n{path.read_text('utf-8')}", file=sys.stderr)
