"""The figures of a report. A row has the same color, line style and marker in all of them."""

import math
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path

import numpy as np
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from xraydet.analysis.charts import MARKERS, add_legend, get_series_style, open_chart, write_bar_chart
from xraydet.analysis.report_tables import ERROR_HEADERS, compute_class_means, compute_error_means
from xraydet.analysis.results import MATCHES_FILE
from xraydet.analysis.score_plots import compute_precision_recall_curve
from xraydet.analysis.tables import Mean
from xraydet.analysis.training_history import History, read_training_history
from xraydet.analysis.variant_results import PERCENT, VariantResults
from xraydet.evaluation.average_precision import RECALL_THRESHOLDS
from xraydet.evaluation.matching import Matches
from xraydet.fonts import format_class_names

MIN_MAP_SPAN = 2.0  # in percentage points
EPOCH_TAG = "epoch"
MAP50_TAG = "val/map50"
LOSS_TAG = "loss/total"
MAX_CURVE_POINTS = 300
MAX_MARKED_CURVE_POINTS = 10
MIN_LOG_SCALE_RATIO = 10  # of the largest value on an axis to the smallest


def write_report_figures(output_directory: Path, results: Sequence[VariantResults]) -> dict[str, str]:
    """Write each figure for which `results` have data as PNG and PDF, and return their titles by file stem."""
    titles: dict[str, str] = {}

    def add_figure(stem: str, title: str) -> Path:
        titles[stem] = title
        return output_directory / f"{stem}.png"

    _plot_mean_ap(add_figure("scores", "mAP50, with a bar at the mean"), results)
    class_names, class_means = compute_class_means(results)
    _plot_means(add_figure("classes", "AP50 by class"), format_class_names(class_names), class_means, "AP50 (%)")
    error_means = compute_error_means(results)
    if any(map(any, error_means.values())):
        path = add_figure("errors", "mAP50 lost to each type of error")
        _plot_means(path, list(ERROR_HEADERS.values()), error_means, "mAP50 lost (points)")
    _plot_precision_recall(add_figure("pr_curves", "Precision and recall at IoU 0.5, averaged over classes"), results)

    for stem, key, name in (("accuracy_flops", "gflops", "GFLOPs"), ("accuracy_latency", "latency_ms", "Latency (ms)")):
        if any(variant.get_cost(key) and variant.average_score(itemgetter("map50")) for variant in results):
            _plot_accuracy_against_cost(add_figure(stem, f"mAP50 against {name}"), results, key, name)

    histories = [_read_histories(variant) for variant in results]
    for stem, tag, name in (("training_map50", MAP50_TAG, "Validation mAP50 (%)"), ("training_loss", LOSS_TAG, "Loss")):
        if any(history[tag] for variant_histories in histories for history in variant_histories):
            path = add_figure(stem, f"{name} during training, with a line for each run")
            _plot_training_curves(path, [variant.label for variant in results], histories, tag, name)
    return titles


def _plot_mean_ap(path: Path, results: Sequence[VariantResults]) -> None:
    replicate = "fold" if any(variant.is_cross_validated for variant in results) else "seed"
    xlabel = f"mAP50 (%) of each {replicate}"
    with open_chart(path, axes_height=0.2 + 0.18 * len(results), xlabel=xlabel) as axes:
        for row, variant in enumerate(results):
            values = [PERCENT * score for score in variant.collect_replicate_scores(itemgetter("map50"))]
            if values:
                color = get_series_style(row)["color"]
                axes.plot(values, [row] * len(values), MARKERS[row % len(MARKERS)], color=color, markersize=4)
                axes.plot(np.mean(values), row, "k|", markersize=10)
        labels = [variant.label if variant.metrics else f"{variant.label} (no result)" for variant in results]
        axes.set_yticks(range(len(results)), labels)
        axes.set_ylim(len(results) - 0.5, -0.5)
        axes.set_xlim(_widen_map_limits(*axes.get_xlim()))


def _widen_map_limits(low: float, high: float) -> tuple[float, float]:
    """Return axis limits that span at least MIN_MAP_SPAN, so that a negligible difference does not look large."""
    margin = max(MIN_MAP_SPAN - (high - low), 0) / 2
    return low - margin, high + margin


def _plot_means(path: Path, categories: Sequence[str], means: dict[str, list[Mean | None]], xlabel: str) -> None:
    series = {label: [mean.value if mean else None for mean in row] for label, row in means.items()}
    write_bar_chart(path, categories, series, xlabel=xlabel, digits=1)


def _plot_precision_recall(path: Path, results: Sequence[VariantResults]) -> None:
    with open_chart(path, xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02)) as axes:
        legend_entries = []
        for index, variant in enumerate(results):
            scored_runs = [run for run in variant.evaluations if run.metrics["map50"] is not None]
            if scored_runs:
                curves = [_compute_mean_precision(Matches.load(run.directory / MATCHES_FILE)) for run in scored_runs]
                (line,) = axes.plot(RECALL_THRESHOLDS, np.mean(curves, 0), **get_series_style(index))
                legend_entries.append((line, variant.label))
        add_legend(axes, legend_entries)


def _compute_mean_precision(matches: Matches) -> np.ndarray:
    """Return the interpolated precision at each of RECALL_THRESHOLDS, averaged over the classes with annotations."""
    curves = []
    for label in np.flatnonzero(matches.counts.any(0)).tolist():
        recall, precision = compute_precision_recall_curve(matches, label)
        curves.append(precision[np.searchsorted(recall[1:], RECALL_THRESHOLDS)])
    return np.mean(curves, 0)


def _plot_accuracy_against_cost(path: Path, results: Sequence[VariantResults], key: str, xlabel: str) -> None:
    with open_chart(path, xlabel=xlabel, ylabel="mAP50 (%)", xmargin=0.1, ymargin=0.1) as axes:
        legend_entries = []
        costs = []
        for index, variant in enumerate(results):
            cost = variant.get_cost(key)
            score = variant.average_score(itemgetter("map50"))
            if cost and score:
                color = get_series_style(index)["color"]
                (marker,) = axes.plot(cost.value, score.value, MARKERS[index % len(MARKERS)], color=color, markersize=5)
                axes.errorbar(cost.value, score.value, score.deviation, fmt="none", color=color, elinewidth=0.7)
                legend_entries.append((marker, variant.label))
                costs.append(cost.value)
        if max(costs) > MIN_LOG_SCALE_RATIO * min(costs) > 0:
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))  # The default formatters write mathtext.
            axes.xaxis.set_minor_formatter(NullFormatter())
        else:
            axes.set_xlim(0, 1.1 * max(costs) or 1)
        axes.set_ylim(_widen_map_limits(*axes.get_ylim()))
        axes.grid(linewidth=0.3)
        add_legend(axes, legend_entries)


def _read_histories(variant: VariantResults) -> list[History]:
    directories = (evaluation.training_directory for evaluation in variant.evaluations)
    return [read_training_history(path, (EPOCH_TAG, MAP50_TAG, LOSS_TAG)) for path in directories if path]


def _plot_training_curves(
    path: Path, labels: Sequence[str], histories: Sequence[Sequence[History]], tag: str, ylabel: str
) -> None:
    """Plot `tag` for each run of each row, by epoch if all runs logged their epochs, and otherwise by step."""
    has_epochs = all(history[EPOCH_TAG] for row in histories for history in row if history[tag])
    with open_chart(path, xlabel="Epoch" if has_epochs else "Training step", ylabel=ylabel) as axes:
        lines_by_label = {}
        for index, (label, row) in enumerate(zip(labels, histories, strict=True)):
            for history in filter(itemgetter(tag), row):
                positions, values = np.array(sorted(history[tag].items())).T
                if has_epochs:
                    steps, epochs = np.array(sorted(history[EPOCH_TAG].items())).T
                    positions = np.interp(positions, steps, epochs)
                scale = PERCENT if tag == MAP50_TAG else 1
                marker = MARKERS[index % len(MARKERS)] if len(values) <= MAX_MARKED_CURVE_POINTS else ""
                points = (_average_windows(positions), scale * _average_windows(values))
                (lines_by_label[label],) = axes.plot(*points, marker=marker, markersize=3, **get_series_style(index))
        axes.set_xlim(left=0)
        if tag == MAP50_TAG:
            axes.set_ylim(_widen_map_limits(*axes.get_ylim()))
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        add_legend(axes, [(line, label) for label, line in lines_by_label.items()])


def _average_windows(values: np.ndarray) -> np.ndarray:
    """Return the means of at most MAX_CURVE_POINTS consecutive windows of `values`."""
    window_size = math.ceil(len(values) / MAX_CURVE_POINTS)
    return np.array([values[start : start + window_size].mean() for start in range(0, len(values), window_size)])
