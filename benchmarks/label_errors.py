"""Inject errors into a split's annotations, and measure how many of them `audit checkpoint=...` ranks at the top.

python -m benchmarks.label_errors RUN_DIRECTORY/best.pt

Inference runs once. Each trial corrupts 5% of the N annotations with one kind of error. Its recall is the fraction of
those errors among the first N/10 entries of the combined ranking, with the right kind. The benchmark fails if the mean
recall of swapped classes is below 80%.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

import xraydet
from xraydet.analysis.label_errors import ERROR_KINDS, MATCH_IOU, ErrorKind, Suspect, rank_suspects
from xraydet.data import DatasetIndex, Split
from xraydet.evaluation.matching import compute_box_iou
from xraydet.inference.runner import SplitPredictions, run_inference_on_split
from xraydet.structures import GroundTruth
from xraydet.workflows.run_data import resolve_data_config

ERROR_FRACTION = 0.05
TOP_FRACTION = 0.1
MIN_SWAP_RECALL = 0.8
MARGIN_RANGE = (0.1, 0.5)
"""Each edge of a loosened box moves outward by a fraction of the box's side in this range."""


def inject_errors(split: Split, kind: ErrorKind, rows: np.ndarray, generator: np.random.Generator) -> Split:
    """Return `split` with an error of `kind` at each of `rows`, which are indices into `split.annotations`.

    A swapped class is uniform over the other classes. A spurious box is a copy of the annotation at a uniform position
    in the same image, and is appended to that image's annotations.
    """
    boxes = split.annotations.boxes.copy()
    labels = split.annotations.labels.copy()
    image_indices = split.get_annotation_image_indices()
    kept_rows = np.arange(len(labels))
    box_sizes = boxes[rows, 2:] - boxes[rows, :2]
    image_sizes = split.image_sizes[image_indices[rows], ::-1]
    if kind == "wrong_class":
        class_count = len(split.class_names)
        labels[rows] = (labels[rows] + generator.integers(1, class_count, len(rows))) % class_count
    elif kind == "loose_box":
        margins = generator.uniform(*MARGIN_RANGE, (len(rows), 4)) * np.hstack([-box_sizes, box_sizes])
        boxes[rows] = (boxes[rows] + margins).clip(0, np.tile(image_sizes, 2))
    elif kind == "missing_box":
        kept_rows = np.delete(kept_rows, rows)
    else:
        kept_rows = np.append(kept_rows, rows)
    boxes = boxes[kept_rows]
    if kind == "spurious_box":
        origins = generator.random((len(rows), 2)) * np.maximum(image_sizes - box_sizes, 0)
        boxes[len(labels) :] = np.hstack([origins, origins + box_sizes])
    order = np.argsort(image_indices[kept_rows], kind="stable")
    kept_rows = kept_rows[order]
    return replace(
        split,
        annotations=GroundTruth(boxes[order], labels[kept_rows], split.annotations.crowd[kept_rows]),
        annotation_offsets=np.searchsorted(image_indices[kept_rows], np.arange(len(split) + 1)),
    )


def find_injected_row(split: Split, rows: np.ndarray, suspect: Suspect) -> int | None:
    """Return the one of `rows` whose injected error `suspect` refers to, or None. `split` is the uncorrupted one."""
    start, stop = split.annotation_offsets[suspect.image_index : suspect.image_index + 2]
    image_rows = rows[(rows >= start) & (rows < stop)]
    if suspect.annotation_index is None:
        ious = compute_box_iou(suspect.suggestion.boxes, split.annotations.boxes[image_rows])
        return int(image_rows[ious.argmax()]) if ious.max(initial=0) >= MATCH_IOU else None
    row = int(start + suspect.annotation_index)
    if suspect.kind == "spurious_box":
        return int(image_rows[row - stop]) if row >= stop else None
    return row if row in image_rows else None


def run_trial(split: Split, predictions: SplitPredictions, kind: ErrorKind, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of the injected errors, and a mask of those in the first TOP_FRACTION of the ranking."""
    generator = np.random.default_rng(seed)
    candidate_rows = np.flatnonzero(~split.annotations.crowd)
    rows = generator.choice(candidate_rows, max(round(ERROR_FRACTION * len(candidate_rows)), 1), replace=False)
    ranking = rank_suspects([inject_errors(split, kind, rows, generator)], [predictions])
    top_suspects = [suspect for _, suspect in ranking[: int(TOP_FRACTION * len(candidate_rows))]]
    found_rows = {find_injected_row(split, rows, suspect) for suspect in top_suspects if suspect.kind == kind}
    return rows, np.array([row in found_rows for row in rows.tolist()])


def measure_recall(split: Split, predictions: SplitPredictions, kind: ErrorKind, seeds: range) -> dict[str, Any]:
    """Return a table row with the recall of `kind`: its mean and range over `seeds`, and its mean by true class."""
    rows, is_found = map(np.stack, zip(*(run_trial(split, predictions, kind, seed) for seed in seeds), strict=True))
    recalls = is_found.mean(1)
    labels = split.annotations.labels[rows]
    return {
        "Error": kind,
        "Recall": recalls.mean(),
        "Lowest": recalls.min(),
        "Highest": recalls.max(),
        "Seeds at target": (recalls >= MIN_SWAP_RECALL).mean(),
        **{split.class_names[label]: is_found[labels == label].mean() for label in np.unique(labels)},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path, help="a checkpoint in its run directory")
    parser.add_argument("--split", default="val")
    parser.add_argument("--seeds", type=int, default=50, dest="seed_count", help="number of trials of each kind")
    options = parser.parse_args()
    split = DatasetIndex(resolve_data_config({}, frozenset(), options.checkpoint.parent)).get_split(options.split)
    predictions = run_inference_on_split(xraydet.load(options.checkpoint), split)

    results = {kind: measure_recall(split, predictions, kind, range(options.seed_count)) for kind in ERROR_KINDS}
    print(f"{len(split):,} scans, with the annotations {split.count_annotations_per_class()}.")
    print(tabulate(list(results.values()), "keys", "github", floatfmt=".1%"))
    if results["wrong_class"]["Recall"] < MIN_SWAP_RECALL:
        sys.exit("FAILED")


if __name__ == "__main__":
    main()
