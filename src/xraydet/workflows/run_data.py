"""The dataset of a command that takes a trained model."""

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from xraydet.checkpoint import ModelMetadata
from xraydet.config.base import DEFAULT_VIEW_NAMES, validate_config
from xraydet.config.data import DataConfig
from xraydet.config.schema import CalibrateConfig, EvalConfig, PreprocessOverrides
from xraydet.data import DatasetIndex, Split
from xraydet.data.classes import compose_class_maps
from xraydet.data.views import require_view_count
from xraydet.errors import UserError
from xraydet.migrations import migrate_run_config
from xraydet.workflows.resume import apply_run_split_lists, read_run_config

LIST_PRESERVING_OPTIONS = frozenset({"skip_bad", "white_level", "class_map", "crowd", "exif_frame", "allow_overlap"})
"""The options that may be set without replacing a run's stored splits."""
MODEL_OPTIONS = ("split_seed", "group_duplicates", "class_map")
"""The options that a selected dataset inherits from the model's training."""
READER_OPTIONS = ("group_by", "folds", "fold", "white_level")
"""The options that it also inherits if it has the same reader."""
ROOT_OPTIONS = ("lists", "crowd", "exif_frame")
"""The options that it also inherits if it has the same reader and root."""

log = logging.getLogger(__name__)


def resolve_data_config(
    values: dict[str, Any], override_keys: frozenset[str], run_directory: Path, model: ModelMetadata | None = None
) -> DataConfig:
    """Return the dataset that `values` selects, or else that of a training run, with the run's stored splits.

    A selected dataset is split and mapped with the options of the model's training, except for those that the user set.

    Args:
        values: The command's `data` options.
        override_keys: The keys that the user set. Those below `data.` replace the stored values, but the entries of
            `data.class_map` apply after the stored ones.
        run_directory: The directory that contains the model file.
        model: Provides the stored options for a selected dataset, and class names that `data.class_map` may use.
    """
    overridden_options = {key.split(".")[1] for key in override_keys if key.startswith("data.")}
    if values.get("name"):
        defaults = DataConfig(name="", root="").to_dict()
        overridden_options |= {option for option, value in values.items() if value != defaults.get(option)}
        stored_values = _select_inherited_values(_read_training_values(run_directory, model), values)
        overridden_options |= values.keys() - stored_values.keys()
    else:
        run_config = read_run_config(run_directory)
        if run_config is None:
            raise UserError("Choose the data, as in data=yolo data.root=... --help lists the choices.")
        keeps_lists = overridden_options <= LIST_PRESERVING_OPTIONS
        listed_config = apply_run_split_lists(run_config.data, run_directory) if keeps_lists else None
        stored_values = (listed_config or run_config.data).to_dict()
    overridden_values = {option: value for option, value in values.items() if option in overridden_options}
    if "data.folds" in override_keys:
        stored_values.pop("fold", None)
    config = validate_config(DataConfig, stored_values | overridden_values, prefix="data.")

    stored_map = stored_values.get("class_map") or {}
    updates: dict[str, Any] = {"predicted_classes": [*model.classes, *stored_map] if model else None}
    if overridden_values.get("class_map"):
        updates["class_map"] = compose_class_maps(stored_map, config.class_map)
    return config.model_copy(update=updates)


def _read_training_values(run_directory: Path, model: ModelMetadata | None) -> dict[str, Any]:
    """Return the `data` options that `model` was trained with, or else those of the run in `run_directory`, if any."""
    if model and isinstance(stored_values := migrate_run_config(model.settings).get("data"), dict):
        return stored_values
    with suppress(UserError):  # The directory may have another program's config.yaml.
        if run_config := read_run_config(run_directory):
            return run_config.data.to_dict()
    return {}


def _select_inherited_values(training_values: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of `training_values` that apply to the dataset that `values` selects."""
    options = [*MODEL_OPTIONS]
    if training_values.get("name") == values["name"]:
        options += READER_OPTIONS
        root = os.path.expanduser(str(values.get("root")))
        if os.path.realpath(root) == os.path.realpath(str(training_values.get("root"))):
            options += ROOT_OPTIONS
    inherited_values = {option: training_values[option] for option in options if option in training_values}
    if not os.path.isdir(inherited_values.get("lists") or ""):
        inherited_values.pop("lists", None)
    return inherited_values


def load_split(config: EvalConfig | CalibrateConfig, override_keys: frozenset[str], model: ModelMetadata) -> Split:
    """Return `config.split` of the dataset from `resolve_data_config`, with the views per bag that the model needs."""
    model_path = Path(config.checkpoint or "").expanduser()
    data_config = resolve_data_config(config.data, override_keys, model_path.parent, model)
    layout = model.views.override_names(config.views)
    if config.data.get("name"):
        _log_inherited_options(data_config, config.data)
    if config.data.get("name") or config.views is not None:  # Otherwise the run's dataset keeps its view names.
        data_config = data_config.model_copy(update={"views": layout.names})
    return require_view_count(DatasetIndex(data_config).get_split(config.split), layout.count)


def _log_inherited_options(data_config: DataConfig, values: dict[str, Any]) -> None:
    resolved_values = data_config.to_dict()
    options = [
        f"data.{option}={resolved_values[option]}"
        for option in (*MODEL_OPTIONS, *READER_OPTIONS, "lists")
        if resolved_values[option] != values.get(option) and not (option == "lists" and values.get(option))
    ]
    if options:
        log.info("Using these options of the model's training: %s", " ".join(options))


def apply_data_overrides[Config: PreprocessOverrides](
    config: Config, data_values: dict[str, Any], override_keys: frozenset[str]
) -> Config:
    """Return `config` with `data.white_level` and `data.views`, unless it sets `white_level` and `views` itself."""
    data_config = validate_config(DataConfig, data_values | {"name": None, "root": None}, prefix="data.")
    updates: dict[str, Any] = {"white_level": config.white_level or data_config.white_level}
    has_custom_views = "data.views" in override_keys or data_config.views != list(DEFAULT_VIEW_NAMES)
    if has_custom_views and getattr(config, "views", ()) is None:
        updates["views"] = data_config.views
    return config.model_copy(update=updates)
