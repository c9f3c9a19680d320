"""Upgrades of what earlier releases stored: the metadata of checkpoints and exported files, and run configs."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from xraydet.config.base import DEFAULT_VIEW_NAMES

FORMAT_2_GROUP_OPTIONS: dict[str, dict[str, Any]] = {
    "data": {
        "group_duplicates": False,
        "group_by": None,
        "folds": None,
        "fold": 0,
        "allow_overlap": True,
        "class_map": None,
        "crowd": "ignore",
        "exif_frame": "upright",
    },
    "model": {"name": "detector"},
    "augment": {
        "transforms": [],
        "unscaled": 0.0,
        "balance": 0.0,
        "curriculum": 0.0,
        "fade_epochs": 0.0,
        "jitter_delay": 0,
        "overlay": 0.0,
        "overlay_delay": 0,
    },
    "solver": {"scheduler": "linear", "lr_multipliers": {}, "freeze": []},
}
"""The options that run configs of format 1 lack, at the values that those runs had. Likewise the next table."""
FORMAT_2_STAGE_OPTIONS: dict[tuple[str, str], dict[str, Any]] = {
    **{("backbone", name): {"min_level": 3} for name in ("resnet", "rgcspelan", "timm", "yolo11")},
    ("head", "yolo11"): {
        "box_weight": 7.5,
        "dfl_weight": 1.5,
        "box_loss": "ciou",
        "assigner": "task_aligned",
        "criterion": "yolo",
    },
    ("head", "rtdetr"): {
        "label_noise": 0.25,
        "box_noise": 1.0,
        "class_weight": 1.0,
        "l1_weight": 5.0,
        "box_weight": 2.0,
        "dense_weight": 0.0,
        "box_loss": "giou",
        "matcher": "hungarian",
        "criterion": "rtdetr",
    },
}
FORMAT_2_READER_OPTIONS: dict[str, dict[str, Any]] = {"yolo": {"verify_classes": False}, "voc": {"image_sets": False}}
"""The options with which a reader finds the classes of a format 1 run, and every image in that run's split lists."""


def migrate_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Derive the view layout from the training config and the calibration. The statistics of format 2 stay absent."""
    settings = content.get("settings", {})
    data_config = settings.get("data", {})
    trained_count = 2 if data_config.get("name") == "dvxray" else 1
    calibrated_count = (content.get("calibration") or {}).get("views", 1)
    names = data_config.get("views") or list(DEFAULT_VIEW_NAMES)
    views = {"names": names, "count": max(trained_count, calibrated_count)}
    # An exported file has no data options. The empty group lets `migrate_run_config` add those of format 1.
    return content | {"views": views, "settings": settings | {"data": data_config}}


MIGRATIONS: dict[int, Callable[[dict[str, Any]], dict[str, Any]]] = {1: migrate_format_1}
"""For each format version, the function that upgrades a model file's metadata to the next."""


def migrate_run_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a stored run config with the options that were added since, so that it equals a new one's.

    A group that `config` lacks stays absent, since `eval`, `profile` and failed runs store only part of a config.
    """
    config = deepcopy(config)
    if "solver" in config:
        config.setdefault("callbacks", [])
    for group, options in FORMAT_2_GROUP_OPTIONS.items():
        _add_missing_options(config.get(group), options)
    model = config.get("model")
    for (stage, name), options in FORMAT_2_STAGE_OPTIONS.items():
        spec = model.get(stage) if isinstance(model, dict) else None
        if isinstance(spec, dict) and spec.get("name") == name:
            _add_missing_options(spec, options)
    return config


def migrate_run_directory_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return `migrate_run_config(config)`, with the reader options that apply together with the run's split lists."""
    migrated_config = migrate_run_config(config)
    data_values = config.get("data")
    if isinstance(data_values, dict) and "group_duplicates" not in data_values:  # Format 1 lacks this option.
        _add_missing_options(migrated_config["data"], FORMAT_2_READER_OPTIONS.get(str(data_values.get("name")), {}))
    return migrated_config


def _add_missing_options(group: Any, options: dict[str, Any]) -> None:
    if isinstance(group, dict):
        for key, value in options.items():
            group.setdefault(key, deepcopy(value))
