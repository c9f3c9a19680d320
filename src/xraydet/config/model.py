"""The `model` group of a config."""

import os
import re
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field

from xraydet.config.base import BaseConfig

STAGE_NAMES = ("backbone", "encoder", "neck", "head")

MinLevel = Annotated[int, Field(ge=2, le=5)]
"""The index of a backbone's highest-resolution output. Level k, or Pk, has stride 2**k."""

HUB_PREFIX = "hf://"
HUB_NAME_PATTERN = re.compile(r"(?P<owner>[A-Za-z0-9][\w-]*)/[A-Za-z0-9][\w.-]*(?<!\.)", re.ASCII)
FILE_SUFFIX_PATTERN = re.compile(r"\.[A-Za-z]\w*$")


def _resolve_weights_source(source: str) -> str:
    """Return `hf://OWNER/NAME` or an absolute path, so that a stored config does not depend on the working directory.

    A bare OWNER/NAME is a path if OWNER exists locally, or if NAME has a suffix such as `.pt`.
    """
    if not source or source.startswith(HUB_PREFIX):
        return source
    match = HUB_NAME_PATTERN.fullmatch(source)
    if match and not os.path.lexists(match["owner"]) and not FILE_SUFFIX_PATTERN.search(source):
        return HUB_PREFIX + source
    return os.path.abspath(os.path.expanduser(source))


WeightsSource = Annotated[str, AfterValidator(_resolve_weights_source)]
"""The weights that a run starts from: a path, or the name of a model on the Hugging Face Hub."""


class ModelConfig(BaseConfig):
    """The spec of a meta-architecture. Further keys are its options, which its registry validates.

    Attributes:
        name: The registered meta-architecture.
        backbone: The spec of that stage, or None if the meta-architecture has no such option. Likewise `encoder`,
            `neck` and `head`.
    """

    model_config = ConfigDict(extra="allow")

    name: str = "detector"
    backbone: dict[str, Any] | None = None
    encoder: dict[str, Any] | None = None
    neck: dict[str, Any] | None = None
    head: dict[str, Any] | None = None

    def to_spec(self) -> dict[str, Any]:
        """Return the name and options for the registry of meta-architectures."""
        return {key: value for key, value in self.to_dict().items() if value is not None or key not in STAGE_NAMES}
