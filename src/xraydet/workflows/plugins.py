"""Importing the modules that the `plugins` option names."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from hashlib import blake2b
from pathlib import Path

from xraydet.errors import UserError


@contextmanager
def activate_plugins(names: Iterable[str]) -> Iterator[None]:
    """Import each plugin once. Its directory is on `sys.path` until the context exits, so it can import its siblings.

    Args:
        names: Each is the path of a Python file, or the name of a module that is installed or in the working directory.

    Raises:
        UserError: If a plugin, or a module that it imports, does not exist.
    """
    with ExitStack() as stack:
        for name in names:
            file = _find_plugin_file(name)
            directory = _get_module_path(file).parent if file else Path.cwd()
            stack.enter_context(_append_to_search_path(directory))
            try:
                if file:
                    _import_file(file)
                else:
                    importlib.import_module(name)
            except ModuleNotFoundError as error:
                raise UserError(
                    f"The plugin '{name}' cannot be imported: {error}. Give the path of its .py file."
                ) from None
        yield


def _find_plugin_file(name: str) -> Path | None:
    """Return the absolute path of the plugin's file, or None if `name` has to be imported as a module."""
    path = Path(name).expanduser()
    candidates = [path] if path.suffix == ".py" else [Path(f"{name}.py"), path / "__init__.py"]
    for candidate in candidates:
        if candidate.is_file():
            return candidate.resolve()
    if path.suffix == ".py":
        raise UserError(f"The plugin '{name}' cannot be imported: {path.absolute()} does not exist.")
    return None


def _get_module_path(file: Path) -> Path:
    """Return the path whose last part is the module's name: a package's directory, or `file` without its suffix."""
    return file.parent if file.name == "__init__.py" else file.with_suffix("")


def _import_file(file: Path) -> None:
    """Import `file` under its own name, as its siblings would. If another module has that name, use a unique one."""
    module_name = _get_module_path(file).name
    if _find_module_file(module_name) != file:
        module_name = f"xraydet_plugin_{blake2b(os.fsencode(file), digest_size=8).hexdigest()}"
    if module_name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(module_name, file)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[module_name] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[module_name]
        raise


def _find_module_file(module_name: str) -> Path | None:
    """Return the file that `import module_name` would load."""
    if module_name in sys.modules:
        origin = getattr(sys.modules[module_name], "__file__", None)
    else:
        spec = importlib.util.find_spec(module_name) if module_name.isidentifier() else None
        origin = spec.origin if spec else None
    return Path(origin).resolve() if origin else None


@contextmanager
def _append_to_search_path(directory: Path) -> Iterator[None]:
    entry = str(directory)
    is_new = entry not in sys.path
    if is_new:
        sys.path.append(entry)
    try:
        yield
    finally:
        if is_new and entry in sys.path:
            sys.path.remove(entry)
