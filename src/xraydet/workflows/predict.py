"""`xraydet predict`."""

import logging
import posixpath
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from xraydet.config.schema import PredictConfig
from xraydet.data.dicos.parser import require_pydicom
from xraydet.data.views import Bag, group_into_bags
from xraydet.engine.run_directory import SUMMARY_FILE
from xraydet.evaluation.decision import decide_status
from xraydet.evaluation.predictions import build_coco_entry, encode_json_line, write_json_list
from xraydet.faults import Fault
from xraydet.files import read_json, write_json
from xraydet.inference.calibration import describe_calibration
from xraydet.inference.runner import BagPrediction
from xraydet.lane.file_identity import FileState, ScanIdentity, get_file_state, hash_file, identify_scans
from xraydet.lane.journal import Entry, Journal
from xraydet.progress import track_progress
from xraydet.threads import prefetch_map
from xraydet.workflows.errors import IncompleteResultError
from xraydet.workflows.job import Job
from xraydet.workflows.loading import build_predictor, load_model_file
from xraydet.workflows.predict_record import start_or_continue_record
from xraydet.workflows.screening import BagScreener
from xraydet.workflows.sources import Sources

PREDICTIONS_FILE = "predictions.json"
JSON_LINES_FILE = "predictions.jsonl"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PredictResult:
    """The result of `predict`.

    Attributes:
        summary: The content of `summary.json`.
        output_directory: The absolute path of the directory with all results.
    """

    summary: dict[str, Any]
    output_directory: Path

    @cached_property
    def predictions(self) -> list[dict[str, Any]]:
        """The content of `predictions.json`, with one entry for each scan. It is read on first access."""
        return read_json(self.output_directory / PREDICTIONS_FILE)


def predict_sources(job: Job[PredictConfig]) -> PredictResult:
    """Screen the scans in `source` that have no verdict in the output directory, and journal each bag at once.

    Raises:
        IncompleteResultError: Without `watch`, after all results are written, if a file's latest scan has the status
            `error` or lacks its picture.
    """
    config = job.config
    screener = _build_screener(job)
    next_summary_time = time.monotonic() + 60 * config.summary_minutes

    def write_summary_if_due() -> None:
        nonlocal next_summary_time
        if time.monotonic() >= next_summary_time:
            next_summary_time = time.monotonic() + 60 * config.summary_minutes
            _write_summary(screener)

    if config.watch:
        from xraydet.workflows.watch import watch_sources  # only this needs watchdog

        watch_sources(screener, write_summary_if_due)
    else:
        _screen_listed_files(screener, write_summary_if_due)
    write_json_list(job.output_directory / PREDICTIONS_FILE, map(encode_json_line, screener.journal.read_entries()))
    if config.coco:
        _write_coco_results(screener)
    result = PredictResult(_write_summary(screener), job.output_directory.absolute())
    if not config.watch and screener.journal.has_failed_scan:
        raise IncompleteResultError(_describe_failures(screener), result)
    return result


def _build_screener(job: Job[PredictConfig]) -> BagScreener:
    config = job.config
    if config.tdr:
        require_pydicom()
    sources = Sources(config.source, job.output_directory, is_watched=config.watch)
    model = load_model_file(config.checkpoint)
    model_sha256 = hash_file(Path(config.checkpoint).expanduser())
    predictor = build_predictor(model, config, config.threshold)
    if config.view_count:
        predictor.views = predictor.views.require_count(config.view_count)
    journal = Journal(job.output_directory / JSON_LINES_FILE, sync=config.watch)
    start_or_continue_record(job, predictor, model_sha256, sources.base_directory, has_verdicts=journal.scan_count > 0)
    if journal.scan_count:
        log.info("Continuing after the %s in %s.", _format_count(journal.scan_count, "scan"), journal.path)
    return BagScreener(job, sources, predictor, model.calibration, model_sha256, journal)


def _screen_listed_files(screener: BagScreener, report_progress: Callable[[], None]) -> None:
    """Screen the files that were in the sources at the start. `report_progress` is called after each bag."""
    files = [file for file in screener.sources.files if not screener.is_decided(file)]
    bags = list(group_into_bags(files, screener.predictor.views))
    screener.check_view_count(max((len(bag.files) for bag in bags), default=0))
    started_bags: dict[str, tuple[float, list[FileState | None]]] = {}

    def start_bag(bag: Bag) -> Bag:
        started_bags[bag.files[0]] = (time.monotonic(), list(map(get_file_state, bag.files)))
        return bag

    def finish_bag(prediction: BagPrediction) -> list[Entry]:
        start_time, states = started_bags.pop(prediction.bag.files[0])
        identities = identify_scans(prediction.bag.files, states)
        if identities is None:
            identities = [ScanIdentity(None, None)] * len(states)  # so the next run screens the files again
            fault = Fault("unreadable", f"{' or '.join(prediction.bag.files)} changed while it was read.")
            decision = decide_status(prediction.decision.detections, [fault], screener.predictor.thresholds)
            prediction = prediction._replace(decision=decision)
        return screener.write_bag_outputs(prediction, identities, start_time)

    with closing(prefetch_map(finish_bag, screener.predict_bags(map(start_bag, bags)), buffer_size=2)) as bag_entries:
        for entries in track_progress(bag_entries, "Predicting", len(bags)):
            screener.journal.append_bag(entries)
            report_progress()


def _write_summary(screener: BagScreener) -> dict[str, Any]:
    """Write and log the counts of the whole journal, and compare the recent rates with the calibration."""
    journal = screener.journal
    predictor = screener.predictor
    calibration = screener.calibration
    rate_warnings = []
    if calibration and not predictor.calibration_voided_by:
        rate_warnings = journal.recent_verdicts.describe_rate_departures(calibration)
    summary = {
        "scans": journal.scan_count,
        **screener.sources.skipped_counts,
        "bags": dict(journal.status_counts),
        "causes": dict(journal.cause_counts),
        "picture_errors": journal.picture_error_count,
        "median_latency_ms": journal.recent_verdicts.compute_median_latency_ms(),
        "rate_warnings": rate_warnings,
        "thresholds": dict(zip(predictor.classes, predictor.thresholds, strict=True)),
        "check_colors": predictor.content_limits.colors is not None,
        "flip_tta": predictor.preprocess.flip_tta,
        "nms_iou": predictor.backend.nms_iou,
        "calibration": describe_calibration(calibration, predictor),
    }
    write_json(screener.job.output_directory / SUMMARY_FILE, summary)
    _log_summary(summary, _get_unit(journal))
    return summary


def _write_coco_results(screener: BagScreener) -> None:
    """Convert the journal to `coco_results.json`, with one result for each detection in each file's latest scan."""
    journal = screener.journal
    name_counts = Counter(name for file in journal.file_names for name in {file, posixpath.splitext(file)[0]})

    def iterate_coco_entries() -> Iterator[dict[str, Any]]:
        for entry in journal.read_entries():
            if entry.get("version", 1) < journal.get_version(entry["file"]):
                continue
            image_id = _derive_image_id(entry["file"], name_counts)
            for detection in entry["detections"]:
                class_name = detection["label"]
                category_id = screener.job.config.first_category_id + screener.predictor.classes.index(class_name)
                yield build_coco_entry(
                    image_id, entry["file"], category_id, class_name, detection["score"], detection["box"]
                )

    lines = map(encode_json_line, iterate_coco_entries())
    write_json_list(screener.job.output_directory / "coco_results.json", lines)


def _derive_image_id(file: str, name_counts: Counter[str]) -> int | str:
    """Return `file` without its suffix if that is unique, and as an int if that preserves its spelling.

    Args:
        file: The relative path of a scan.
        name_counts: The number of scans that have each relative path, with or without the suffix.
    """
    name = posixpath.splitext(file)[0]
    if name_counts[name] > 1:
        return file
    return int(name) if name.isdecimal() and str(int(name)) == name else name


def _log_summary(summary: dict[str, Any], unit: str) -> None:
    status_counts = summary["bags"].values()
    log.info("%s: %d alarm, %d clear, %d error", _format_count(sum(status_counts), unit), *status_counts)
    for message in summary["rate_warnings"]:
        log.warning("%s", message)
    if summary["companions"] or summary["earlier_output"]:
        log.info(
            "Not scans: %s, and %s of xraydet's output.",
            _format_count(summary["companions"], "companion file"),
            _format_count(summary["earlier_output"], "file"),
        )


def _describe_failures(screener: BagScreener) -> str:
    journal = screener.journal
    predictions_path = screener.job.output_directory / PREDICTIONS_FILE
    if error_count := journal.status_counts["error"]:
        causes = ", ".join(f"{count} {cause}" for cause, count in journal.cause_counts.most_common())
        subject = _format_count(error_count, _get_unit(journal))
        return f"{subject} gave no result, and cannot be cleared ({causes}). See {predictions_path}"
    subject = _format_count(journal.picture_error_count, "picture")
    return f"{subject} could not be written. {predictions_path} has every verdict."


def _get_unit(journal: Journal) -> str:
    return "bag" if journal.max_view_count > 1 else "scan"


def _format_count(count: int, unit: str) -> str:
    return f"1 {unit}" if count == 1 else f"{count} {unit}s"
