"""The options of `xraydet convert`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from xraydet.config.base import AbsolutePath, SplitName
from xraydet.config.schema import CommandConfig

SplitNames = Annotated[
    list[SplitName], BeforeValidator(lambda value: [value] if isinstance(value, str) else value), Field(min_length=1)
]


class ConvertConfig(CommandConfig):
    """The options of `xraydet convert`."""

    data: dict[str, Any]
    run: AbsolutePath | None
    format: Literal["yolo", "coco"]
    splits: SplitNames | None
    images: Literal["copy", "symlink"]
    keep_unboxed_threats: bool
