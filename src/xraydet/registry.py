"""Registries of the components that a config or a checkpoint can select by name.

A component is selected by a spec: `{"name": ..., **options}`, or the name alone. The keyword-only parameters of its
constructor are the schema of its options. An option annotated `Annotated[Spec, SOME_REGISTRY]` is a nested spec. Only
registered names can be built, so a spec cannot refer to arbitrary code.
"""

import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError, ValidationInfo
from pydantic_core import CoreSchema, core_schema

from xraydet.errors import UserError, format_suggestions

Spec = str | Mapping[str, Any]
Metadata = dict[str, Any]

log = logging.getLogger(__name__)


class Registry:
    """The factories of one kind of component, by name.

    Args:
        kind: The noun for a component in error messages, such as "backbone".

    Attributes:
        metadata: For each name, the keyword arguments that were passed to `register`.
    """

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.metadata: dict[str, Metadata] = {}
        self._factories: dict[str, Callable[..., Any]] = {}

    def register[Factory: Callable[..., Any]](self, name: str, **metadata: Any) -> Callable[[Factory], Factory]:
        """Return a decorator that registers a class, or a function that returns a component.

        A module may register one of its own names again, as it does when it is reloaded or a notebook cell is rerun.
        A user's component hides a built-in one of the same name, with a warning, so a new built-in breaks no plugin.

        Args:
            name: The name by which a spec selects the component.
            **metadata: Declarations that can be read without building the component, such as `capture_safe=True`.

        Raises:
            UserError: If another of the user's modules has registered `name`.
        """

        def add_factory(factory: Factory) -> Factory:
            previous = self._factories.get(name, factory)
            if _is_built_in(previous) != _is_built_in(factory):
                user_factory = previous if _is_built_in(factory) else factory
                log.warning("The %s '%s' of %s hides the built-in one.", self.kind, name, user_factory.__module__)
                if user_factory is previous:
                    return factory
            elif previous.__module__ != factory.__module__:
                raise UserError(
                    f"The {self.kind} '{name}' is already registered, by {previous.__module__}. Use another name."
                )
            self._factories[name] = factory
            self.metadata[name] = metadata
            return factory

        return add_factory

    def get_names(self) -> list[str]:
        """Return the registered names in alphabetical order."""
        return sorted(self._factories)

    def get_factory(self, name: str) -> Callable[..., Any]:
        """Return the class or function that is registered as `name`."""
        return self._factories[name]

    def resolve_spec(self, spec: Spec) -> dict[str, Any]:
        """Validate `spec`, and return it as a dict with the defaults of all options, including nested ones.

        Checkpoints store resolved specs, so that a later change of a default does not affect them.

        Raises:
            UserError: If the name or an option is unknown, or an option's value does not match its annotation.
        """
        return self._resolve_spec(spec, [])

    def collect_metadata(self, spec: Spec) -> list[Metadata]:
        """Return the metadata of the component that `spec` selects, followed by that of all nested components."""
        collected: list[Metadata] = []
        self._resolve_spec(spec, collected)
        return collected

    def build(self, spec: Spec, *inputs: Any) -> Any:
        """Construct the component that `spec` selects.

        Args:
            spec: Its name and options.
            *inputs: The positional arguments that the caller passes to every component of this kind.
        """
        options = self.resolve_spec(spec)
        name = options.pop("name")
        factory = self._factories[name]
        try:
            inspect.signature(factory).bind(*inputs, **options)
        except TypeError as error:
            raise UserError(
                f"The {self.kind} '{name}' must take {len(inputs)} positional arguments here, and does not: {error}."
            ) from None
        return factory(*inputs, **options)

    def __get_pydantic_core_schema__(self, _source_type: Any, _handler: Any) -> CoreSchema:
        """Make pydantic resolve a value that is annotated with this registry."""

        def resolve_nested_spec(spec: Any, info: ValidationInfo) -> dict[str, Any]:
            if not isinstance(spec, str | Mapping):
                raise ValueError(
                    f"expected a registered {self.kind}, as a name or as a mapping with `name` and options"
                )
            return self._resolve_spec(spec, [] if info.context is None else info.context)

        return core_schema.with_info_plain_validator_function(resolve_nested_spec)

    def _resolve_spec(self, spec: Spec, collected_metadata: list[Metadata]) -> dict[str, Any]:
        options = {"name": spec} if isinstance(spec, str) else dict(spec)
        name = str(options.pop("name", None))
        if name not in self._factories:
            raise UserError(
                f"Unknown {self.kind} '{name}'. {format_suggestions(name, self._factories)} "
                "If it is your own, import its module first; on the command line, add plugins=[your_module]."
            )
        collected_metadata.append(self.metadata[name])
        signature = inspect.signature(self._factories[name], eval_str=True)
        parameters = {key: value for key, value in signature.parameters.items() if value.kind is value.KEYWORD_ONLY}
        for key in options:
            if key not in parameters:
                suggestions = format_suggestions(str(key), parameters)
                raise UserError(f"The {self.kind} '{name}' has no option '{key}'. {suggestions}")
        resolved: dict[str, Any] = {"name": name}
        for key, parameter in parameters.items():
            value = options.get(key, parameter.default)
            resolved[key] = self._validate_option(name, parameter, value, collected_metadata)
        return resolved

    def _validate_option(
        self, name: str, parameter: inspect.Parameter, value: Any, collected_metadata: list[Metadata]
    ) -> Any:
        if value is parameter.empty:
            raise UserError(f"The {self.kind} '{name}' needs the option '{parameter.name}'.")
        if parameter.annotation is parameter.empty:
            return value
        adapter = TypeAdapter(parameter.annotation, config={"coerce_numbers_to_str": True})
        try:
            return adapter.validate_python(value, context=collected_metadata)
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
            raise UserError(f"The {self.kind} '{name}' cannot take {parameter.name}={value!r}. {reason}.") from None


def _is_built_in(factory: Callable[..., Any]) -> bool:
    return factory.__module__.startswith("xraydet.")


META_ARCHITECTURES = Registry("meta-architecture")
BACKBONES = Registry("backbone")
ENCODERS = Registry("encoder")
NECKS = Registry("neck")
HEADS = Registry("head")
ATTENTION_BLOCKS = Registry("attention block")
BOX_LOSSES = Registry("box loss")
ASSIGNERS = Registry("assigner")
MATCHERS = Registry("matcher")
CRITERIA = Registry("criterion")
DATASETS = Registry("dataset")
TRANSFORMS = Registry("transform")
OPTIMIZERS = Registry("optimizer")
SCHEDULERS = Registry("scheduler")
CALLBACKS = Registry("callback")
