"""The install commands in the errors for missing extras."""

import shlex
import sys
import tomllib
from importlib.metadata import PackageNotFoundError
from unittest.mock import Mock

import pytest
from hydra.errors import MissingConfigException

from tests.helpers import REPOSITORY_ROOT
from xraydet import extras
from xraydet.config.compose import EXTRAS_BY_HYDRA_PLUGIN, format_hydra_error


@pytest.mark.parametrize(
    ("installer", "expected_prefix"),
    [
        ("pip\n", ["/my env/python", "-m", "pip", "install"]),
        (None, ["/my env/python", "-m", "pip", "install"]),
        ("uv", ["uv", "pip", "install", "--python", "/my env/python"]),
    ],
)
def test_install_command_names_installer_and_interpreter(monkeypatch, installer, expected_prefix):
    monkeypatch.setattr(sys, "executable", "/my env/python")
    monkeypatch.setattr(extras, "distribution", lambda name: Mock(read_text=lambda file: installer))
    assert shlex.split(extras.format_install_command("timm")) == [*expected_prefix, "xraydet[timm]"]


def test_install_command_names_checkout_if_xraydet_is_not_installed(monkeypatch):
    monkeypatch.setattr(extras, "distribution", Mock(side_effect=PackageNotFoundError))
    assert f"{REPOSITORY_ROOT}[timm]" in extras.format_install_command("timm")


@pytest.mark.parametrize(("config_file", "extra"), EXTRAS_BY_HYDRA_PLUGIN.items())
def test_error_for_missing_hydra_plugin_names_declared_extra(config_file, extra):
    assert f"[{extra}]" in format_hydra_error(MissingConfigException("", config_file, ["basic"]))
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert extra in project["optional-dependencies"]
