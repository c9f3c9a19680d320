"""Command-line overrides: the quoting of paths and names, and the assignment of components' options."""

import os
import re
from collections.abc import Iterable
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import OverrideParseException
from omegaconf import DictConfig, OmegaConf

TEXT_KEYS = frozenset(
    {"output_dir", "checkpoint", "predictions", "source", "weights", "resume", "runs", "baseline", "name", "classes"}
    | {"names", "plugins", "run", "data.root", "data.lists", "data.benign", "data.classes"}
)
"""Keys whose values are paths or names, which may contain any character."""
LIST_KEYS = frozenset({"source", "runs", "names", "classes", "plugins", "data.classes"})
"""The text keys that also take a comma-separated list without brackets."""
PATTERN_KEYS = frozenset({"data.group_by"})
"""Keys whose values are regular expressions, in which brackets and commas never denote a list or a sweep."""
CLASS_MAP_KEY = "data.class_map"
LR_MULTIPLIERS_KEY = "solver.lr_multipliers"
SOLVER_SPEC_KEYS = ("solver.optimizer", "solver.scheduler", LR_MULTIPLIERS_KEY)


def get_override_key(override: str) -> str:
    """Return the key or group of `override`, without a `+`, `++` or `~` prefix."""
    return override.partition("=")[0].lstrip("+~")


def collect_override_keys(overrides: Iterable[str]) -> frozenset[str]:
    """Return the keys and groups that `overrides` set. An entry of `data.class_map` also sets that option."""
    keys = frozenset(map(get_override_key, overrides))
    return keys | {CLASS_MAP_KEY} if any(map(is_class_map_entry, keys)) else keys


def is_class_map_entry(key: str) -> bool:
    """Return whether `key` is `data.class_map.NAME`. NAME is one class name, which may contain any character."""
    return key.startswith(f"{CLASS_MAP_KEY}.")


def is_spec_key(key: str) -> bool:
    """Return whether `key` may be assigned even if `conf/` does not list it, because its consumer validates it."""
    prefixes = (*SOLVER_SPEC_KEYS, CLASS_MAP_KEY)
    return key.startswith("model.") or any(f"{key}.".startswith(f"{prefix}.") for prefix in prefixes)


def has_sweep_override(overrides: Iterable[str]) -> bool:
    """Return whether an override has several values, as `seed=0,1` has. Malformed overrides give False."""
    candidates = [override for override in map(quote_override, overrides) if re.search("[,(]", override)]
    try:
        return any(override.is_sweep_override() for override in OverridesParser.create().parse_overrides(candidates))
    except OverrideParseException:
        return False


def quote_override(override: str, *, is_sweep: bool = False) -> str:
    """Quote a path, a name or a regular expression for Hydra's parser. A value that is already quoted is unchanged.

    Commas separate the elements of a list, or with `is_sweep` the values of a sweep, unless the value is an existing
    path.
    """
    key, _, value = override.partition("=")
    option = key.lstrip("+")
    if value in ("", "null") or value.startswith(("'", '"')):
        return override
    if option in PATTERN_KEYS:
        return f"{key}={_quote_text(value)}"
    if not (option in TEXT_KEYS or is_class_map_entry(option)) or value.startswith(("['", '["')):
        return override
    has_brackets = value.startswith("[") and value.endswith("]")
    may_have_elements = key != "output_dir" and (is_sweep or has_brackets or key in LIST_KEYS)
    if not may_have_elements or os.path.exists(os.path.expanduser(value)):
        return f"{key}={_quote_text(value)}"
    elements = [element.strip() for element in (value[1:-1] if has_brackets else value).split(",")]
    is_list = has_brackets or ("," in value and not is_sweep)
    quoted_elements = ",".join(
        element if element == "null" and not is_list else _quote_text(element) for element in elements if element
    )
    return f"{key}=[{quoted_elements}]" if is_list else f"{key}={quoted_elements}"


def _quote_text(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def assign_spec_options(config: DictConfig, assignments: Iterable[tuple[str, Any]]) -> None:
    """Assign values to dotted keys for which `is_spec_key` holds, in place.

    Unlike Hydra's assignment, this keeps a bare name as `name` when an option is added to it, and it discards a
    component's configured options when another component is selected. A component is selected before its options are
    assigned, whatever the order of `assignments`.
    """

    def get_key_depth(assignment: tuple[str, Any]) -> int:
        return assignment[0].removesuffix(".name").count(".")

    for key, value in sorted(assignments, key=get_key_depth):
        _assign_option(config, key, value)


def _assign_option(config: DictConfig, key: str, value: Any) -> None:
    if is_class_map_entry(key):
        OmegaConf.update(config, CLASS_MAP_KEY, {key.removeprefix(f"{CLASS_MAP_KEY}."): value})
        return
    if isinstance(value, dict) and value:
        for option in sorted(value, key=lambda option: option != "name"):
            _assign_option(config, f"{key}.{option}", value[option])
        return
    if key.startswith(f"{LR_MULTIPLIERS_KEY}."):
        # The remainder of the key is one module name, which may contain dots.
        module_name = key.removeprefix(f"{LR_MULTIPLIERS_KEY}.")
        OmegaConf.update(config, LR_MULTIPLIERS_KEY, {module_name: value})
        return

    parts = key.split(".")
    for depth in range(1, len(parts)):
        ancestor_key = ".".join(parts[:depth])
        ancestor = OmegaConf.select(config, ancestor_key)
        if isinstance(ancestor, str):
            OmegaConf.update(config, ancestor_key, {"name": ancestor}, merge=False)
    # `model.name` keeps the stages, which another meta-architecture may also use.
    if parts[-1] == "name" and key != "model.name" and OmegaConf.select(config, key) != value:
        OmegaConf.update(config, key.removesuffix(".name"), {"name": value}, merge=False)
    else:
        OmegaConf.update(config, key, value, merge=False)
