"""Each plugin is imported once, whatever its file name."""

import sys
from pathlib import Path

import pytest

from tests.helpers import write_file
from xraydet.errors import UserError
from xraydet.workflows.plugins import activate_plugins


@pytest.fixture(autouse=True)
def _restore_import_state(tmp_path):
    yield
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__file__") if module else None):
            del sys.modules[name]


def write_plugin(path, prefix=""):
    write_file(path, f"{prefix}\nwith open('imports.txt', 'a') as file:\n    print({path!r}, file=file)\n")


def import_plugins(names):
    with activate_plugins(names):
        pass


def read_imports():
    return Path("imports.txt").read_text().split()


def test_plugins_with_equal_file_names_are_each_imported_once():
    paths = ["a/parts.py", "b/parts.py"]
    for path in paths:
        write_plugin(path)
    import_plugins([*paths, *paths])
    assert read_imports() == paths


@pytest.mark.parametrize("name", ["json.py", "json", "timm.py", "my.parts.py"])
def test_plugin_named_like_another_module_is_imported_without_replacing_it(name):
    path = name.removesuffix(".py") + ".py"
    write_plugin(path)
    json_module = sys.modules["json"]
    import_plugins([name])
    assert read_imports() == [path]
    assert sys.modules["json"] is json_module


def test_plugin_that_a_sibling_imports_is_not_imported_again():
    write_plugin("parts/blocks.py")
    write_plugin("parts/necks.py", prefix="import blocks")
    import_plugins(["parts/necks.py", "parts/blocks.py"])
    assert read_imports() == ["parts/blocks.py", "parts/necks.py"]


def test_plugin_directory_is_on_search_path_only_while_active():
    write_plugin("parts/blocks.py")
    write_plugin("parts/necks.py", prefix="def import_blocks():\n    import blocks")
    search_path = sys.path.copy()
    with activate_plugins(["parts/necks.py"]):
        sys.modules["necks"].import_blocks()
    assert read_imports() == ["parts/necks.py", "parts/blocks.py"]
    assert sys.path == search_path


def test_package_plugin_can_import_relatively():
    write_plugin("package/inner.py")
    write_file("package/__init__.py", "from . import inner")
    import_plugins(["package"])
    assert read_imports() == ["package/inner.py"]


@pytest.mark.parametrize("name", ["absent", "absent/json.py"])
def test_missing_plugin_raises_user_error(name):
    with pytest.raises(UserError, match="cannot be imported"):
        import_plugins([name])
