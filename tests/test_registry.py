import importlib
import sys
from pathlib import Path
from typing import Annotated

import pytest

from xraydet.errors import UserError
from xraydet.modeling import NECKS
from xraydet.registry import Registry, Spec

INNER = Registry("inner part")
OUTER = Registry("outer part")


@INNER.register("leaf", capture_safe=True)
def build_leaf(*, size: int = 1):
    return size


@OUTER.register("node")
def build_node(offset, *, children: list[Annotated[Spec, INNER] | None] = ("leaf",)):
    return [child and offset + INNER.build(child) for child in children]


def test_resolve_spec_fills_in_nested_defaults():
    assert OUTER.resolve_spec("node") == {"name": "node", "children": [{"name": "leaf", "size": 1}]}


def test_build_passes_inputs_and_validated_nested_options():
    assert OUTER.build({"name": "node", "children": [{"name": "leaf", "size": "3"}, None]}, 10) == [13, None]


def test_collect_metadata_includes_nested_components():
    assert OUTER.collect_metadata("node") == [{}, {"capture_safe": True}]


@pytest.mark.parametrize(
    ("child", "message"),
    [
        ("leef", "Unknown inner part 'leef'. Did you mean 'leaf'"),
        ({"name": "leaf", "sise": 2}, "no option 'sise'. Did you mean 'size'"),
        ({"name": "leaf", "size": "big"}, "cannot take size='big'"),
        (3, "expected a registered inner part"),
    ],
)
def test_invalid_nested_spec_raises_user_error(child, message):
    with pytest.raises(UserError, match=message):
        OUTER.resolve_spec({"name": "node", "children": [child]})


def test_reloaded_module_replaces_its_components_and_other_modules_cannot(monkeypatch):
    source = "from xraydet.registry import NECKS\nNECKS.register('reloaded')(lambda: {})\n"
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("reloaded_plugin.py").write_text(source.format(1))
    Path("other_plugin.py").write_text(source.format(3))
    module = importlib.import_module("reloaded_plugin")
    Path("reloaded_plugin.py").write_text(source.format(2))
    assert importlib.reload(module).NECKS.build("reloaded") == 2
    with pytest.raises(UserError, match="already registered, by reloaded_plugin"):
        importlib.import_module("other_plugin")


@pytest.mark.parametrize("order", [1, -1])
def test_user_component_hides_built_in_one_in_either_import_order(order, caplog):
    def build_user_neck():
        return "user"

    registry = Registry("neck")
    for factory in [NECKS.get_factory("fpn"), build_user_neck][::order]:
        registry.register("fpn")(factory)
    assert registry.build("fpn") == "user"
    assert "hides the built-in one" in caplog.text
