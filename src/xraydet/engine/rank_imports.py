"""Making the caller's registered components available in the ranks, which start as new interpreters."""

import importlib
from collections.abc import Mapping
from contextlib import suppress

from xraydet import registry
from xraydet.errors import UserError

ComponentModules = Mapping[tuple[str, str], str]
"""The name of the defining module, by a component's kind and name."""

IMPORT_REMEDY = "Define it at the top level of the script or of an importable module, or use devices=1."


def get_component_modules() -> ComponentModules:
    """Return the modules of the components that are registered in this process, apart from the built-in ones."""
    registries = [value for value in vars(registry).values() if isinstance(value, registry.Registry)]
    modules = {(each.kind, name): each.get_factory(name).__module__ for each in registries for name in each.get_names()}
    return {component: module for component, module in modules.items() if not module.startswith("xraydet.")}


def import_component_modules(parent_components: ComponentModules) -> None:
    """Import the modules that registered `parent_components`, where that is possible.

    A failure is not an error yet: the job may not use the component, or may import it by path through `plugins`.
    """
    for module_name in dict.fromkeys(parent_components.values()):
        with suppress(Exception):
            importlib.import_module(module_name)


def explain_missing_component(error: UserError, parent_components: ComponentModules) -> UserError:
    """Return `error`, or a clearer one if it is about one of `parent_components` that this rank does not have."""
    for (kind, name), module_name in parent_components.items():
        if f"Unknown {kind} '{name}'" in str(error):
            return UserError(
                f"The {kind} '{name}' is registered in {module_name}, where the ranks cannot import it: each one is a "
                f"new process, which runs no notebook cell or function body of the caller. {IMPORT_REMEDY}"
            )
    return error
