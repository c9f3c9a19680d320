"""Input and output faults that prevent a scan from getting the status `clear`."""

from typing import Literal, NamedTuple, get_args

from xraydet.errors import UserError

FatalCause = Literal["unreadable", "too_large", "non_finite_output", "missing_view"]
ContentCause = Literal[
    "too_small", "unknown_scale", "blank", "noise", "opaque_region", "constant_region", "truncated_content", "color"
]
Cause = Literal[FatalCause, ContentCause]


class Fault(NamedTuple):
    """One fault of a scan.

    Attributes:
        cause: Machine-readable category, as written to `predictions.json`.
        message: Description for the user.
    """

    cause: Cause
    message: str

    @property
    def is_fatal(self) -> bool:
        """Whether the model produced no detections to evaluate.

        After a non-fatal fault, detections still raise an alarm, but their absence does not clear the scan.
        """
        return self.cause in get_args(FatalCause)


class ScanError(UserError):
    """A scan has the status `error`.

    Attributes:
        cause: Machine-readable category, as written to `predictions.json`.
        message: Description for the user.
    """

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(cause, message)  # unpickling passes these back to the constructor
        self.cause = cause
        self.message = message

    def __str__(self) -> str:
        return self.message
