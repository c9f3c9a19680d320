"""The identity of a file's content: a state that is cheap to compare, and a hash that is reliable."""

import hashlib
import os
from collections.abc import Sequence
from typing import NamedTuple

from xraydet.data.images import MAX_IMAGE_BYTES
from xraydet.files import StrPath


class FileState(NamedTuple):
    """The attributes that change with a file's content. `ctime_ns` does so even if a writer restores the mtime."""

    size: int
    mtime_ns: int
    ctime_ns: int


def get_file_state(path: str) -> FileState | None:
    """Return the state of the file, or of the link if it dangles. None if there is neither."""
    try:
        status = os.stat(path, follow_symlinks=os.path.exists(path))
    except OSError:
        return None
    return FileState(status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def hash_file(path: StrPath) -> str:
    """Return the hexadecimal SHA-256 of a file."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_scan(path: str) -> str | None:
    """Return `hash_file(path)`, or None if it is not a readable regular file within the size limit of an image."""
    try:
        return hash_file(path) if os.path.isfile(path) and os.path.getsize(path) <= MAX_IMAGE_BYTES else None
    except OSError:
        return None


class ScanIdentity(NamedTuple):
    """The content that a verdict is for. Either field is None if the file could not be read."""

    state: FileState | None
    sha256: str | None


def identify_scans(paths: Sequence[str], states: Sequence[FileState | None]) -> list[ScanIdentity] | None:
    """Hash a bag's files after the model has read them. Return None if one has changed from its earlier state."""
    identities = [ScanIdentity(state, hash_scan(path)) for path, state in zip(paths, states, strict=True)]
    is_unchanged = all(get_file_state(path) == state for path, state in zip(paths, states, strict=True))
    return identities if is_unchanged else None
