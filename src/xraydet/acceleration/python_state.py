"""Detecting changes of the Python state that a model's code can read, and that a CUDA graph would freeze."""

import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from operator import is_
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

MAX_DEPTH = 5
"""The number of references that are followed from a module."""
MAX_CONTAINER_LENGTH = 10_000
"""Of a longer container or array, only the length is watched."""

_LIBRARY_PACKAGES = sys.stdlib_module_names | {"torch", "numpy", "pydantic"}
_SCALAR_TYPES = (int, float, str, bytes, type(None), np.generic, torch.dtype, torch.device)
_UNWATCHED_MODULE_ATTRIBUTES = vars(nn.Module()).keys() - {
    *("_parameters", "_buffers", "_modules"),
    *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
}


class PythonStateSnapshot:
    """The attributes of `model`'s modules, and the class attributes, globals and closures that their code names.

    The values of tensors on `device` are not part of it, since a replay reads them anew. Their addresses are.

    Attributes:
        device_tensors: The tensors on `device` that were found.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.device_tensors: list[Tensor] = []
        self._device_type = device.type
        self._visited: dict[int, Any] = {}
        self._containers: list[tuple[str, Any, Any]] = []  # the path, the container, and a shallow copy
        self._probes: list[tuple[str, Callable[[], Any], Any]] = []  # the path, a getter, and its result
        self._visit(model, "model", 0)
        self._live_views = [_get_values(container) for _, container, _ in self._containers]
        self._values = list(chain.from_iterable(self._live_views))

    def find_change(self) -> str | None:
        """Return the name of something that has changed, or None. This is fast enough to precede every replay."""
        for path, get_value, value in self._probes:
            if not _is_equal(get_value(), value):
                return path
        values = list(chain.from_iterable(self._live_views))
        if len(values) == len(self._values) and all(map(is_, values, self._values)):
            return None
        for path, container, copy in self._containers:
            if isinstance(container, dict):
                for key in container.keys() | copy.keys():
                    if key not in container or key not in copy or not _is_equal(container[key], copy[key]):
                        return _join_path(path, key)
            elif not _is_equal(tuple(container), copy):
                return path
        self._values = values  # equal values were assigned
        return None

    def _add_probe(self, path: str, get_value: Callable[[], Any]) -> None:
        self._probes.append((path, get_value, get_value()))

    def _visit(self, value: Any, path: str, depth: int) -> None:
        if isinstance(value, _SCALAR_TYPES) or depth > MAX_DEPTH or id(value) in self._visited:
            return
        self._visited[id(value)] = value
        if isinstance(value, nn.Module):
            self._visit_container(vars(value), path, 0, skipped_keys=_UNWATCHED_MODULE_ATTRIBUTES)
            self._visit(type(value), path, 0)
        elif isinstance(value, Tensor):
            self._visit_tensor(value, path)
        elif isinstance(value, dict | list | set | deque | tuple):
            self._visit_container(value, path, depth)
        elif isinstance(value, type | FunctionType):
            self._visit_code(value, depth)
        elif isinstance(value, MethodType):
            self._visit((value.__self__, value.__func__), path, depth)
        elif isinstance(value, partial):
            self._visit((value.func, value.args, value.keywords), path, depth)
        elif isinstance(value, staticmethod | classmethod | property):
            self._visit(value.fget if isinstance(value, property) else value.__func__, path, depth)
        elif get_state := _get_state_getter(value):
            self._add_probe(path, get_state)
        elif isinstance(value, SimpleNamespace | Namespace) or not _is_library(type(value).__module__):
            self._visit_container(getattr(value, "__dict__", {}), path, depth)
            self._visit(type(value), path, depth)

    def _visit_tensor(self, tensor: Tensor, path: str) -> None:
        if tensor.layout != torch.strided:
            return
        if tensor.device.type == self._device_type:
            self.device_tensors.append(tensor)
            self._add_probe(path, lambda: tensor.data_ptr() * 2 + tensor.requires_grad)
        elif tensor.is_cpu and tensor.numel() <= MAX_CONTAINER_LENGTH:
            self._add_probe(path, lambda: repr(tensor.tolist()))

    def _visit_container(self, container: Any, path: str, depth: int, skipped_keys: Container[Any] = ()) -> None:
        if len(container) > MAX_CONTAINER_LENGTH:
            self._add_probe(path, container.__len__)
            return
        is_dict = isinstance(container, dict)
        if not isinstance(container, tuple):
            self._containers.append((path, container, dict(container) if is_dict else tuple(container)))
        for key, item in list(container.items() if is_dict else enumerate(container)):
            if key not in skipped_keys:
                self._visit(item, _join_path(path, key), depth + 1)

    def _visit_code(self, definition: Any, depth: int) -> None:
        """Watch the attributes of a user's class, or the closure, defaults and globals of a user's function."""
        module_name = definition.__module__ or ""
        if isinstance(definition, FunctionType):
            for name, cell in zip(definition.__code__.co_freevars, definition.__closure__ or (), strict=True):
                self._visit_variable(partial(_get_cell_contents, cell), name, depth)
        if _is_library(module_name) or module_name.startswith("xraydet."):
            return
        if isinstance(definition, type):
            names = [name for name in vars(definition) if name == "__call__" or not name.startswith("__")]
            self._visit_namespace(vars(definition), names, definition.__name__, depth)
            self._visit(definition.__bases__, definition.__name__, depth - 1)
            return
        self._visit(definition.__defaults__, f"the default arguments of {definition.__qualname__}", depth)
        self._visit_container(vars(definition), definition.__qualname__, depth)
        names = sorted(_collect_names(definition.__code__))
        self._visit_namespace(definition.__globals__, names, module_name, depth)
        for imported in map(definition.__globals__.get, names):
            if isinstance(imported, ModuleType) and not _is_library(imported.__name__):
                self._visit_namespace(vars(imported), names, imported.__name__, depth)

    def _visit_namespace(self, namespace: Mapping[str, Any], names: Iterable[str], path: str, depth: int) -> None:
        for name in names:
            if name in namespace:
                self._visit_variable(partial(namespace.get, name), f"{path}.{name}", depth)

    def _visit_variable(self, get_value: Callable[[], Any], path: str, depth: int) -> None:
        self._add_probe(path, get_value)
        self._visit(get_value(), path, depth + 1)


def _get_state_getter(value: Any) -> Callable[[], Any] | None:
    """Return a function that reads the state of an object whose attributes do not show it, or None."""
    if isinstance(value, np.ndarray):
        return value.tobytes if value.size <= MAX_CONTAINER_LENGTH else value.__len__
    if isinstance(value, random.Random):
        return object if isinstance(value, random.SystemRandom) else value.getstate
    if isinstance(value, np.random.Generator):
        return lambda: repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return lambda: repr(value.get_state())
    if isinstance(value, torch.Generator):
        return lambda: value.get_state().numpy().tobytes()
    if hasattr(type(value), "cache_info"):  # an LRU cache may evict a tensor that a graph reads
        return lambda: value.cache_info().misses
    # An iterator's state cannot be read. No two results of `object()` are equal, so it always counts as changed.
    return object if isinstance(value, Iterator) else None


def _is_equal(value: Any, other: Any) -> bool:
    if value is other:
        return True
    if type(value) is not type(other):
        return False
    if isinstance(value, tuple):
        return len(value) == len(other) and all(map(_is_equal, value, other))
    return isinstance(value, _SCALAR_TYPES) and bool(value == other)


def _is_library(module_name: str) -> bool:
    return module_name.partition(".")[0] in _LIBRARY_PACKAGES


def _get_values(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _get_cell_contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is unbound
        return None


def _collect_names(code: CodeType) -> set[str]:
    """Return the global and attribute names in `code` and in its nested functions."""
    nested_names = (_collect_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested_names)


def _join_path(path: str, key: Any) -> str:
    return path if key in ("_modules", "_parameters", "_buffers") else f"{path}.{key}"
