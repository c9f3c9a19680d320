"""The command that installs one of xraydet's extras, for error messages."""

import os
import shlex
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path


def format_install_command(extra: str) -> str:
    """Return the shell command that adds `extra` to the running interpreter's environment, from any directory.

    The command names the interpreter, since the `pip` on PATH may belong to an environment without xraydet, and would
    then search the package index for that name. An environment that uv has created has no pip.
    """
    try:
        installer = distribution("xraydet").read_text("INSTALLER") or ""
        project = "xraydet"
    except PackageNotFoundError:  # a checkout on sys.path
        installer = ""
        project = str(Path(__file__).parents[2])
    if installer.strip() == "uv":
        arguments = ["uv", "pip", "install", "--python", sys.executable]
    else:
        arguments = [sys.executable, "-m", "pip", "install"]
    arguments.append(f"{project}[{extra}]")
    return subprocess.list2cmdline(arguments) if os.name == "nt" else shlex.join(arguments)
