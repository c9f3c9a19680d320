"""The ranking of suspect annotations as a part of `audit.json`, as CSV and as a log message."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from tabulate import tabulate

from xraydet.analysis.label_errors import Suspect
from xraydet.data import Split
from xraydet.files import format_csv
from xraydet.inference.runner import SplitPredictions

MAX_LOGGED_ENTRIES = 10
BOX_COORDINATES = ("x1", "y1", "x2", "y2")
MEMORIZATION_NOTE = (
    "A model partly memorizes the labels that it trained on, so errors in its training scans get lower scores. "
    "Rank those scans with a model that did not train on them."
)


def build_label_report(
    splits: Sequence[Split], split_predictions: Sequence[SplitPredictions], ranking: Sequence[tuple[Split, Suspect]]
) -> dict[str, Any]:
    """Return the keys `ranking` and `suspect_labels` of `audit.json` for the result of `rank_suspects`."""
    image_count = 0
    annotation_count = 0
    faults: list[dict[str, Any]] = []
    for split, predictions in zip(splits, split_predictions, strict=True):
        errors = predictions.errors
        image_count += len(split) - len(errors)
        annotation_count += int((~split.annotations.crowd).sum())
        annotation_count -= sum(int((~split.get_ground_truth(index).crowd).sum()) for index in errors)
        faults += _describe_faults(split, predictions)
    return {
        "ranking": {
            "splits": [split.name for split in splits],
            "images": image_count,
            "annotations": annotation_count,
            "note": MEMORIZATION_NOTE,
            "faults": sorted(faults, key=lambda fault: fault["ranked"]),
        },
        "suspect_labels": [_describe_suspect(rank, *entry) for rank, entry in enumerate(ranking, 1)],
    }


def format_suspects_csv(suspects: Sequence[dict[str, Any]]) -> str:
    """Format `suspect_labels` as CSV, with one column for each box coordinate, in whole pixels."""
    headers = [
        *("rank", "score", "kind", "split", "file", "label", *BOX_COORDINATES),
        *(f"suggested_{name}" for name in ("label", *BOX_COORDINATES)),
    ]
    rows: list[Sequence[object]] = [headers]
    for suspect in suspects:
        row: list[object] = [suspect[key] for key in ("rank", "score", "kind", "split", "file")]
        for prefix in ("", "suggested_"):
            box = suspect[f"{prefix}box"]
            row.append(suspect[f"{prefix}label"])
            row += map(round, box) if box else [None] * len(BOX_COORDINATES)
        rows.append(row)
    return format_csv(rows)


def format_suspects(report: dict[str, Any]) -> str:
    """Format the result of `build_label_report` as a summary and a table of the first suspects."""
    ranking = report["ranking"]
    suspects = report["suspect_labels"]
    summary = (
        f"Ranked {ranking['annotations']:,} annotations in {ranking['images']:,} scans "
        f"of {', '.join(ranking['splits'])}: {len(suspects):,} suspects."
    )
    lines = [summary]
    if suspects:
        keys = ("rank", "score", "kind", "split", "file", "label", "suggested_label")
        rows = [[suspect[key] for key in keys] for suspect in suspects[:MAX_LOGGED_ENTRIES]]
        lines.append(tabulate(rows, keys, floatfmt=".2f", disable_numparse=[4, 5, 6]))
    return "\n".join([*lines, ranking["note"]])


def format_ranking_faults(faults: Sequence[dict[str, Any]]) -> str:
    """Format `ranking.faults` as the counts by cause, separately for the files that are not ranked."""
    lines = []
    for is_ranked, description in (
        (False, "files gave no result and are not ranked"),
        (True, "scans failed an input check and may have errors that are not listed"),
    ):
        counts = Counter(fault["cause"] for fault in faults if fault["ranked"] == is_ranked)
        if counts:
            causes = ", ".join(f"{cause}: {count:,}" for cause, count in counts.most_common())
            lines.append(f"{counts.total():,} {description} ({causes}).")
    return "\n".join([*lines, "audit.json names them in ranking.faults."])


def _describe_suspect(rank: int, split: Split, suspect: Suspect) -> dict[str, Any]:
    entry = {
        "rank": rank,
        "score": round(suspect.score, 4),
        "kind": suspect.kind,
        "split": split.name,
        "file": split.files[suspect.image_index],
        **dict.fromkeys(("label", "box", "suggested_label", "suggested_box")),
    }
    if suspect.annotation_index is not None:
        ground_truth = split.get_ground_truth(suspect.image_index)
        entry["label"] = split.class_names[ground_truth.labels[suspect.annotation_index]]
        entry["box"] = ground_truth.boxes[suspect.annotation_index].astype(float).round(2).tolist()
    if len(suspect.suggestion):
        entry["suggested_label"] = split.class_names[suspect.suggestion.labels[0]]
        entry["suggested_box"] = suspect.suggestion.boxes[0].astype(float).round(2).tolist()
    return entry


def _describe_faults(split: Split, predictions: SplitPredictions) -> Iterator[dict[str, Any]]:
    """Yield an entry for each file that validation excluded from `split`, and for each image with a fault."""
    problems_by_file = {problem.file: problem for problem in reversed(split.problems) if problem.blocking}
    for file, problem in sorted(problems_by_file.items()):
        yield {"split": split.name, "file": file, "cause": "invalid", "message": str(problem), "ranked": False}
    for index, fault in predictions.faults.items():
        file = split.get_image_path(index)
        yield {"split": split.name, "file": file, **fault._asdict(), "ranked": not fault.is_fatal}
