"""The `data` group of a config."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from xraydet.config.base import (
    AbsolutePath,
    BaseConfig,
    ProperFraction,
    StringList,
    WhiteLevel,
)


def _validate_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise PydanticCustomError("pattern", "It is not a regular expression: {cause}", {"cause": str(error)}) from None
    return pattern


SPLITTING_OPTIONS = ("split_seed", "group_duplicates", "group_by", "folds", "fold")
"""The options that determine the splits that xraydet draws."""

ClassName = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
RegularExpression = Annotated[str, AfterValidator(_validate_pattern)]


class DataConfig(BaseConfig):
    """The options of every dataset. Further keys are options of the reader, which validates them.

    `name` is empty if no dataset is selected, which suffices to build a model or to resume a run.

    `predicted_classes` is set by the commands that take a model or predictions. It has the names that `class_map` may
    use besides those of the dataset, or is None if they are unknown.
    """

    model_config = ConfigDict(extra="allow")

    name: str
    root: AbsolutePath
    lists: AbsolutePath | None = None
    split_seed: NonNegativeInt = 0
    group_duplicates: bool = True
    group_by: RegularExpression | None = None
    folds: Annotated[int, Field(ge=2)] | None = None
    fold: NonNegativeInt = 0
    allow_overlap: bool = False
    class_map: dict[ClassName, ClassName | None] | None = None
    crowd: Literal["ignore", "object"] | None = None
    exif_frame: Literal["upright", "stored"] | None = None
    limit: PositiveInt | None = None
    skip_bad: bool = False
    benign_share: ProperFraction | None = None
    white_level: WhiteLevel = None
    views: StringList = Field(default_factory=list)
    predicted_classes: list[str] | None = Field(default_factory=list, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _allow_unselected_dataset(cls, values: Any) -> Any:
        if isinstance(values, dict) and not values.get("name"):
            return values | {"name": "", "root": values.get("root") or ""}
        return values

    @field_validator("fold")
    @classmethod
    def _validate_fold(cls, fold: int, info: ValidationInfo) -> int:
        # Without a dataset, `folds` comes from a stored run later.
        if info.data.get("name") and fold >= (info.data.get("folds") or 1):
            raise PydanticCustomError("fold", "It counts from 0, and data.folds must be set to a larger number")
        return fold
