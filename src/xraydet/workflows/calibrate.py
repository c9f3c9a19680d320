"""The `calibrate` command."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from xraydet.analysis.calibration_report import (
    ThresholdBag,
    draw_bags_nearest_thresholds,
    find_bags_nearest_thresholds,
    format_calibration_report,
)
from xraydet.checkpoint import Calibration, Checkpoint, ModelMetadata
from xraydet.config.schema import CalibrateConfig, ViewLayout
from xraydet.data.dataset import format_problems
from xraydet.data.datasets.threat_labels import find_threat_labels
from xraydet.data.fingerprints import hash_file_content, hash_file_name
from xraydet.data.records import Problem
from xraydet.data.views import Bag, build_bag, count_distinct_views, group_indices_by_bag, group_into_bags
from xraydet.engine.run_directory import CALIBRATION_PICTURE, CALIBRATION_REPORT
from xraydet.errors import UserError
from xraydet.export.exported_model import ExportedModel
from xraydet.files import write_json
from xraydet.inference.calibration import (
    calibrate_thresholds,
    compute_detection_rate,
    describe_collapse,
    require_bag_count,
)
from xraydet.inference.predictor import Predictor
from xraydet.inference.runner import run_inference_on_bags
from xraydet.ops.postprocess import MIN_SCORE
from xraydet.progress import track_progress
from xraydet.workflows.job import Job
from xraydet.workflows.loading import build_predictor, load_model_file
from xraydet.workflows.run_data import apply_data_overrides, load_split
from xraydet.workflows.sources import Sources

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CalibrationResult:
    """The result of `calibrate`.

    Attributes:
        calibrated_path: The calibrated model file, in the format of the input.
        report: The content of `calibration.json`.
    """

    calibrated_path: Path
    report: dict[str, Any]


def calibrate_model(job: Job[CalibrateConfig]) -> CalibrationResult:
    """Set a model's thresholds from benign bags, and write the calibrated file and a report.

    Raises:
        UserError: The bags cannot bound the false-alarm rate, or the detection rate collapses and `accept_collapse`
            is not set. In the latter case the report is still written.
    """
    config = apply_data_overrides(job.config, job.config.data, job.override_keys)
    model = load_model_file(config.checkpoint)
    # The calibrated file stores its preprocessing, which must not depend on the device that calibrated it.
    inference_config = config.model_copy(
        update={"skip_air": config.override_preprocess_config(model.preprocess).skip_air}
    )
    predictor = build_predictor(model.model_copy(update={"calibration": None}), inference_config)
    benign_bags = _list_benign_bags(job, config, model)
    bags = list(_filter_unseen_bags(model, benign_bags))
    if excluded_count := len(benign_bags) - len(bags):
        log.info("Excluding %d bags that were used in training or model selection, or are duplicates.", excluded_count)
    require_bag_count(len(bags), config.false_alarm_rate, config.confidence)

    scored_bags, scores = _score_bags(predictor, bags)
    error_count = len(bags) - len(scored_bags)
    thresholds = calibrate_thresholds(scores, error_count, config.false_alarm_rate, config.confidence)
    threshold_bags = find_bags_nearest_thresholds(scored_bags, scores, thresholds)
    report = _build_report(model, thresholds, scores, threshold_bags)
    figure_path = job.output_directory / CALIBRATION_PICTURE
    write_json(job.output_directory / CALIBRATION_REPORT, report)
    draw_bags_nearest_thresholds(figure_path, threshold_bags, predictor)
    log.info("%s", format_calibration_report(report))
    if report["collapse"] and not config.accept_collapse:
        example = f", such as {threshold_bags[0].bag.files[0]}" if threshold_bags else ""
        raise UserError(
            f"These thresholds would collapse the detection rate, and are not saved: {report['collapse']}. "
            f"Look for threats among the bags in {figure_path}{example}. If all are benign, provide more bags, "
            f"increase false_alarm_rate={config.false_alarm_rate:g}, or set accept_collapse=true."
        )

    calibration = Calibration(
        false_alarm_rate=config.false_alarm_rate,
        confidence=config.confidence,
        bags=len(bags),
        views=min(len(bag.files) for bag in scored_bags),
        precision=predictor.backend.precision,
        check_colors=config.check_colors,
        alarms=int((scores >= thresholds).any(1).sum()),
        errors=error_count,
    )
    calibrated_path = job.output_directory / f"calibrated{model.suffix}"
    view_count = min(count_distinct_views(bag.files, []) for bag in scored_bags)
    _apply_calibration(model, calibration, thresholds, predictor, view_count).save(calibrated_path)
    log.info(
        f"With {100 * config.confidence:g}% confidence, at most {100 * config.false_alarm_rate:g}% of benign bags "
        f"like these {len(bags):,} will raise an alarm."
    )
    return CalibrationResult(calibrated_path, report)


def _list_benign_bags(job: Job[CalibrateConfig], config: CalibrateConfig, model: ModelMetadata) -> list[Bag]:
    """Return the bags of `source`, which must have no annotated threat, or else the benign bags of the split."""
    if config.source:
        layout = model.views.override_names(config.views)
        bags = list(group_into_bags(Sources(config.source, job.output_directory).files, layout))
        problems = [
            Problem(image_path, f"{label_path} lists a threat in it.")
            for image_path, label_path in find_threat_labels(bags)
        ]
        if problems:
            raise UserError(format_problems("source must contain only benign scans. Remove these:", problems))
        return bags
    if model.seen is None:
        raise UserError(
            "This model does not record which scans were used in its training and selection. "
            "Provide new benign scans with source=DIRECTORY."
        )
    split = load_split(config, job.override_keys, model)
    return [build_bag(split, indices) for indices in group_indices_by_bag(split) if not split.has_threat[indices[0]]]


def _filter_unseen_bags(model: ModelMetadata, bags: list[Bag]) -> Iterator[Bag]:
    """Yield the bags that share no image with `model.seen`, by content or name, nor any content with an earlier bag."""
    seen_hashes = set() if model.seen is None else set(model.seen.tolist())
    for bag in bags:
        content_hashes = {hash_file_content(path) for path in bag.files} - {0}  # 0 means unreadable
        name_hashes = {hash_file_name(path) for path in bag.files}
        if seen_hashes.isdisjoint(content_hashes | name_hashes):
            seen_hashes |= content_hashes
            yield bag


def _score_bags(predictor: Predictor, bags: Sequence[Bag]) -> tuple[list[Bag], np.ndarray]:
    """Return the bags without a fault, and their highest scores [num_bags, num_classes].

    No threshold can clear the other bags.
    """
    num_classes = len(predictor.classes)
    scored_bags = []
    scores = []
    for prediction in track_progress(run_inference_on_bags(predictor, bags, MIN_SCORE), "Calibrating", len(bags)):
        if prediction.faults:
            log.warning("%s The bag counts as a false alarm.", prediction.faults[0].message)
            continue
        view_scores = [view.get_max_score_per_class(num_classes) for view in prediction.decision.detections]
        scored_bags.append(prediction.bag)
        scores.append(np.max(view_scores, 0))
    return scored_bags, np.array(scores, np.float32).reshape(-1, num_classes)


def _apply_calibration(
    model: Checkpoint | ExportedModel,
    calibration: Calibration,
    thresholds: list[float],
    predictor: Predictor,
    view_count: int,
) -> Checkpoint | ExportedModel:
    """Return a copy of `model` with `thresholds`, and with the preprocessing and views for which they hold."""
    view_names = predictor.views.names or model.views.names
    updates: dict[str, Any] = {
        "thresholds": thresholds,
        "calibration": calibration,
        "preprocess": predictor.preprocess,
        "views": ViewLayout(names=view_names, count=max(view_count, model.views.count)),
    }
    if isinstance(model, Checkpoint):
        updates["training"] = None
    return model.model_copy(update=updates)


def _build_report(
    model: ModelMetadata, thresholds: Sequence[float], scores: np.ndarray, threshold_bags: Sequence[ThresholdBag]
) -> dict[str, Any]:
    """Return the content of `calibration.json`."""
    validation_scores = model.validation_scores or [[] for _ in model.classes]
    is_alarm = scores >= thresholds
    per_class = {
        name: {
            "threshold_before": model.thresholds[label],
            "threshold": thresholds[label],
            "alarms": int(is_alarm[:, label].sum()),
            "detection_rate_before": compute_detection_rate([validation_scores[label]], [model.thresholds[label]]),
            "detection_rate": compute_detection_rate([validation_scores[label]], [thresholds[label]]),
        }
        for label, name in enumerate(model.classes)
    }
    return {
        "alarms": int(is_alarm.any(1).sum()),
        "detection_rate_before": compute_detection_rate(validation_scores, model.thresholds),
        "detection_rate": compute_detection_rate(validation_scores, thresholds),
        "collapse": describe_collapse(model.classes, model.validation_scores, model.thresholds, thresholds),
        "per_class": per_class,
        "threshold_bags": [
            {"files": bag.files, "label": model.classes[label], "score": score} for bag, label, score in threshold_bags
        ],
    }
