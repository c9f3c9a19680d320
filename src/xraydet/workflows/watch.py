"""`predict watch=true`: screening each bag as soon as its files are complete."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing

from xraydet.engine.signals import defer_stop_signals
from xraydet.inference.runner import BagPrediction
from xraydet.inference.self_test import run_self_test
from xraydet.lane.change_feed import ChangeFeed
from xraydet.lane.file_identity import identify_scans
from xraydet.lane.journal import Entry
from xraydet.lane.pending_files import FileChange, PendingFiles, ReadyBag
from xraydet.workflows.screening import BagScreener

MAX_WAIT_SECONDS = 0.2
"""The longest time until a stop request is noticed while no scan arrives."""

log = logging.getLogger(__name__)


def watch_sources(screener: BagScreener, report_progress: Callable[[], None]) -> None:
    """Screen the scans that are in the sources and those that arrive, until SIGINT or SIGTERM.

    Args:
        screener: Has the sources, the model and the journal.
        report_progress: Called after each bag, and several times a second without one.
    """
    sources = screener.sources
    timeout_seconds = screener.job.config.timeout_seconds
    pending_files = PendingFiles(
        screener.predictor.views,
        timeout_seconds,
        lambda path: sources.is_scan(path) and not screener.is_decided(path),
        is_view_count_known=bool(screener.job.config.view_count) or screener.predictor.views.count > 1,
    )
    directories = sorted(set(sources.root_directories.values()))
    feed = ChangeFeed(directories, sources.list_paths)
    stop_event = threading.Event()

    def should_continue() -> bool:
        report_progress()
        return not stop_event.is_set()

    with defer_stop_signals(stop_event.set):
        run_self_test(screener.predictor)
        with feed.watch_directories():
            log.info("Watching %s, with timeout_seconds=%g. Ctrl-C stops.", ", ".join(directories), timeout_seconds)
            while should_continue():
                changes = feed.wait_for_changes(min(pending_files.next_deadline - time.monotonic(), MAX_WAIT_SECONDS))
                now = time.monotonic()
                for change in changes:
                    pending_files.observe_change(change, now)
                if changes or now >= pending_files.next_deadline:
                    _screen_bags(screener, pending_files, pending_files.select_ready_bags(now), should_continue)
    log.info("Stopped. Files left for the next run into this output_dir: %d", len(pending_files))


def _screen_bags(
    screener: BagScreener,
    pending_files: PendingFiles,
    ready_bags: Sequence[ReadyBag],
    should_continue: Callable[[], bool],
) -> None:
    """Commit the verdict of each bag for which it is final. The other bags stay in `pending_files`."""
    with closing(screener.predict_bags(ready.bag for ready in ready_bags)) as predictions:
        for ready, prediction in zip(ready_bags, predictions, strict=True):
            paths = ready.bag.files
            identities = identify_scans(paths, [file.state for file in ready.files])
            if identities is None:
                for path in paths:
                    pending_files.observe_change(FileChange(path, time.monotonic()), time.monotonic())
            elif _is_provisional_error(ready, prediction):
                for file in ready.files:
                    file.has_provisional_error = True
            else:
                screener.check_view_count(len(paths))
                start_time = max(file.notification_time for file in ready.files)
                entries = screener.write_bag_outputs(prediction, identities, start_time)
                screener.journal.append_bag(entries)
                _log_alarm(entries)
                pending_files.remove_bag(ready.bag)
            if not should_continue():
                return


def _log_alarm(entries: Sequence[Entry]) -> None:
    if entries[0]["status"] == "alarm":
        class_names = sorted({detection["label"] for entry in entries for detection in entry["detections"]})
        log.info("Alarm for %s: %s", entries[0].get("bag", entries[0]["file"]), ", ".join(class_names))


def _is_provisional_error(ready: ReadyBag, prediction: BagPrediction) -> bool:
    """Return whether a fault of the bag may be due to a file that is still being written."""
    if ready.is_timed_out or not prediction.faults:
        return False
    return any(fault.is_fatal for fault in prediction.faults) or not all(file.has_end_marker for file in ready.files)
