"""The config of a resumed run: the stored one, with the few options that may change."""

import shlex
from pathlib import Path
from typing import Any

from xraydet.config.base import flatten_config, validate_config
from xraydet.config.data import DataConfig
from xraydet.config.schema import TrainConfig
from xraydet.config.solver import AUTO_OPTIONS
from xraydet.engine.run_directory import CONFIG_FILE, SPLIT_DIRECTORY
from xraydet.errors import UserError
from xraydet.files import read_yaml
from xraydet.migrations import migrate_run_directory_config

MUTABLE_KEYS = (
    *("solver.epochs", "solver.patience", "solver.max_minutes", "data.root", "data.skip_bad"),
    *("device", "devices", "precision", "workers", "cache_gb", "augment_on_device", "compile", "cuda_graphs"),
    *("save_minutes", "validate_every", "test", "plots"),
)
"""The options that a resumed run may change."""
UNCOMPARED_KEYS = (*MUTABLE_KEYS, "resume", "output_dir", "plugins")
MIGRATED_KEYS = ("data.group_duplicates", "data.allow_overlap", "data.crowd", "data.exif_frame")
"""The options for which runs of format 1 differ from the defaults. They are compared only if the user sets them."""


def read_run_config(run_directory: Path) -> TrainConfig | None:
    """Return the migrated config of the training run in `run_directory`, or None if there is no such run.

    The file is read as plain YAML, so no interpolation in it is evaluated.
    """
    path = run_directory / CONFIG_FILE
    values = read_yaml(path) if path.is_file() else None
    if not isinstance(values, dict) or "solver" not in values:
        return None
    return validate_config(TrainConfig, migrate_run_directory_config(values), prefix=f"{path}: ")


def apply_run_split_lists(data_config: DataConfig, run_directory: Path) -> DataConfig | None:
    """Return `data_config` with the split lists of the run in `run_directory`, or None if the run has none."""
    list_directory = run_directory.absolute() / SPLIT_DIRECTORY
    return data_config.model_copy(update={"lists": str(list_directory)}) if list_directory.is_dir() else None


def find_resumed_config(config: TrainConfig, override_keys: frozenset[str]) -> TrainConfig | None:
    """Return the config with which to continue the run that `config.resume` names, or None to start a new run.

    Args:
        config: The requested options. `resume=auto` looks for a run in `output_dir`.
        override_keys: The keys and groups that the user set. Those in `MUTABLE_KEYS` replace the stored values, and the
            others must equal them. With `resume=auto`, every key counts as set.

    Raises:
        UserError: If there is no such run, or `config` conflicts with it.
    """
    if not config.resume:
        return None
    is_automatic = config.resume == "auto"
    run_directory = Path(config.output_dir if is_automatic else config.resume).expanduser()
    if run_directory.name == "last.pt":
        run_directory = run_directory.parent
    stored_config = read_run_config(run_directory)
    if stored_config is None:
        if is_automatic:
            return None
        raise UserError(
            f"resume={run_directory} is not the directory of a training run, which has {CONFIG_FILE} and last.pt."
        )
    if "output_dir" in override_keys and Path(config.output_dir).expanduser().resolve() != run_directory.resolve():
        raise UserError(
            f"A resumed run stays in {run_directory}. Omit output_dir={config.output_dir}, "
            "or start a new run with weights=..."
        )

    requested_values = dict(flatten_config(config.to_dict()))
    if not config.data.root:  # No dataset is selected, and the stored one applies.
        del requested_values["data.root"]
    for option in AUTO_OPTIONS:
        if requested_values[f"solver.{option}"] == "auto":  # The run keeps the value that it resolved at its start.
            del requested_values[f"solver.{option}"], requested_values[f"solver.cpu_{option}"]
    explicit_values = requested_values if is_automatic else _select_overridden_values(requested_values, override_keys)
    for key in set(MIGRATED_KEYS) - override_keys:
        explicit_values.pop(key, None)
    _require_equal_values(explicit_values, stored_config, run_directory)
    # A run directory may come from someone else, so its config must not decide what is imported.
    if stored_config.plugins and not config.plugins:
        override = f"plugins={','.join(stored_config.plugins)}"
        raise UserError(f"This run used plugins. If you trust them, add {shlex.quote(override)}")

    values = stored_config.to_dict()
    values.update(output_dir=str(run_directory), plugins=config.plugins)
    for key in MUTABLE_KEYS:
        if key in requested_values and (is_automatic or key in override_keys):
            group, _, option = key.rpartition(".")
            (values[group] if group else values)[option] = requested_values[key]
    return validate_config(TrainConfig, values)


def _select_overridden_values(flat_values: dict[str, Any], override_keys: frozenset[str]) -> dict[str, Any]:
    """Return the entries at or below one of `override_keys`. An experiment is represented by its `name`."""
    prefixes = tuple("name." if key == "experiment" else f"{key.replace('/', '.')}." for key in override_keys)
    return {key: value for key, value in flat_values.items() if f"{key}.".startswith(prefixes)}


def _require_equal_values(flat_values: dict[str, Any], stored_config: TrainConfig, run_directory: Path) -> None:
    # Without the suffix, the spec `{name: ciou}` has the same key as the bare name `ciou`.
    stored_values = {key.removesuffix(".name"): value for key, value in flatten_config(stored_config.to_dict())}
    for key, value in flat_values.items():
        stored_value = stored_values.get(key.removesuffix(".name"))
        if key not in UNCOMPARED_KEYS and value != stored_value:
            raise UserError(
                f"{run_directory} was trained with {key}={stored_value}, and cannot be resumed with {value}. "
                f"A resumed run may change: {', '.join(MUTABLE_KEYS)}."
            )
