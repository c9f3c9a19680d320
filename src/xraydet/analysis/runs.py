"""Finding and reading the run directories of `train`, `eval` and `profile`."""

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xraydet.analysis.folds import Fold, get_fold
from xraydet.analysis.results import METRICS_FILE
from xraydet.engine.run_directory import CONFIG_FILE, ERROR_FILE
from xraydet.errors import FileError, UserError
from xraydet.files import read_json, read_lines, read_yaml
from xraydet.migrations import migrate_run_config

PROFILE_FILE = "profile.json"


@dataclass
class Run:
    """One run of `train`, `eval` or `profile`.

    Attributes:
        directory: Its output directory.
        config: The stored config of its model, with the options that were added since the run filled in.
        result_directories: For each split that was scored, the directory that has its `metrics.json`.
        failure: `failed: <first line of the error>` or `unfinished`. None if the run finished.
        profile: The content of `profile.json`, for a run of `profile`.
        fold: The fold of a finished run that is part of a cross-validation.
        dataset_name: The `data.name` of the scans that a finished run was scored on.
        training_directory: The directory of the run that trained a finished run's model, if it is known.
    """

    directory: Path
    config: dict[str, Any]
    result_directories: dict[str, Path] = field(default_factory=dict)
    failure: str | None = None
    profile: dict[str, Any] | None = None
    fold: Fold | None = None
    dataset_name: str | None = None
    training_directory: Path | None = None


def find_runs(patterns: Sequence[str]) -> list[Run]:
    """Return the runs in or below the directories or glob `patterns`, without duplicates.

    Runs are in the order of `patterns`, and then in natural order, so the jobs of a sweep are sorted by job number.

    Raises:
        UserError: If a pattern matches no run.
    """
    runs_by_directory: dict[Path, Run] = {}
    for pattern in patterns:
        path = Path(pattern).expanduser()
        roots = [path] if path.exists() else sorted(map(Path, glob.glob(str(path))), key=_get_natural_sort_key)
        config_paths = [file for root in roots for file in sorted(root.rglob(CONFIG_FILE), key=_get_natural_sort_key)]
        runs = list(filter(None, (_read_run(config_path.parent) for config_path in config_paths)))
        if not runs:
            raise UserError(f"There is no run of train, eval or profile in {pattern}.")
        runs_by_directory |= {run.directory.resolve(): run for run in runs}
    return list(runs_by_directory.values())


def read_metrics(directory: Path) -> dict[str, Any]:
    """Return the content of `metrics.json` in `directory`. Raise FileError if it is not an evaluation's."""
    metrics = read_json(directory / METRICS_FILE)
    required_keys = {"split", "split_fingerprint", "protocol", "settings"}
    if not isinstance(metrics, dict) or not required_keys <= metrics.keys():
        message = f"The file was not written by xraydet: it must have the keys {', '.join(sorted(required_keys))}."
        raise FileError(directory / METRICS_FILE, message)
    return metrics


def _read_run(directory: Path) -> Run | None:
    """Return the run in `directory`, or None if its config is that of another command."""
    config = read_yaml(directory / CONFIG_FILE)
    # `solver` identifies train and profile, `predictions` eval, and `refused` a sweep job with an invalid config.
    if not isinstance(config, dict) or not config.keys() & {"solver", "predictions", "refused"}:
        return None
    if (directory / PROFILE_FILE).exists():
        profile = read_json(directory / PROFILE_FILE)
        return Run(directory, migrate_run_config(profile["settings"]), profile=profile)
    if not (directory / METRICS_FILE).exists():
        if "solver" in config:
            return Run(directory, migrate_run_config(config), failure=_describe_failure(directory))
        names = (config.get(key) for key in ("name", "checkpoint", "predictions", "refused"))
        return Run(directory, {"name": next(filter(None, names), None)}, failure=_describe_failure(directory))
    metrics = read_metrics(directory)
    result_directories = {metrics["split"]: directory}
    if (directory / "test" / METRICS_FILE).exists():
        result_directories["test"] = directory / "test"
    settings = metrics["settings"]
    return Run(
        directory,
        migrate_run_config(settings),
        result_directories,
        fold=get_fold(settings.get("data"), config.get("data")),
        dataset_name=(config.get("data") or {}).get("name") or settings.get("data", {}).get("name"),
        training_directory=directory if "solver" in config else _find_training_directory(config, settings),
    )


def _find_training_directory(eval_config: dict[str, Any], settings: dict[str, Any]) -> Path | None:
    """Return the directory of the evaluated checkpoint, if it holds the training run that `settings` describes."""
    if not eval_config.get("checkpoint"):
        return None
    directory = Path(eval_config["checkpoint"]).expanduser().parent
    try:
        config = read_yaml(directory / CONFIG_FILE)
    except FileError:
        return None
    keys = ("output_dir", "seed", "model")
    is_same_run = isinstance(config, dict) and all(config.get(key) == settings.get(key) for key in keys)
    return directory if is_same_run else None


def _describe_failure(directory: Path) -> str:
    if not (directory / ERROR_FILE).exists():
        return "unfinished"
    first_line = next((line for _, line in read_lines(directory / ERROR_FILE)), "")
    return f"failed: {first_line}"


def _get_natural_sort_key(path: Path) -> list[tuple[int, str]]:
    """Return a key that compares runs of digits by their value, so that `2` sorts before `10`."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", str(path))]
