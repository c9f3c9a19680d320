"""The base class of all configs, the types of their values, and validation."""

import os
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from xraydet.errors import UserError, format_suggestions

DEFAULT_PAD_VALUE = 114
"""The gray level of the padding around a scan."""
DEFAULT_VIEW_NAMES = ("OL", "SD")
"""The file name suffixes of the two views in DvXray."""

Fraction = Annotated[float, Field(ge=0, le=1)]
ProperFraction = Annotated[float, Field(ge=0, lt=1)]
TransformerWidth = Annotated[int, Field(gt=0, le=2048, multiple_of=32)]
ImageSide = Annotated[int, Field(ge=64, le=8192)]
ImageSize = Annotated[
    tuple[ImageSide, ImageSide], BeforeValidator(lambda size: size if isinstance(size, list | tuple) else (size, size))
]
StringList = Annotated[list[str], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
AbsolutePath = Annotated[str, AfterValidator(lambda path: path and os.path.abspath(os.path.expanduser(path)))]
WhiteLevel = Annotated[int, Field(gt=0, le=65535)] | None
Precision = Literal["auto", "fp32", "bf16", "fp16"]
AutoBool = Literal[True, False, "auto"]
GrayLevel = Annotated[int, Field(ge=0, le=255)]
Thresholds = Fraction | dict[str, Fraction] | None  # one value for all classes, or values by class name
EvaluationProtocol = Literal["coco", "paper", "voc"]
ResizeMode = Literal["letterbox", "stretch"]
SplitName = Literal["train", "val", "test"]


class BaseConfig(BaseModel):
    """An immutable, validated group of options. Unknown keys are errors."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, defer_build=True
    )

    def to_dict(self) -> dict[str, Any]:
        """Return the options as nested JSON-compatible values."""
        # `model_copy` does not validate, so a value may be a Path or a NumPy scalar. Validation accepts their strings.
        return self.model_dump(mode="json", warnings=False, fallback=str)


def validate_config[Schema: BaseModel](schema: type[Schema], values: Any, *, prefix: str = "") -> Schema:
    """Return `values` as an instance of `schema`.

    Args:
        schema: The config class.
        values: The options as nested plain values.
        prefix: The text before each key in error messages, such as "data.".

    Raises:
        UserError: With one line for each invalid option.
    """
    try:
        return schema.model_validate(values)
    except ValidationError as failure:
        messages = [_format_validation_error(schema, error, prefix) for error in failure.errors()]
        raise UserError("\n".join(dict.fromkeys(messages))) from None


def _format_validation_error(schema: type[BaseModel], error: Mapping[str, Any], prefix: str) -> str:
    key_parts = [part for part in error["loc"] if isinstance(part, str)]
    key = prefix + ".".join(key_parts)
    if error["type"] == "extra_forbidden":
        known_keys = _list_field_names(schema, key_parts[:-1])
        advice = format_suggestions(key_parts[-1], known_keys) if known_keys else "--help lists them all."
        return f"There is no option '{key}'. {advice}"
    if error["type"] == "missing" or error["input"] is None:
        return f"'{key}' needs a value: add {key}=..."
    return f"{key} cannot be {error['input']!r}. {error['msg']}."


def _list_field_names(schema: Any, key_parts: list[str]) -> list[str]:
    """Return the field names of the config class at `key_parts` below `schema`, or none if there is no such class."""
    fields = getattr(schema, "model_fields", {})
    if not key_parts:
        return list(fields)
    return _list_field_names(fields[key_parts[0]].annotation, key_parts[1:]) if key_parts[0] in fields else []


def flatten_config(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each option in nested `values`."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten_config(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
