"""The version string that checkpoints and results record."""

import subprocess
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from shutil import which


@cache
def get_code_version() -> str:
    """Return the package version, followed in a git checkout by the commit: `0.1.0+3ea84bc-dirty`."""
    try:
        package_version = version("xraydet")
    except PackageNotFoundError:
        package_version = "uninstalled"
    repository_root = Path(__file__).parents[2]
    if not (repository_root / ".git").exists() or not which("git"):
        return package_version
    command = ["git", "describe", "--always", "--dirty"]
    commit = subprocess.run(command, cwd=repository_root, capture_output=True, text=True, check=False).stdout.strip()
    return f"{package_version}+{commit}" if commit else package_version
