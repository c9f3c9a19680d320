"""The options of `xraydet report`."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from xraydet.config.base import SplitName, StringList
from xraydet.config.schema import CommandConfig


class ReportConfig(CommandConfig):
    """The options of `xraydet report`."""

    runs: StringList
    baseline: str | None
    split: SplitName | None
    resamples: Annotated[int, Field(ge=100, le=100_000)]
    names: StringList = Field(default_factory=list)
    published: Literal[True, False, "matching"] = False
    published_dataset: str | None = None
    plots: bool = True
    max_scans: NonNegativeInt = 200
