"""Cross-validation in reports: the fold of a run, and whether runs on different scans are folds of one partition."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from xraydet.engine.run_directory import SPLIT_DIRECTORY
from xraydet.files import read_lines

NON_PARTITION_KEYS = frozenset({"fold", "skip_bad", "benign_share", "white_level", "views", "allow_overlap"})
"""The options of `data` in which the runs of one partition may differ. An `eval` run stores its own values of them."""


class Fold(NamedTuple):
    """The fold of a cross-validation that a run was trained or scored on.

    Attributes:
        fold_index: `data.fold`.
        fold_count: `data.folds`.
        partition: The other options of `data` that select the scans, as comparable text.
    """

    fold_index: int
    fold_count: int
    partition: str


class Evaluation(NamedTuple):
    """The results of one run on one split.

    Attributes:
        directory: The directory that has `metrics.json` and `matches.npz`.
        metrics: The content of `metrics.json`.
        fold: The run's fold, if it is part of a cross-validation.
        training_directory: The directory of the run that trained the model, if it is known.
    """

    directory: Path
    metrics: dict[str, Any]
    fold: Fold | None
    training_directory: Path | None = None

    @property
    def fingerprint(self) -> str:
        """The digest of the scans and annotations that were scored."""
        return self.metrics["split_fingerprint"]


def get_fold(model_data: Mapping[str, Any] | None, command_data: Mapping[str, Any] | None) -> Fold | None:
    """Return the fold of a run, or None if it is no part of a cross-validation.

    Args:
        model_data: The `data` options with which the model was trained, if they are known.
        command_data: The `data` options of the run itself. Without a `name`, they only override `model_data`.
    """
    command_data = command_data or {}
    merged_data = {**(model_data or {}), **{key: value for key, value in command_data.items() if value}}
    fold_values = command_data if command_data.get("folds") else merged_data
    if not fold_values.get("folds"):
        return None
    values = command_data if command_data.get("name") else merged_data
    partition = {key: value for key, value in sorted(values.items()) if value and key not in NON_PARTITION_KEYS}
    return Fold(fold_values.get("fold", 0), fold_values["folds"], repr(partition))


def find_partition_conflict(evaluations: Sequence[Evaluation]) -> str | None:
    """Return why `evaluations`, which differ in their scans, are not folds of one partition, or None if they are.

    Runs with different `data` options are of one partition if they have a fold in common, with the same scans.
    """
    first_by_index: dict[int, Evaluation] = {}
    indices_by_partition: dict[str, set[int]] = {}
    fold_counts = set()
    for evaluation in evaluations:
        fold = evaluation.fold
        if fold is None:
            return f"{evaluation.directory} is not a fold of a cross-validation."
        first = first_by_index.setdefault(fold.fold_index, evaluation)
        if first.fingerprint != evaluation.fingerprint:
            return f"Fold {fold.fold_index} has different scans in {first.directory} and {evaluation.directory}."
        indices_by_partition.setdefault(fold.partition, set()).add(fold.fold_index)
        fold_counts.add(fold.fold_count)
    if len(fold_counts) > 1:
        return "They differ in data.folds."
    if len({evaluation.fingerprint for evaluation in evaluations}) < len(first_by_index):
        return "Some folds have the same scans, and others do not."
    reference_indices = max(indices_by_partition.values(), key=len)
    if any(indices.isdisjoint(reference_indices) for indices in indices_by_partition.values()):
        return "They differ in other data options than data.fold, and have no fold in common."
    return _find_overlapping_folds([evaluation.directory for evaluation in first_by_index.values()])


def _find_overlapping_folds(run_directories: Sequence[Path]) -> str | None:
    """Detect a dataset that changed between the jobs of a sweep, from the validation lists that training runs store."""
    directory_by_file: dict[str, Path] = {}
    for directory in run_directories:
        list_path = directory / SPLIT_DIRECTORY / "val.txt"
        for _, file in read_lines(list_path) if list_path.is_file() else ():
            if directory_by_file.setdefault(file, directory) != directory:
                return f"{file} is in the val split of both {directory_by_file[file]} and {directory}."
    return None
