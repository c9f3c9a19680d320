"""The audit of a dataset: its statistics, its annotation and image problems, and near-duplicates between splits."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from xraydet.analysis.charts import add_legend, open_chart, write_bar_chart
from xraydet.analysis.galleries import Gallery
from xraydet.analysis.leakage import find_leakage, write_pair_grid
from xraydet.data import DatasetIndex, Split
from xraydet.fonts import format_class_names

MAX_PLOTTED_BOXES = 5000

log = logging.getLogger(__name__)


def build_audit_report(dataset: DatasetIndex, output_directory: Path) -> dict[str, Any]:
    """Decode every image, write the plots to `output_directory`, and return the content of `audit.json`."""
    splits = {name: dataset.inspect_split(name) for name in dataset.split_names}
    white_level = dataset.config.white_level
    leakage = find_leakage(list(splits.values()), white_level)
    write_pair_grid(output_directory / "near_duplicates.png", leakage.examples, white_level)
    split_problems = [problem for split in splits.values() for problem in split.problems]
    problems = [*dataset.problems, *split_problems, *leakage.problems]

    class_names = format_class_names(dataset.class_names)
    class_counts = {name: list(split.count_annotations_per_class().values()) for name, split in splits.items()}
    write_bar_chart(output_directory / "classes.png", class_names, class_counts, xlabel="Annotations")
    _plot_box_sizes(output_directory / "box_sizes.png", splits, class_names)
    for name, split in splits.items():
        Gallery(split, white_level).write_samples(output_directory / f"samples_{name}.png")

    sorted_problems = sorted(dict.fromkeys(problems), key=lambda problem: not problem.blocking)
    summaries = {name: _summarize_split(split) for name, split in splits.items()}
    for name, summary in summaries.items():
        if summary["crowd"] or summary["repeated"]:
            log.info("%s has %d crowd regions and %d dropped repeats.", name, summary["crowd"], summary["repeated"])
    return {
        "splits": summaries,
        "problems": [problem._asdict() for problem in sorted_problems],
        "near_duplicates": leakage.pairs,
    }


def _summarize_split(split: Split) -> dict[str, Any]:
    return {
        "images": len(split),
        "benign": int((~split.has_threat).sum()),
        "boxes": split.count_annotations_per_class(),
        "crowd": int(split.annotations.crowd.sum()),
        "repeated": split.repeated_count,
    }


def _plot_box_sizes(path: Path, splits: Mapping[str, Split], class_names: list[str]) -> None:
    boxes = np.concatenate([split.annotations.boxes for split in splits.values()])
    labels = np.concatenate([split.annotations.labels for split in splits.values()])
    step = len(labels) // MAX_PLOTTED_BOXES + 1
    sizes = boxes[::step, 2:] - boxes[::step, :2]
    with open_chart(path, xlabel="Width in pixels", ylabel="Height in pixels") as axes:
        legend_entries = []
        for label, class_name in enumerate(class_names):
            widths, heights = sizes[labels[::step] == label].T
            (markers,) = axes.plot(widths, heights, ".", markersize=4, alpha=0.5)
            legend_entries.append((markers, class_name))
        add_legend(axes, legend_entries)
