"""The training split of an evaluated model, against which the subset `novel` is defined."""

import fnmatch
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from xraydet.analysis.results import METRICS_FILE
from xraydet.analysis.runs import read_metrics
from xraydet.checkpoint import Checkpoint
from xraydet.config.base import validate_config
from xraydet.config.data import DataConfig
from xraydet.data import DatasetIndex, Split
from xraydet.errors import UserError
from xraydet.migrations import migrate_run_config
from xraydet.workflows.resume import apply_run_split_lists, read_run_config

RESUMABLE_DATA_KEYS = {"root", "skip_bad"}
"""The data options in which a checkpoint may differ from its run, since a resumed run may change them."""


def load_checkpoint_train_split(checkpoint: Checkpoint, directory: Path, evaluated_root: str) -> Split:
    """Return the split that `checkpoint` was trained on.

    Args:
        checkpoint: Its stored data config applies unless it is in its run directory.
        directory: The directory that contains the checkpoint.
        evaluated_root: `data.root` of the evaluation. It replaces a run's root that no longer exists, if the run's
            validation split has the same fingerprint there.

    Raises:
        UserError: If the training images are not available.
    """
    stored_values = migrate_run_config(checkpoint.settings).get("data")
    if not isinstance(stored_values, dict) or not stored_values.get("name"):
        raise UserError("The checkpoint does not record its training data.")
    data_config = validate_config(DataConfig, stored_values, prefix="data.")
    run_config = read_run_config(directory)
    is_own_run = run_config and _is_same_dataset(run_config.data, data_config)
    if run_config and is_own_run and (listed_config := apply_run_split_lists(run_config.data, directory)):
        data_config = listed_config
        if not os.path.exists(data_config.root) and (directory / METRICS_FILE).exists():
            with suppress(UserError):  # The evaluated dataset is another one.
                dataset = DatasetIndex(data_config.model_copy(update={"root": evaluated_root}))
                if dataset.inspect_split("val").compute_fingerprint() == read_metrics(directory)["split_fingerprint"]:
                    return load_train_split(dataset)
    if not os.path.exists(data_config.root):
        raise UserError(f"The model's training data, {data_config.root}, does not exist.")
    if data_config.name == "synthetic" and not _is_generated(data_config):
        raise UserError(f"The synthetic training data is no longer in {data_config.root}.")
    return load_train_split(DatasetIndex(data_config))


def load_train_split(dataset: DatasetIndex) -> Split:
    """Return the training split of `dataset`, without logging its warnings.

    Raises:
        UserError: If there is none, or if it lacks images that a model may have been trained on.
    """
    split = dataset.inspect_split("train")
    for problem in (*dataset.problems, *split.problems):
        if problem.blocking and not (dataset.config.skip_bad and os.access(problem.file, os.R_OK)):
            raise UserError(f"The training split cannot be compared: {problem}")
    if not len(split):
        raise UserError("The training split has no valid image.")
    return split


def _is_same_dataset(first: DataConfig, second: DataConfig) -> bool:
    return first.model_dump(exclude=RESUMABLE_DATA_KEYS) == second.model_dump(exclude=RESUMABLE_DATA_KEYS)


def _is_generated(data_config: DataConfig) -> bool:
    """Return whether a synthetic dataset is on disk. Otherwise its reader would write to a checkpoint's stored path."""
    pattern = "{train}-{val}-{test}_{size}px_*_seed{seed}".format_map(defaultdict(lambda: "*", data_config.to_dict()))
    return bool(fnmatch.filter(os.listdir(data_config.root), pattern)) if os.path.isdir(data_config.root) else False
