"""Grouping runs into variants: sets of runs whose configs are equal except for seed, fold and execution options."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import xraydet.modeling  # registers the built-in components
import xraydet.solver  # noqa: F401
from xraydet.analysis.model_names import MODULE_KEYS, ModelName, Options, derive_model_name
from xraydet.analysis.runs import Run
from xraydet.config.base import flatten_config
from xraydet.config.compose import CONFIG_DIRECTORY
from xraydet.errors import UserError
from xraydet.ops.postprocess import MIN_SCORE
from xraydet.registry import BACKBONES, ENCODERS, HEADS, NECKS, OPTIMIZERS, SCHEDULERS

NON_VARIANT_KEYS = frozenset(
    {"name", "output_dir", "seed", "resume", "plugins", "device", "devices", "workers", "cache_gb", "compile"}
    | {"protocol", "test", "checkpoint", "repeats", "plots", "augment_on_device", "cuda_graphs", "callbacks"}
    | {"save_minutes"}
)
"""The options that do not distinguish variants."""

SPEC_REGISTRIES = {
    "model": {"backbone": BACKBONES, "encoder": ENCODERS, "neck": NECKS, "head": HEADS},
    "solver": {"optimizer": OPTIMIZERS, "scheduler": SCHEDULERS},
}
"""By config group and option, the registry that has the defaults of the option's spec."""

CONFIG_GROUPS = frozenset({"data", "augment", "model", *(f"model.{stage}" for stage in SPEC_REGISTRIES["model"])})
"""The keys that are always mappings, so that the option which selects them is `<key>.name`."""

NMS_KEY = "model.head.nms_iou"


@dataclass(eq=False)
class Variant:
    """One row of a report.

    Attributes:
        label: The name that the user gave it, or else that of its model, and what distinguishes it from similar rows.
        model_name: The name of its model, or None if its runs describe none.
        label_options: The options in `label`.
        runs: The runs of this variant.
        run_options: The options of each run.
    """

    label: str
    model_name: ModelName | None
    label_options: Options
    runs: list[Run] = field(default_factory=list)
    run_options: list[Options] = field(default_factory=list)

    def select_profiles(self, runtime: str) -> list[dict[str, Any]]:
        """Return the content of each `profile.json` that was measured on `runtime`."""
        return [run.profile for run in self.runs if run.profile and run.profile["runtime"] == runtime]


@dataclass
class _RunLabel:
    """The parts of the label of one run, which reads `title (qualifier, key=value, ...)`."""

    options: Options
    model_name: ModelName | None
    title: str
    qualifier: str
    keys: list[str] = field(default_factory=list)

    def select_options(self) -> Options:
        return {key.removeprefix("model."): self.options[key] for key in self.keys if key in self.options}

    def format_text(self) -> str:
        details = [self.qualifier, *(f"{key}={value}" for key, value in self.select_options().items())]
        return f"{self.title} ({', '.join(filter(None, details))})" if any(details) else self.title


def group_runs_by_variant(runs: Sequence[Run]) -> list[Variant]:
    """Return the variants of `runs`, in the order of their first runs."""
    experiment_names = {path.stem for path in (CONFIG_DIRECTORY / "experiment").glob("*.yaml")}
    labels = [_create_run_label(run, experiment_names) for run in runs]
    # The runs of one name differ in what was swept. Different experiments differ in their whole recipes.
    for group in _group_labels(labels, [run.config.get("name") for run in runs]):
        keys = _find_distinguishing_keys([label.options for label in group])
        for label in group:
            label.keys = [key for key in keys if not (label.model_name and key in MODULE_KEYS)]
    for group in _group_labels(labels, [label.title for label in labels]):
        if len({label.qualifier for label in group if label.qualifier}) == 1:
            for label in group:
                label.qualifier = ""
    for group in _group_labels(labels, [label.format_text() for label in labels]):
        keys = _find_distinguishing_keys([label.options for label in group])
        for label in group:
            label.keys += keys

    variants: dict[str, Variant] = {}
    for run, label in zip(runs, labels, strict=True):
        text = label.format_text()
        variant = variants.setdefault(text, Variant(text, label.model_name, label.select_options()))
        variant.runs.append(run)
        variant.run_options.append(label.options)
    return list(variants.values())


def has_same_network(first: Variant, second: Variant) -> bool:
    """Return whether two variants have equal model options, except for NMS, and the same input size."""
    differing_keys = _find_differing_keys([first.run_options[0], second.run_options[0]])
    is_different = any(key.startswith(("model", "image_size")) and key != NMS_KEY for key in differing_keys)
    return first.model_name is not None and first.model_name == second.model_name and not is_different


def _create_run_label(run: Run, experiment_names: Collection[str]) -> _RunLabel:
    """Title a run with its name, unless that is a built-in experiment's, whose model the user may have replaced."""
    options = _extract_options(run.config)
    model_name = derive_model_name(options)
    name = run.config.get("name")
    if model_name and (not name or name in experiment_names):
        recipe = name.rpartition("_")[2] if name else "default"  # An experiment is named MODEL_RECIPE.
        return _RunLabel(options, model_name, model_name.text, f"{recipe} recipe")
    qualifier = model_name.text if model_name else "" if run.failure else "imported"
    return _RunLabel(options, model_name, str(name or "unnamed"), qualifier)


def _group_labels(labels: Sequence[_RunLabel], group_keys: Sequence[object]) -> list[list[_RunLabel]]:
    groups: dict[object, list[_RunLabel]] = {}
    for key, label in zip(group_keys, labels, strict=True):
        groups.setdefault(key, []).append(label)
    return list(groups.values())


def tabulate_differing_options(variants: Sequence[Variant]) -> dict[str, list[str]]:
    """Return, for each option that differs, its value in each variant. The value is empty where it is not set."""
    keys = _find_differing_keys([options for variant in variants for options in variant.run_options])
    return {
        f"{key}.name" if key in CONFIG_GROUPS else key: [variant.run_options[0].get(key, "") for variant in variants]
        for key in keys
    }


def _extract_options(config: Mapping[str, Any]) -> Options:
    """Flatten `config` so that equivalent specs are equal: `ciou`, `{name: ciou}`, and that with its defaults."""
    resolved_config = {key: value for key, value in config.items() if key not in NON_VARIANT_KEYS}
    if isinstance(config.get("data"), Mapping):
        resolved_config["data"] = _resolve_data_options(config["data"])
    if "model" in config:
        resolved_config |= _resolve_evaluation_options(config)
    for group, registries in SPEC_REGISTRIES.items():
        if not isinstance(config.get(group), Mapping):
            continue
        resolved_config[group] = dict(config[group])
        for key, registry in registries.items():
            if spec := config[group].get(key):
                # The spec of a plugin that is not imported, or an invalid one of a failed run, is compared as stored.
                with suppress(UserError):
                    resolved_config[group][key] = registry.resolve_spec(spec)
    options = {key.removesuffix(".name"): _format_value(value) for key, value in flatten_config(resolved_config)}
    if "nms_iou" in options:  # This option of `eval` replaces the head's.
        options[NMS_KEY] = options.pop("nms_iou")
    return options


def _resolve_data_options(data_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options without the fold, and without what only permits a dataset that would otherwise be refused."""
    options = {key: value for key, value in data_config.items() if key not in ("fold", "allow_overlap")}
    options["crowd"] = options.get("crowd") or "ignore"
    options["exif_frame"] = options.get("exif_frame") or "upright"
    return options


def _resolve_evaluation_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that only `eval` records, so that a run without them differs from one that changes them."""
    white_level = config.get("white_level")
    is_training_white_level = white_level == config.get("data", {}).get("white_level")
    return {
        "tiling": config.get("tiling", True),
        "flip_tta": config.get("flip_tta", False),
        "white_level": None if is_training_white_level else white_level,
        "min_score": config.get("min_score", MIN_SCORE),
    }


def _format_value(value: Any) -> str:
    """Format a list as `[a, b]`, and a spec in a list as `name` or `name(option=value)`."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_format_value, value))}]"
    if isinstance(value, Mapping):
        name = value.get("name", "")
        options = ", ".join(f"{key}={_format_value(value[key])}" for key in sorted(value, key=str) if key != "name")
        return f"{name}({options})" if options else str(name)
    return str(value)


def _find_differing_keys(run_options: Sequence[Options]) -> list[str]:
    """Return the keys that have several values, or that are nested options which only some runs set.

    Any other absent key is no difference: the run is older than the option, is of another command, or has another
    component.
    """

    def is_differing(key: str) -> bool:
        if len({options[key] for options in run_options if key in options}) > 1:
            return True
        if not _is_nested_option(key):
            return False
        parents_with_key = {_get_parent_names(options, key) for options in run_options if key in options}
        return any(_get_parent_names(options, key) in parents_with_key for options in run_options if key not in options)

    all_keys = dict.fromkeys(key for options in run_options for key in options)
    return list(filter(is_differing, all_keys))


def _find_distinguishing_keys(run_options: Sequence[Options]) -> list[str]:
    """Return the differing keys, without the nested options whose values follow from those of the other keys."""

    def count_variants(keys: list[str]) -> int:
        return len({tuple(options.get(key) for key in keys) for options in run_options})

    keys = _find_differing_keys(run_options)
    variant_count = count_variants(keys)
    for nested_key in list(filter(_is_nested_option, reversed(keys))):
        remaining_keys = [key for key in keys if key != nested_key]
        if count_variants(remaining_keys) == variant_count:
            keys = remaining_keys
    return keys


def _is_nested_option(key: str) -> bool:
    """Return whether `key` is inside a spec or a mapping, like `model.head.queries` or `solver.lr_multipliers.neck`."""
    return key.count(".") >= 2


def _get_parent_names(options: Options, key: str) -> tuple[str, ...]:
    """Return the name of each component that contains `key`, outermost first. A plain mapping has `None`."""
    parts = key.split(".")
    return tuple(options.get(".".join(parts[:length]), str(None)) for length in range(1, len(parts)))
