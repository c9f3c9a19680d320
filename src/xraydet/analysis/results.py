"""Scoring the predictions on a split, and writing the output files of an evaluation."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from xraydet.analysis.charts import write_bar_chart
from xraydet.analysis.galleries import Gallery
from xraydet.analysis.score_plots import plot_scores
from xraydet.analysis.screening_report import format_screening_table, write_roc_curve
from xraydet.checkpoint import ModelMetadata
from xraydet.data import Split
from xraydet.data.novelty import NOVEL_SUBSET, Novelty
from xraydet.evaluation.decision import count_refused_images, decide_bag_statuses
from xraydet.evaluation.difficulty import Subset, build_subset_masks, find_difficult_subsets
from xraydet.evaluation.error_listing import build_error_listing
from xraydet.evaluation.error_types import classify_errors, compute_lost_ap
from xraydet.evaluation.matching import match_detections
from xraydet.evaluation.metrics import AREA_RANGES, compute_metrics, compute_size_metrics
from xraydet.evaluation.predictions import build_coco_entries, build_split_entries, encode_json_line, write_json_list
from xraydet.evaluation.screening import compute_bag_scores, compute_screening_metrics
from xraydet.files import open_atomic, write_json
from xraydet.fonts import format_class_names
from xraydet.inference.calibration import describe_calibration
from xraydet.inference.predictor import Predictor
from xraydet.inference.runner import SplitPredictions
from xraydet.version import get_code_version

METRICS_FILE = "metrics.json"
MATCHES_FILE = "matches.npz"
ERRORS_FILE = "errors.json"
SUBSET_MEASURE_NAMES = {"small": "area fraction", "overlap": "overlap", "clutter": "clutter"}

log = logging.getLogger(__name__)


def collect_provenance(model: ModelMetadata, predictor: Predictor) -> dict[str, Any]:
    """Return the entries of `metrics.json` that describe the evaluated model and how it was run."""
    return {
        "image_size": list(predictor.preprocess.size),
        "skip_air": predictor.preprocess.skip_air,
        "flip_tta": predictor.preprocess.flip_tta,
        "nms_iou": predictor.backend.nms_iou,
        "thresholds": dict(zip(predictor.classes, predictor.thresholds, strict=True)),
        "calibration": describe_calibration(model.calibration, predictor),
        "seed": model.settings.get("seed"),
        **predictor.backend.measure_complexity(predictor.preprocess.size),
        "settings": model.settings,
    }


def write_results(
    output_directory: Path,
    split: Split,
    predictions: SplitPredictions,
    *,
    protocol: str,
    metadata: Mapping[str, Any],
    white_level: int | None,
    plots: bool = True,
    min_score: float = 0,
    novelty: Novelty | None = None,
) -> dict[str, Any]:
    """Score `predictions`, write the metrics, predictions and plots, and log a summary.

    Args:
        output_directory: Where to write. `metrics.json` is written last, so a directory that has it is complete.
        split: The ground truth.
        predictions: The detections and faults of each image of `split`.
        protocol: `coco`, `paper` or `voc`.
        metadata: Additional entries for `metrics.json`, such as those of `collect_provenance`.
        white_level: The 16-bit value that maps to 255 in the drawn images, or None to estimate it.
        plots: Whether to write plots and image grids.
        min_score: Detections below it are neither scored nor listed. They count only for statuses and screening.
        novelty: The comparison of `split` with the training split, or None if it is turned off.

    Returns:
        The content of `metrics.json`.
    """
    detections = [unfiltered.select(unfiltered.scores >= min_score) for unfiltered in predictions.detections]
    matches = match_detections(split, detections, protocol)
    difficult_subsets = {} if predictions.clutter is None else find_difficult_subsets(split, predictions.clutter)
    novel_masks = {} if novelty is None or novelty.mask is None else {NOVEL_SUBSET: novelty.mask}
    subset_masks = split.subsets | build_subset_masks(difficult_subsets, len(split)) | novel_masks
    metrics = compute_metrics(matches, split.class_names, protocol, subset_masks)
    metrics |= compute_size_metrics(split, matches, protocol)
    errors = classify_errors(split, matches)
    metrics["ap50_lost"] = compute_lost_ap(split, matches, errors, protocol)
    matches.save(output_directory / MATCHES_FILE)

    thresholds = predictions.thresholds or [metrics["threshold"]] * len(split.class_names)
    with open_atomic(output_directory / ERRORS_FILE) as file:
        file.write(encode_json_line(build_error_listing(split, matches, errors, thresholds)))
    bag_decisions = decide_bag_statuses(split, predictions.detections, predictions.faults, thresholds)
    entries = build_split_entries(split, bag_decisions, min_score)
    write_json_list(output_directory / "predictions.json", map(encode_json_line, entries))
    if split.image_ids is not None and split.categories is not None:
        coco_entries = build_coco_entries(split, detections)
        write_json_list(output_directory / "coco_results.json", map(encode_json_line, coco_entries))

    if not split.has_threat.all():
        is_filtered = sum(map(len, detections)) < sum(map(len, predictions.detections))
        unfiltered_matches = match_detections(split, predictions.detections, protocol) if is_filtered else matches
        bag_scores = compute_bag_scores(split, predictions.detections, unfiltered_matches, predictions.faults)
        metrics["screening"] = compute_screening_metrics(bag_scores, predictions.thresholds)
        write_roc_curve(output_directory, bag_scores, plots=plots)

    if plots:
        plot_scores(output_directory, split, matches, metrics)
        gallery = Gallery(split, white_level, detections, metrics["threshold"])
        gallery.write_samples(output_directory / "detections.png")
        gallery.write_false_negatives(output_directory / "worst_misses.png", matches)
        gallery.write_false_positives(output_directory / "worst_false_alarms.png", matches)
        _plot_subsets(output_directory / "subsets", gallery, difficult_subsets, subset_masks)

    content = {
        **metrics,
        "errors": len(predictions.errors),
        "refused": dict(count_refused_images(bag_decisions, predictions.faults)),
        "split": split.name,
        "split_fingerprint": split.compute_fingerprint(),
        "novel_check": novelty.description if novelty else None,
        "code_version": get_code_version(),
        **metadata,
    }
    write_json(output_directory / METRICS_FILE, content)
    _log_summary(split, content)
    return content


def _plot_subsets(
    directory: Path, gallery: Gallery, difficult_subsets: Mapping[str, Subset], subset_masks: Mapping[str, np.ndarray]
) -> None:
    """Write the hardest images of each difficult subset, and the class counts of all subsets."""
    for name, subset in difficult_subsets.items():
        captions = {
            image_index: f"{SUBSET_MEASURE_NAMES[name]} {value:.3g}"
            for image_index, value in zip(subset.image_indices, subset.values, strict=True)
        }
        gallery.write_grid(directory / f"{name}.png", captions)
    if subset_masks:
        split = gallery.split
        counts = {name: list(split.count_annotations_per_class(mask).values()) for name, mask in subset_masks.items()}
        write_bar_chart(
            directory / "class_counts.png", format_class_names(split.class_names), counts, xlabel="Annotations"
        )


def _log_summary(split: Split, metrics: Mapping[str, Any]) -> None:
    log.info("Scores on %s, by the %s protocol:\n%s", split.name, metrics["protocol"], _format_metrics_table(metrics))
    if metrics["map50"] is not None:
        log.info(
            "AP50:95 by box size: %s.", _format_named_scores({name: metrics[f"map_{name}"] for name in AREA_RANGES})
        )
        log.info("AP50 lost, by error type: %s.", _format_named_scores(metrics["ap50_lost"]))
    if "screening" in metrics:
        log.info("%s", format_screening_table(metrics["screening"]))
    if refused_counts := metrics["refused"]:
        causes = sorted(refused_counts, key=refused_counts.get, reverse=True)
        cause_text = ", ".join(f"{refused_counts[cause]} {cause}" for cause in causes)
        log.warning("%d scans are scored, but could not be cleared: %s.", sum(refused_counts.values()), cause_text)
    if split.views and split.views.is_incomplete.any():
        log.warning(
            "%d bags lack a view, and have the status error. For single scans, add 'data.views=[]'.",
            split.views.is_incomplete.sum(),
        )


def _format_score(score: float | None) -> str:
    return "n/a" if score is None else f"{score:.3f}"


def _format_named_scores(scores: Mapping[str, float | None]) -> str:
    return ", ".join(f"{name} {_format_score(score)}" for name, score in scores.items())


def _format_metrics_table(metrics: Mapping[str, Any]) -> str:
    """Format one row for the whole split, one for each class, and one for each subset."""

    def format_subset_row(name: str, values: Mapping[str, Any]) -> list[str]:
        cells = [_format_score(values[key]) for key in ("precision", "recall", "map50", "map75", "map50_95")]
        return [name, f"{values['images']} scans", *cells]

    def format_class_row(name: str, values: Mapping[str, Any]) -> list[str]:
        cells = [_format_score(values[key]) for key in ("precision", "recall", "ap50", "ap75", "ap50_95")]
        return [f"- {name}", f"{values['boxes']} boxes", *cells]

    rows = [format_subset_row("all", metrics)]
    rows += [format_class_row(name, values) for name, values in metrics["per_class"].items()]
    rows += [format_subset_row(name, values) for name, values in metrics["subsets"].items()]
    return tabulate(rows, ["", "", "P", "R", "AP50", "AP75", "AP50:95"], disable_numparse=True)
