"""A command's flags, and the conversion of errors to exit codes."""

import sys
from argparse import ArgumentError, ArgumentParser

from xraydet.cli import HELP_FLAGS
from xraydet.cli.help import format_help
from xraydet.cli.process import run_tuned_workflow
from xraydet.cli.sweep import run_hydra_main
from xraydet.config.compose import compose_config
from xraydet.config.overrides import has_sweep_override
from xraydet.errors import TrainingInterrupted, UserError


def run_command(command: str, arguments: list[str]) -> None:
    """Run `command`, and exit with a message and no traceback after a user's error or an interruption."""
    try:
        _dispatch_arguments(command, arguments)
    except (UserError, OSError, ArgumentError) as error:
        sys.exit(f"Error: {error}")
    except TrainingInterrupted as interruption:
        print(interruption.message, file=sys.stderr)
        sys.exit(interruption.code)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


def _dispatch_arguments(command: str, arguments: list[str]) -> None:
    """Print the help or run one job. Sweeps, and Hydra's other flags and runtime options, go to `hydra.main`."""
    parser = ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument(*HELP_FLAGS, action="store_true")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--cfg", "-c")  # Declared so that `-c` is not taken for an abbreviation of `-cd`.
    flags, overrides = parser.parse_known_args(arguments)
    if flags.help:
        print(format_help(command, overrides, flags.config_dir))
        return
    has_hydra_flag = flags.multirun or flags.cfg or any(override.startswith("-") for override in overrides)
    if not has_hydra_flag and not has_sweep_override(overrides):
        composition = compose_config(command, overrides, flags.config_dir)
        if not composition.needs_hydra_runtime:
            run_tuned_workflow(command, composition)
            return
    run_hydra_main(command, arguments, flags.config_dir, is_sweep=flags.multirun)
