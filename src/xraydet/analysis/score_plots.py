"""The plots of one evaluation: precision-recall and F1 curves, AP by class, and the confusion matrix."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xraydet.analysis.charts import COLUMN_WIDTH, add_legend, open_chart, write_bar_chart
from xraydet.data import Split
from xraydet.evaluation.matching import IGNORED, TRUE_POSITIVE, Matches, compute_box_iou
from xraydet.evaluation.metrics import SCORE_THRESHOLDS, compute_confidence_curves
from xraydet.fonts import format_class_names

CURVE_AXES: dict[str, Any] = {"title": "At IoU 0.5", "xlim": (0, 1), "ylim": (0, 1.02)}


def plot_scores(output_directory: Path, split: Split, matches: Matches, metrics: Mapping[str, Any]) -> None:
    """Write all plots to `output_directory`. `metrics` is the result of `compute_metrics` for `matches`."""
    class_names = format_class_names(split.class_names)
    class_metrics = list(metrics["per_class"].values())
    threshold = metrics["threshold"]
    _plot_precision_recall_curves(output_directory / "pr_curve.png", matches, class_names, class_metrics)
    _plot_f1_curves(output_directory / "f1_curve.png", matches, class_names, threshold)
    series = {
        "AP50": [values["ap50"] for values in class_metrics],
        "AP50:95": [values["ap50_95"] for values in class_metrics],
    }
    write_bar_chart(output_directory / "ap_per_class.png", class_names, series, xlabel="Average precision", digits=3)
    matrix = compute_confusion_matrix(split, matches, threshold)
    _plot_confusion_matrix(output_directory / "confusion_matrix.png", matrix, class_names, threshold)


def compute_confusion_matrix(split: Split, matches: Matches, threshold: float) -> np.ndarray:
    """Count the pairs of an annotation and a detection with IoU >= 0.5, by true and by predicted class.

    Pairs are matched greedily: those of the same class first, and then by descending IoU. Detections with a score below
    `threshold`, crowd annotations and the detections on them are excluded.

    Returns:
        [K + 1, K + 1], indexed by [true label, predicted label]. The last index is the background.
    """
    background_label = len(split.class_names)
    matrix = np.zeros((background_label + 1, background_label + 1), int)
    indices = np.flatnonzero((matches.scores >= threshold) & (matches.outcomes[0] != IGNORED))
    indices = indices[np.argsort(matches.scans[indices], kind="stable")]
    indices_by_image = np.split(indices, np.searchsorted(matches.scans[indices], np.arange(1, len(split))))
    for image_index, detection_indices in enumerate(indices_by_image):
        ground_truth = split.get_ground_truth(image_index)
        true_labels = ground_truth.labels[~ground_truth.crowd]
        predicted_labels = matches.labels[detection_indices]
        ious = compute_box_iou(ground_truth.boxes[~ground_truth.crowd, None], matches.boxes[detection_indices][None])
        is_same_class = true_labels[:, None] == predicted_labels
        priorities = np.where(ious >= 0.5, ious + is_same_class, 0)

        matched_labels = np.full(len(detection_indices), background_label)
        is_missed = np.ones(len(true_labels), bool)
        while priorities.any():
            annotation, detection = np.unravel_index(priorities.argmax(), priorities.shape)
            matched_labels[detection] = true_labels[annotation]
            is_missed[annotation] = False
            priorities[annotation] = 0
            priorities[:, detection] = 0
        np.add.at(matrix, (matched_labels, predicted_labels), 1)
        np.add.at(matrix, (true_labels[is_missed], background_label), 1)
    return matrix


def compute_precision_recall_curve(matches: Matches, label: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the step curve at IoU 0.5 of a class that has annotations and R true positives.

    Returns:
        The recall [R + 1], from 0, and the interpolated precision [R + 1] from each recall up to the next, ending in 0.
    """
    outcomes = matches.outcomes[0, matches.get_class_slice(label)]
    detection_counts = np.flatnonzero(outcomes[outcomes != IGNORED] == TRUE_POSITIVE) + 1
    true_positives = np.arange(1, len(detection_counts) + 1)
    recall = np.append(0, true_positives) / matches.counts[:, label].sum()
    precision = np.append(true_positives / detection_counts, 0)
    return recall, np.maximum.accumulate(precision[::-1])[::-1]


def _plot_precision_recall_curves(
    path: Path, matches: Matches, class_names: Sequence[str], class_metrics: Sequence[Mapping[str, Any]]
) -> None:
    with open_chart(path, xlabel="Recall", ylabel="Precision", **CURVE_AXES) as axes:
        legend_entries = []
        for label, metrics in enumerate(class_metrics):
            if not metrics["boxes"]:
                continue
            (line,) = axes.step(*compute_precision_recall_curve(matches, label), where="post")
            legend_entries.append((line, f"{class_names[label]} {metrics['ap50']:.3f}"))
        add_legend(axes, legend_entries)


def _plot_f1_curves(path: Path, matches: Matches, class_names: Sequence[str], best_threshold: float) -> None:
    curves = compute_confidence_curves(matches, np.ones(len(matches.counts), bool))
    with open_chart(path, xlabel="Score threshold", ylabel="F1", **CURVE_AXES) as axes:
        legend_entries = []
        for label, f1 in zip(curves.labels, curves.f1, strict=True):
            (line,) = axes.plot(SCORE_THRESHOLDS, f1, linewidth=1)
            legend_entries.append((line, class_names[label]))
        if legend_entries:
            (line,) = axes.plot(SCORE_THRESHOLDS, curves.f1.mean(0), "k-", linewidth=2)
            legend_entries.append((line, f"mean, best at {best_threshold:.3f}"))
        add_legend(axes, legend_entries)


def _plot_confusion_matrix(path: Path, matrix: np.ndarray, class_names: Sequence[str], threshold: float) -> None:
    tick_labels = [*class_names, "background"]
    row_fractions = matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
    width = np.clip(1 + 0.3 * len(tick_labels), COLUMN_WIDTH, 30)
    title = f"Scores from {threshold:.3f}, IoU 0.5"
    with open_chart(path, width=width, axes_height=width - 1, title=title, xlabel="Detected", ylabel="True") as axes:
        axes.pcolormesh(row_fractions, cmap="Blues", vmin=0, vmax=1)  # unlike imshow, it is vector graphics in a PDF
        axes.invert_yaxis()
        centers = np.arange(len(tick_labels)) + 0.5
        axes.set_xticks(centers, tick_labels, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(centers, tick_labels)
        for row, column in np.argwhere(matrix):
            color = "white" if row_fractions[row, column] > 0.5 else "black"
            count = str(matrix[row, column])
            axes.text(centers[column], centers[row], count, ha="center", va="center", color=color, fontsize=8)
