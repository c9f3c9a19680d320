"""Size-limited file reading and atomic file writing. Every failure is a `FileError`."""

import csv
import io
import json
import os
import re
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from hashlib import blake2b
from pathlib import Path
from typing import IO, Any

import yaml

from xraydet.errors import FileError

MIB = 2**20
MAX_TEXT_BYTES = 1024 * MIB
MAX_YAML_BYTES = 1 * MIB
MAX_NAME_PREFIX_LENGTH = 64
REPLACE_TIMEOUT_SECONDS = 30 if sys.platform == "win32" else 0
REPLACE_RETRY_SECONDS = 0.1

StrPath = str | os.PathLike[str]


def read_bytes(path: StrPath, max_bytes: int) -> bytes:
    """Return the content of a regular file.

    Raises:
        FileError: The file is missing, unreadable, not a regular file, or larger than `max_bytes`.
    """
    try:
        file_status = os.stat(path)
        # Opening a FIFO would block. A directory gets the operating system's message from open().
        if not (stat.S_ISREG(file_status.st_mode) or stat.S_ISDIR(file_status.st_mode)):
            raise FileError(path, "It is not a regular file.")
        size = file_status.st_size
        if size > max_bytes:
            raise FileError(
                path, f"Its size is {size / MIB:,.0f} MiB, and the limit for such a file is {max_bytes // MIB} MiB."
            )
        with open(path, "rb") as file:
            return file.read(size)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and os.path.islink(path):
            raise FileError(path, f"It is a dangling link to {os.readlink(path)}.") from None
        raise FileError(path, f"It cannot be read: {error.strerror}.") from None


def read_lines(path: StrPath, max_bytes: int = MAX_TEXT_BYTES) -> Iterator[tuple[int, str]]:
    """Return the one-based line number and the stripped text of each non-blank line of a UTF-8 file."""
    try:
        text = read_bytes(path, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise FileError(path, "It is not UTF-8 text. Save it as UTF-8.") from None
    stripped_lines = map(str.strip, text.splitlines())
    return ((line_number, line) for line_number, line in enumerate(stripped_lines, 1) if line)


def read_json(path: StrPath, max_bytes: int = MAX_TEXT_BYTES) -> Any:
    """Parse a JSON file of at most `max_bytes`."""
    try:
        return json.loads(read_bytes(path, max_bytes))
    except (ValueError, RecursionError) as error:
        raise FileError(path, f"It is not valid JSON: {error}.") from None


class _UniqueKeyComposer(yaml.composer.Composer):
    """Rejects a repeated key, of which PyYAML would keep the last value."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        first_nodes: dict[tuple[str, str], yaml.Node] = {}
        for key_node, _ in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                continue
            first_node = first_nodes.setdefault((key_node.tag, key_node.value), key_node)
            if first_node is not key_node:
                problem = f"the key `{key_node.value}` repeats that in line {first_node.start_mark.line + 1}"
                raise yaml.composer.ComposerError(problem=problem, problem_mark=key_node.start_mark)
        return node


class _TypedLoader(_UniqueKeyComposer, yaml.SafeLoader):
    """Converts scalars to numbers, booleans and None."""


class _StringLoader(_UniqueKeyComposer, yaml.BaseLoader):
    """Keeps scalars as strings."""


def read_yaml(path: StrPath, *, convert_scalars: bool = True) -> Any:
    """Parse a YAML file of at most `MAX_YAML_BYTES`, without constructing Python objects that it names.

    Args:
        path: Path of the file.
        convert_scalars: Whether to convert scalars to numbers, booleans and None. If False, every scalar is a string,
            so that class names such as `no` and `007` are preserved.

    Raises:
        FileError: The file cannot be read, is not valid YAML, or repeats a key in a mapping.
    """
    loader = _TypedLoader if convert_scalars else _StringLoader
    try:
        return yaml.load(read_bytes(path, MAX_YAML_BYTES), loader)
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else None
        raise FileError(path, f"It is not valid YAML: {error.problem}.", line_number) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise FileError(path, f"It is not valid YAML: {error}.") from None


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary binary file that replaces `path` once the block has ended and the content is on disk.

    Missing parent directories are created. If the block raises, an existing file at `path` is unchanged.
    """
    temporary_path = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace_file(temporary_path, path)
    except OSError as error:
        raise FileError(path, f"It cannot be written: {error.strerror}. Any earlier version is intact.") from None
    finally:
        temporary_path.unlink(missing_ok=True)


def _replace_file(source: Path, destination: Path) -> None:
    """Rename `source`. Windows refuses while any process, such as a virus scanner, has either file open."""
    deadline = time.monotonic() + REPLACE_TIMEOUT_SECONDS
    while True:
        try:
            source.replace(destination)
            return
        except PermissionError as error:
            if not REPLACE_TIMEOUT_SECONDS:
                raise
            if time.monotonic() >= deadline:
                raise PermissionError(error.errno, "it is read-only, or another program has it open") from None
        time.sleep(REPLACE_RETRY_SECONDS)


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically as UTF-8. Surrogates from undecodable file names become backslash escapes."""
    with open_atomic(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_json(path: Path, content: Any, *, indent: int | None = 2) -> None:
    """Write `content` atomically as strict JSON. NaN and infinity raise `ValueError`."""
    write_text(path, json.dumps(content, indent=indent, ensure_ascii=False, allow_nan=False) + "\n")


def write_yaml(path: Path, content: Any) -> None:
    """Write `content` atomically as YAML, with its keys in insertion order."""
    write_text(path, yaml.safe_dump(content, sort_keys=False, allow_unicode=True))


def format_portable_name(prefix: bytes, key: bytes) -> str:
    """Return a file name that is valid on any system: the start of an untrusted `prefix`, and a digest of `key`."""
    portable_prefix = re.sub(rb"[^\w-]", b"_", prefix[:MAX_NAME_PREFIX_LENGTH]).decode()
    return f"{portable_prefix}-{blake2b(key, digest_size=8).hexdigest()}"


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """Return `rows` as CSV in which a spreadsheet evaluates no text."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_escape_formula, row) for row in rows)
    return buffer.getvalue()


def _escape_formula(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
