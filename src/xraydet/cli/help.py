"""The text of `xraydet COMMAND --help`. Hydra's own help is much slower, because of how it lists the groups."""

from collections import defaultdict
from pathlib import Path

import yaml

from xraydet.cli import COMMANDS
from xraydet.config.compose import CONFIG_DIRECTORY, compose_config


def format_help(command: str, overrides: list[str], config_dir: str | None) -> str:
    """Return the command's usage, the choices of each group, and its options with `overrides` applied."""
    choices = _list_group_choices([CONFIG_DIRECTORY, Path(config_dir or CONFIG_DIRECTORY).expanduser()])
    group_listing = "".join(f"{group}: {', '.join(sorted(choices[group]))}\n" for group in sorted(choices))
    values = compose_config(command, overrides, config_dir, resolve=False).values
    return (
        f"xraydet {command}: {COMMANDS[command]}.\n\n"
        "Set an option with key=value or a.b=value. Choose from a group with group=choice.\n"
        "With --multirun, key=1,2,3 runs a job for each value.\n"
        f"The files in {CONFIG_DIRECTORY} describe every option.\n\n"
        f"Groups:\n{group_listing}\nOptions:\n{yaml.safe_dump(values, sort_keys=False, allow_unicode=True)}"
    )


def _list_group_choices(config_directories: list[Path]) -> dict[str, set[str]]:
    """Return the choices by group name."""
    choices = defaultdict(set)
    for directory in set(config_directories):
        for file in directory.glob("*/**/*.yaml"):
            choices[file.parent.relative_to(directory).as_posix()].add(file.stem)
    return choices
