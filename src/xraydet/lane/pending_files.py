"""The files that have arrived without a verdict, and the time at which each bag of them is screened.

No file system reports that a file is complete. So a bag is screened as soon as it appears to be, and an `error` is
provisional until its files have been unchanged for the timeout.
"""

import logging
import math
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from xraydet.config.schema import ViewLayout
from xraydet.data.end_markers import JPEG_END_MARKER, PNG_END_MARKER
from xraydet.data.views import Bag, group_into_bags, parse_bag_and_view
from xraydet.lane.file_identity import FileState, get_file_state

SETTLE_SECONDS = 1.0
"""How long a file must be unchanged if nothing else shows that it is complete."""
FURTHER_VIEW_SECONDS = 5.0
"""How long a DICOS bag waits for another view, if nothing tells how many it has."""
RECENT_BAG_COUNT = 1_000
TAIL_BYTE_COUNT = 64
TEMPORARY_NAME_PATTERN = re.compile(r"^[.~]|\.(part|partial|filepart|tmp|temp|crdownload)(\.|$)", re.IGNORECASE)
"""The names under which programs write a file before they rename it."""

log = logging.getLogger(__name__)


class FileChange(NamedTuple):
    """A notification that a file may have changed.

    Attributes:
        path: Its absolute path.
        time: When the notification arrived, by `time.monotonic()`.
        is_closed: Whether a writer has closed the file, or renamed it to `path`.
        is_moved_away: Whether the file was renamed to another watched path.
    """

    path: str
    time: float
    is_closed: bool = False
    is_moved_away: bool = False


@dataclass
class PendingFile:
    """The last observed state of a file without a verdict.

    Attributes:
        state: None if the file has been deleted.
        notification_time: When that state was reported. Latency counts from here.
        observation_time: When that state was first seen. The settling time and the timeout count from here.
        tail: Its last bytes.
        is_closed: Whether a writer has closed the file at this size.
        has_provisional_error: Whether its bag was screened in this state, and gave `error`.
    """

    state: FileState | None
    notification_time: float
    observation_time: float
    tail: bytes
    is_closed: bool = False
    has_provisional_error: bool = False

    @property
    def has_end_marker(self) -> bool:
        return self.tail.endswith((JPEG_END_MARKER, PNG_END_MARKER))


class ReadyBag(NamedTuple):
    """A bag to screen now. If `is_timed_out`, any verdict is final."""

    bag: Bag
    files: list[PendingFile]
    is_timed_out: bool


class PendingFiles:
    """Tracks files from their arrival until `remove_bag`. All times are by `time.monotonic()`.

    Args:
        views: How files form bags.
        timeout_seconds: How long after its last change an incomplete bag is screened as it is.
        needs_verdict: Returns whether a path is a scan whose content has no verdict.
        is_view_count_known: Whether `views.count` is the number of images with one DICOS bag ID, not just a minimum.

    Attributes:
        next_deadline: The earliest time at which `select_ready_bags` can return more without a further change.
    """

    def __init__(
        self,
        views: ViewLayout,
        timeout_seconds: float,
        needs_verdict: Callable[[str], bool],
        *,
        is_view_count_known: bool = False,
    ) -> None:
        self.is_view_count_known = is_view_count_known
        self.views = views
        self.timeout_seconds = timeout_seconds
        self.needs_verdict = needs_verdict
        self.next_deadline = math.inf
        self._files: dict[str, PendingFile] = {}
        self._recent_dicos_bag_names: deque[str | None] = deque(maxlen=RECENT_BAG_COUNT)

    def __len__(self) -> int:
        return len(self._files)

    def observe_change(self, change: FileChange, now: float) -> None:
        """Record the present state of `change.path`. A pending scan that is deleted stays, to get its `error`."""
        path = change.path
        state = get_file_state(path)
        pending = self._files.get(path)
        if state is None and (pending is None or change.is_moved_away or _has_temporary_name(path)):
            self._files.pop(path, None)
            return
        if pending is None and not self.needs_verdict(path):
            return
        if pending is None or pending.state != state:
            # A copy sets the times and permissions after it has closed the file.
            has_same_size = pending and pending.state and state and pending.state.size == state.size
            is_closed = bool(pending and pending.is_closed and has_same_size)
            pending = self._files[path] = PendingFile(state, change.time, now, _read_tail(path), is_closed)
        pending.is_closed |= change.is_closed

    def select_ready_bags(self, now: float) -> list[ReadyBag]:
        """Return the bags that appear complete or have timed out, in order of arrival, and update `next_deadline`."""
        self.next_deadline = math.inf
        ready_bags = []
        for bag in group_into_bags(list(self._iterate_undecided_paths(now)), self.views):
            files = [self._files[path] for path in bag.files]
            last_change_time = max(file.observation_time for file in files)
            timeout_time = last_change_time + self.timeout_seconds
            if bag.missing_views or all(file.has_provisional_error for file in files):
                ready_time = timeout_time
            else:
                ready_time = max(map(self._get_ready_time, bag.files))
                if self._may_have_further_views(bag):
                    ready_time = max(ready_time, min(last_change_time + FURTHER_VIEW_SECONDS, timeout_time))
            if ready_time <= now:
                ready_bags.append(ReadyBag(bag, files, timeout_time <= now))
            deadline = timeout_time if ready_time <= now else ready_time
            self.next_deadline = min(self.next_deadline, deadline)
        return sorted(ready_bags, key=lambda ready: max(file.notification_time for file in ready.files))

    def remove_bag(self, bag: Bag) -> None:
        """Forget the files of a bag that has its verdict."""
        for path in bag.files:
            del self._files[path]
        if self._may_have_further_views(bag):
            if bag.name in self._recent_dicos_bag_names:
                log.warning(
                    "%s came after the verdict on its bag ID. Set view_count, to wait for all views.", bag.files[0]
                )
            self._recent_dicos_bag_names.append(bag.name)

    def _iterate_undecided_paths(self, now: float) -> Iterator[str]:
        """Yield the pending paths by directory, and drop those that were rewritten with their decided content."""
        for path in sorted(self._files, key=os.path.split):
            if self._get_ready_time(path) > now or self.needs_verdict(path):
                yield path
            else:
                del self._files[path]

    def _may_have_further_views(self, bag: Bag) -> bool:
        """Return whether `bag` is grouped by a DICOS bag ID, and neither an option nor its names give its size."""
        has_view_names = any(parse_bag_and_view(path, self.views.names) for path in bag.files)
        return bag.name is not None and not has_view_names and not self.is_view_count_known

    def _get_ready_time(self, path: str) -> float:
        """Return the time from which the file appears complete."""
        file = self._files[path]
        if _has_temporary_name(path):
            delay = self.timeout_seconds
        elif file.has_end_marker or (file.is_closed and not path.lower().endswith((".png", ".jpg", ".jpeg"))):
            delay = 0.0
        elif not any(file.tail):  # A copy may set the size first, and an uncompressed image then decodes too early.
            delay = self.timeout_seconds
        else:
            delay = min(SETTLE_SECONDS, self.timeout_seconds)
        return file.observation_time + delay


def _has_temporary_name(path: str) -> bool:
    return TEMPORARY_NAME_PATTERN.search(os.path.basename(path)) is not None


def _read_tail(path: str) -> bytes:
    """Return the last `TAIL_BYTE_COUNT` bytes of a regular file, or none if it cannot be read."""
    if not os.path.isfile(path):  # opening a FIFO would block
        return b""
    try:
        with open(path, "rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - TAIL_BYTE_COUNT, 0))
            return file.read(TAIL_BYTE_COUNT)
    except OSError:
        return b""
