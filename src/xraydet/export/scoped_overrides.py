"""Temporary overrides of process-wide state, which silence the export libraries' telemetry and logs."""

import logging
import os
import sys
from collections.abc import Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any


def override_environment_variable(name: str, value: str) -> AbstractContextManager[None]:
    """Set an environment variable within the context."""
    return _override_entry(os.environ, name, value)


def block_import(module_name: str) -> AbstractContextManager[None]:
    """Make importing `module_name` raise ModuleNotFoundError within the context."""
    return _override_entry(sys.modules, module_name, None)


@contextmanager
def suppress_log_warnings(logger_name: str) -> Iterator[None]:
    """Set a logger's level to ERROR within the context."""
    logger = logging.getLogger(logger_name)
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)


@contextmanager
def _override_entry(mapping: MutableMapping[str, Any], key: str, value: Any) -> Iterator[None]:
    """Unlike `unittest.mock.patch.dict`, this keeps other changes, such as the modules imported in the context."""
    previous_entry = {key: mapping[key]} if key in mapping else {}
    mapping[key] = value
    try:
        yield
    finally:
        mapping.pop(key, None)
        mapping.update(previous_entry)
