"""The error of a workflow that has a partial result."""

from typing import Any

from xraydet.errors import UserError


class IncompleteResultError(UserError):
    """A command has written its results, but some scans have the status `error` or lack their picture.

    Attributes:
        result: What the command would otherwise have returned.
    """

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result
