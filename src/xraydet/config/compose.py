"""Composition of a command's option values from `conf/` and overrides.

Hydra's public `compose` needs its `GlobalHydra` singleton, which the caller's own Hydra application may hold. This
module uses a config loader of its own instead, and is the only one that imports from `hydra._internal`.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, cast

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import OmegaConfBaseException

from xraydet.config.base import flatten_config
from xraydet.config.overrides import (
    CLASS_MAP_KEY,
    assign_spec_options,
    collect_override_keys,
    get_override_key,
    is_class_map_entry,
    is_spec_key,
    quote_override,
)
from xraydet.errors import UserError, format_suggestions
from xraydet.extras import format_install_command
from xraydet.files import StrPath

HYDRA_VERSION_BASE = "1.3"
EXTRAS_BY_HYDRA_PLUGIN = {
    "hydra/sweeper/optuna": "sweep",
    "hydra/launcher/submitit_local": "cluster",
    "hydra/launcher/submitit_slurm": "cluster",
}
NOT_APPLICABLE = "<not applicable>"
"""The value of `${if_component:NAME,...,VALUE}` in a spec whose name is none of the NAMEs."""
PACKAGE_DIRECTORY = Path(__file__).parents[1]
IS_INSTALLED_FROM_WHEEL = (PACKAGE_DIRECTORY / "conf").is_dir()
CONFIG_DIRECTORY = (PACKAGE_DIRECTORY if IS_INSTALLED_FROM_WHEEL else PACKAGE_DIRECTORY.parents[1]) / "conf"


@dataclass(frozen=True)
class Composition:
    """A command's composed options, before validation.

    Attributes:
        values: The options as nested plain values.
        override_keys: The dotted keys and the groups that the overrides named.
        generated_output_dir: `output_dir` if it is a timestamped default, otherwise None.
        needs_hydra_runtime: Whether the `hydra` node requests what only `hydra.main` does, such as a sweep.
    """

    values: dict[str, Any]
    override_keys: frozenset[str]
    generated_output_dir: str | None
    needs_hydra_runtime: bool


def compose_config(
    command: str, overrides: Sequence[str], config_dir: StrPath | None = None, *, resolve: bool = True
) -> Composition:
    """Compose `conf/{command}.yaml` with `overrides`, and leave Hydra's and OmegaConf's global state unchanged.

    Args:
        command: The name of a command, such as "train".
        overrides: As on the command line, after the shell has removed its own quotes.
        config_dir: A directory with further choices for the groups, as for `--config-dir`.
        resolve: Whether to replace `${...}` interpolations with their values.

    Raises:
        UserError: If an override is malformed, or names an unknown option or choice.
    """
    try:
        with _isolate_hydra_state():
            config = _load_config_tree(command, overrides, config_dir)
            hydra_node = config.hydra
            OmegaConf.register_new_resolver("hydra", lambda key: OmegaConf.select(hydra_node, key), replace=True)
            needs_hydra_runtime = hydra_node.mode == RunMode.MULTIRUN or any(
                (hydra_node.callbacks, hydra_node.job.env_set, hydra_node.job.chdir)
            )
            options = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
            is_timestamped = OmegaConf.is_interpolation(options, "output_dir") and "${now:" in str(
                options._get_node("output_dir")
            )
            values = cast(dict[str, Any], OmegaConf.to_container(options, resolve=resolve))
            _revert_inapplicable_options(values, hydra_node.runtime.choices, config_dir)
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(format_hydra_error(error)) from None
    override_keys = collect_override_keys(overrides)
    is_generated = is_timestamped and "output_dir" not in override_keys
    return Composition(values, override_keys, values["output_dir"] if is_generated else None, needs_hydra_runtime)


def register_resolvers() -> None:
    """Register the OmegaConf resolvers that `conf/` uses, for the whole process."""
    setup_globals()
    OmegaConf.register_new_resolver(
        "if_equal", lambda left, right, then, otherwise: then if left == right else otherwise, replace=True
    )
    OmegaConf.register_new_resolver(
        "if_component",
        lambda *arguments, _parent_: arguments[-1] if _parent_.get("name") in arguments[:-1] else NOT_APPLICABLE,
        replace=True,
    )


def format_hydra_error(error: HydraException | OmegaConfBaseException) -> str:
    """Return a short message for `error`, with a suggestion if a name is misspelled."""
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, choice = error.missing_cfg_file.rpartition("/")
        if extra := EXTRAS_BY_HYDRA_PLUGIN.get(error.missing_cfg_file):
            return f"{group}={choice} needs the {extra} extra. Run: {format_install_command(extra)}"
        return f"There is no {group} '{choice}'. {format_suggestions(choice, error.options)}"
    if isinstance(error, OverrideParseException):
        key, _, value = error.override.partition("=")
        return (
            f"Cannot parse {error.override}. Options are key=value; "
            f"quote a value with special characters twice: \"{key}='{value}'\""
        )
    if match := re.match(r"Could not override '(.+?)'", str(error)):
        parent_node = getattr(error.__cause__, "parent_node", None)
        known_keys = [str(key) for key in parent_node or () if key != "hydra"]
        advice = format_suggestions(match[1].rpartition(".")[2], known_keys) if known_keys else "--help lists them all."
        return f"There is no option '{match[1]}'. {advice}"
    return str(error).partition("\n\nConfig search path")[0] or str(error.__cause__)


def _load_config_tree(command: str, overrides: Sequence[str], config_dir: StrPath | None) -> DictConfig:
    """Let Hydra apply all overrides but those of components' options, and then assign those."""
    loader = _create_config_loader(config_dir)
    hydra_overrides = []
    spec_assignments = []
    parser = OverridesParser.create()
    for line in map(quote_override, overrides):
        key = get_override_key(line)
        if not is_spec_key(key) or line.startswith("~"):
            hydra_overrides.append(line)
            continue
        # Hydra's grammar has no keys with spaces or non-ASCII letters, which class names may contain.
        parsed_line = line.replace(key, CLASS_MAP_KEY, 1) if is_class_map_entry(key) else line
        (override,) = parser.parse_overrides([parsed_line])
        loader.validate_sweep_overrides_legal([override], RunMode.RUN, from_shell=True)
        value = override.value()
        group = key.replace(".", "/")
        if isinstance(value, str) and (CONFIG_DIRECTORY / group).is_dir():
            raise UserError(
                f"'{key}' is a config group. Select one of its files with {group}={value}, "
                f"or a registered component with {key}.name={value}"
            )
        spec_assignments.append((key, value))
    try:
        config = loader.load_configuration(command, hydra_overrides, RunMode.RUN)
    except ValueError as error:  # Hydra's error for a group's choice that is not a string
        raise UserError(str(error)) from None
    OmegaConf.set_struct(config, False)
    assign_spec_options(config, spec_assignments)
    return config


def _revert_inapplicable_options(values: dict[str, Any], choices: DictConfig, config_dir: StrPath | None) -> None:
    """Give each `NOT_APPLICABLE` option in `values` the value from its component's own file, or else delete it."""
    keys = [key for key, value in flatten_config(values) if value == NOT_APPLICABLE]
    if not keys:
        return
    group_overrides = [
        f"{group!s}={choice}" for group, choice in choices.items() if choice and str(group).startswith("model")
    ]
    config_without_experiment = _load_config_tree("train", group_overrides, config_dir)
    for key in keys:
        *parent_keys, option = key.split(".")
        spec = reduce(getitem, parent_keys, values)
        spec[option] = OmegaConf.select(config_without_experiment, key, default=NOT_APPLICABLE)
        if spec[option] == NOT_APPLICABLE:
            del spec[option]


def _create_config_loader(config_dir: StrPath | None) -> ConfigLoaderImpl:
    search_path = create_config_search_path(str(CONFIG_DIRECTORY))
    if config_dir is not None:
        directory = os.path.abspath(os.path.expanduser(config_dir))
        if not os.path.isdir(directory):
            raise UserError(f"The config directory {directory} does not exist.")
        search_path.prepend("command-line", f"file://{directory}", anchor=SearchPathQuery(provider="schema"))
    return ConfigLoaderImpl(search_path)


@contextmanager
def _isolate_hydra_state() -> Iterator[None]:
    """Set Hydra's version base and the resolvers, and restore the caller's afterwards."""
    previous_version_base = version.getbase()
    previous_resolvers = dict(BaseContainer._resolvers)
    try:
        version.setbase(HYDRA_VERSION_BASE)
        register_resolvers()
        yield
    finally:
        version.VersionBase.instance().version_base = previous_version_base
        BaseContainer._resolvers.clear()
        BaseContainer._resolvers.update(previous_resolvers)
