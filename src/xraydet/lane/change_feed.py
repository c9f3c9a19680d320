"""The changes below watched directories, from the operating system's notifications and from periodic listings.

Notifications are immediate, but a network share sends none for the writes of other machines, and any can be lost.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from queue import Empty, SimpleQueue

from watchdog.events import (
    FileClosedEvent,
    FileCreatedEvent,
    FileDeletedEvent,
    FileModifiedEvent,
    FileMovedEvent,
    FileSystemEvent,
    FileSystemEventHandler,
)
from watchdog.observers import Observer

from xraydet.lane.file_identity import get_file_state
from xraydet.lane.pending_files import FileChange

MIN_LISTING_INTERVAL_SECONDS = 1.0
MAX_LISTING_TIME_FRACTION = 0.1
"""The interval grows with the time that a listing takes, so that large directories do not slow down the model."""
EVENT_TYPES = [FileCreatedEvent, FileModifiedEvent, FileClosedEvent, FileMovedEvent, FileDeletedEvent]

log = logging.getLogger(__name__)


class ChangeFeed(FileSystemEventHandler):
    """A queue of `FileChange`s, which is filled within `watch_directories`. It starts with every existing file.

    Args:
        directories: They are watched with their subdirectories.
        list_files: Returns the paths of all files of interest. It is called on a background thread.
    """

    def __init__(self, directories: Sequence[str], list_files: Callable[[], Iterable[str]]) -> None:
        self.directories = directories
        self.list_files = list_files
        self._queue: SimpleQueue[list[FileChange] | Exception] = SimpleQueue()
        self._listed_state_hashes: dict[str, int] = {}
        self._missing_directories: set[str] = set()

    @contextmanager
    def watch_directories(self) -> Iterator[None]:
        """Run the threads that fill the queue, until the context is exited."""
        with ExitStack() as stack:
            observer = Observer()
            for directory in self.directories:
                observer.schedule(self, directory, recursive=True, event_filter=EVENT_TYPES)
            observer.start()
            stack.callback(observer.join)
            stack.callback(observer.stop)
            self._report_listed_changes()
            stop_event = threading.Event()
            stack.callback(stop_event.set)  # not joined, since a listing can block on a share that is down
            threading.Thread(target=self._list_periodically, args=[stop_event], daemon=True).start()
            yield

    def wait_for_changes(self, timeout_seconds: float) -> list[FileChange]:
        """Return all queued changes, after waiting up to `timeout_seconds` for the first."""
        changes: list[FileChange] = []
        with suppress(Empty):
            while True:
                element = self._queue.get(timeout=0 if changes else max(timeout_seconds, 0))
                if isinstance(element, Exception):
                    raise element
                changes += element
        return changes

    def on_any_event(self, event: FileSystemEvent) -> None:
        now = time.monotonic()
        path = os.fsdecode(event.src_path)
        if isinstance(event, FileMovedEvent):
            destination = os.fsdecode(event.dest_path)
            self._queue.put([FileChange(path, now, is_moved_away=True), FileChange(destination, now, is_closed=True)])
        elif not event.is_directory:
            self._queue.put([FileChange(path, now, is_closed=isinstance(event, FileClosedEvent))])

    def _list_periodically(self, stop_event: threading.Event) -> None:
        listing_seconds = 0.0
        try:
            while not stop_event.wait(max(MIN_LISTING_INTERVAL_SECONDS, listing_seconds / MAX_LISTING_TIME_FRACTION)):
                start_time = time.monotonic()
                self._log_missing_directories()
                self._report_listed_changes()
                # A listing that was blocked by an outage says nothing about the next one.
                listing_seconds = min(time.monotonic() - start_time, 2 * listing_seconds + 0.1)
        except Exception as error:  # the run must not continue without seeing new files
            self._queue.put(error)

    def _report_listed_changes(self) -> None:
        previous_hashes = self._listed_state_hashes
        self._listed_state_hashes = {path: hash(get_file_state(path)) for path in self.list_files()}
        paths = [path for path, value in self._listed_state_hashes.items() if previous_hashes.pop(path, None) != value]
        now = time.monotonic()
        if changes := [FileChange(path, now) for path in (*paths, *previous_hashes)]:
            self._queue.put(changes)

    def _log_missing_directories(self) -> None:
        missing_directories = {directory for directory in self.directories if not os.path.isdir(directory)}
        for directory in missing_directories - self._missing_directories:
            log.error("%s is not accessible. Its scans are screened when it is again.", directory)
        for directory in self._missing_directories - missing_directories:
            log.info("%s is accessible again.", directory)
        self._missing_directories = missing_directories
