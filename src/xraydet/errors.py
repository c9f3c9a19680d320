"""Exceptions for invalid input and for requested interruptions. Any other exception is a bug."""

import os
from collections.abc import Iterable
from difflib import get_close_matches

INTERRUPTED_EXIT_CODE = 130  # 128 + SIGINT, as a shell reports it


class UserError(Exception):
    """Invalid input. The message names the cause and the remedy; commands print it without a traceback."""


class FileError(UserError):
    """A file is invalid, or cannot be read or written.

    Attributes:
        file: Path of the file.
        message: The cause and the remedy, without the path.
        line: One-based line number, if the error has one.
    """

    def __init__(self, file: str | os.PathLike[str], message: str, line: int | None = None) -> None:
        super().__init__(file, message, line)  # unpickling passes these back to the constructor
        self.file = os.fspath(file)
        self.message = message
        self.line = line

    def __str__(self) -> str:
        location = f"{self.file}, line {self.line}" if self.line else self.file
        return f"{location}: {self.message}"


class TrainingInterrupted(SystemExit):
    """Training saved a checkpoint and stopped on request.

    It derives from `SystemExit` because Hydra continues a sweep after an `Exception`.
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message
        self.code = INTERRUPTED_EXIT_CODE


def format_suggestions(unknown_name: str, valid_names: Iterable[str]) -> str:
    """Return the end of an error message: the closest match to `unknown_name`, if any, and all `valid_names`."""
    sorted_names = sorted(valid_names)
    close_matches = get_close_matches(unknown_name, sorted_names, n=1)
    hint = f"Did you mean '{close_matches[0]}'? " if close_matches else ""
    return f"{hint}Choose from: {', '.join(sorted_names) or '(none)'}."
