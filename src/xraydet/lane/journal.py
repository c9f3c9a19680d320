"""`predictions.jsonl`, the append-only list of verdicts. A scan is decided once all entries of its bag are in it."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, KeysView, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, get_args

from xraydet.errors import FileError
from xraydet.evaluation.decision import Status
from xraydet.evaluation.predictions import encode_json_line
from xraydet.lane.file_identity import FileState, get_file_state, hash_scan
from xraydet.lane.rate_monitor import RecentVerdicts

Entry = dict[str, Any]
REQUIRED_KEYS = frozenset({"file", "status", "detections", "sha256", "file_state", "latency_ms"})
STATUSES = get_args(Status)
PARTIAL_LINE_PATTERN = re.compile(rb"[{\0][^\r\n]*")
"""What an interrupted write leaves as the last line: the start of an entry, or zero bytes after a power failure."""


class _LatestScan(NamedTuple):
    """The last decided content of a file name. Hashes take the place of the values, to keep the index small."""

    state_hash: int
    content_hash: int
    version: int
    is_failed: bool


def encode_file_state(state: FileState | None) -> str | None:
    """Return `file_state` of an entry. It is text, since JavaScript would round its integers."""
    return state and ":".join(map(str, state))


class Journal:
    """Opens the journal at `path`, and removes a last bag that an interrupted write left incomplete.

    Args:
        path: The file, which is created if it is missing. The caller holds the lock of its directory.
        sync: Whether each bag is flushed to the disk, so that its verdict also survives a power failure.

    Attributes:
        status_counts: The number of bags with each status.
        cause_counts: The number of bags with each cause of an error.
        scan_count: The number of entries.
        picture_error_count: The number of entries whose picture could not be written.
        max_view_count: The highest number of views of a bag.
        recent_verdicts: The statuses and latencies of the last bags.

    Raises:
        FileError: A line is neither an entry nor the start of the last one. The file is then unchanged.
    """

    def __init__(self, path: Path, *, sync: bool) -> None:
        self.path = path
        self.sync = sync
        self.status_counts = dict.fromkeys(STATUSES, 0)
        self.cause_counts: Counter[str] = Counter()
        self.scan_count = 0
        self.picture_error_count = 0
        self.max_view_count = 0
        self.recent_verdicts = RecentVerdicts()
        self._latest_scans: dict[str, _LatestScan] = {}
        self._committed_size = 0
        path.touch()
        for entries, end_offset in self._read_complete_bags():
            self._index_bag(entries)
            self._committed_size = end_offset
        os.truncate(path, self._committed_size)
        self._terminate_last_line()

    @property
    def has_failed_scan(self) -> bool:
        """Whether the latest scan of some file name has the status `error`, or lacks its picture."""
        return any(scan.is_failed for scan in self._latest_scans.values())

    @property
    def file_names(self) -> KeysView[str]:
        """The relative paths that have an entry."""
        return self._latest_scans.keys()

    def get_version(self, name: str) -> int:
        """Return the number of scans that were decided under the relative path `name`."""
        latest_scan = self._latest_scans.get(name)
        return latest_scan.version if latest_scan else 0

    def is_decided(self, name: str, path: str) -> bool:
        """Return whether the file at `path` has the content of the latest entry for `name`."""
        latest_scan = self._latest_scans.get(name)
        if latest_scan is None:
            return False
        state_hash = hash(encode_file_state(get_file_state(path)))
        was_readable = latest_scan.content_hash != hash(None)  # otherwise a read may succeed now, in the same state
        if state_hash == latest_scan.state_hash and was_readable:
            return True
        if hash(hash_scan(path)) != latest_scan.content_hash:
            return False
        self._latest_scans[name] = latest_scan._replace(state_hash=state_hash)
        return True

    def read_entries(self) -> Iterator[Entry]:
        """Yield all entries in the order of their verdicts, in constant memory."""
        for entries, _ in self._read_complete_bags():
            yield from entries

    def append_bag(self, entries: Sequence[Entry]) -> None:
        """Append the entries of one bag, either all or none.

        Raises:
            FileError: The write failed, as on a full disk.
        """
        content = b"".join(encode_json_line(entry) + b"\n" for entry in entries)
        try:
            with self.path.open("r+b") as file:
                file.seek(self._committed_size)
                file.write(content)
                file.flush()
                if self.sync:
                    os.fsync(file.fileno())
        except OSError as error:
            with suppress(OSError):  # if this fails too, the next run removes the incomplete bag
                os.truncate(self.path, self._committed_size)
            message = f"It cannot be written: {error.strerror}. Correct that and repeat the command to continue."
            raise FileError(self.path, message) from None
        self._committed_size += len(content)
        self._index_bag(entries)

    def _terminate_last_line(self) -> None:
        """Append the final newline if it is missing, as some editors save a file."""
        with self.path.open("r+b") as file:
            file.seek(max(self._committed_size - 1, 0))
            if file.read() not in (b"", b"\n"):
                self._committed_size += file.write(b"\n")

    def _index_bag(self, entries: Sequence[Entry]) -> None:
        status = entries[0]["status"]
        self.status_counts[status] += 1
        if "cause" in entries[0]:
            self.cause_counts[entries[0]["cause"]] += 1
        self.scan_count += len(entries)
        self.max_view_count = max(self.max_view_count, len(entries))
        self.recent_verdicts.add_bag(status, entries[0]["latency_ms"])
        for entry in entries:
            self.picture_error_count += "picture_error" in entry
            self._latest_scans[entry["file"]] = _LatestScan(
                state_hash=hash(entry["file_state"]),
                content_hash=hash(entry["sha256"]),
                version=entry.get("version", 1),
                is_failed=status == "error" or "picture_error" in entry,
            )

    def _read_complete_bags(self) -> Iterator[tuple[list[Entry], int]]:
        """Yield the entries of each complete bag, and the file offset after them."""
        entries: list[Entry] = []
        offset = 0
        with self.path.open("rb") as file:
            for line_number, line in enumerate(file, 1):
                offset += len(line)
                if line.strip():
                    entry = _parse_entry(line)
                    if entry is None and PARTIAL_LINE_PATTERN.fullmatch(line):
                        return
                    if entry is None:
                        message = "It is not an entry. Restore the file, or choose another output_dir."
                        raise FileError(self.path, message, line_number)
                    entries.append(entry)
                if entries and len(entries) == entries[0].get("view_count", 1):
                    yield entries, offset
                    entries = []


def _parse_entry(line: bytes) -> Entry | None:
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    is_entry = isinstance(entry, dict) and entry.keys() >= REQUIRED_KEYS and entry["status"] in STATUSES
    return entry if is_entry else None
