"""`xraydet train`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from xraydet.analysis.results import METRICS_FILE, collect_provenance, write_results
from xraydet.analysis.runs import read_metrics
from xraydet.checkpoint import Checkpoint
from xraydet.config.data import DataConfig
from xraydet.config.schema import InferenceConfig, TrainConfig
from xraydet.data import DatasetIndex, Split
from xraydet.data.novelty import (
    Novelty,
    TrainImageIndex,
    count_compared_images,
    estimate_comparison_seconds,
    omit_novel_subset,
)
from xraydet.distributed import all_gather_object, is_main_process, synchronize_ranks
from xraydet.engine.build import build_trainer, validate_components
from xraydet.engine.callbacks.validation import Validator
from xraydet.engine.launch import launch
from xraydet.engine.process_state import preserve_rng_state, set_cudnn_benchmark
from xraydet.engine.run_directory import CONFIG_FILE, SPLIT_DIRECTORY
from xraydet.engine.trainer import BEST_CHECKPOINT, LAST_CHECKPOINT
from xraydet.errors import FileError, UserError
from xraydet.files import write_yaml
from xraydet.inference.runner import SplitPredictions, run_inference_on_split
from xraydet.workflows.job import Job
from xraydet.workflows.loading import build_predictor
from xraydet.workflows.resume import apply_run_split_lists

TEST_DIRECTORY = "test"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    """The results of a finished training run.

    Attributes:
        metrics: The content of metrics.json: the scores of best.pt on the validation split.
        test_metrics: The content of test/metrics.json, or None if the test split was not evaluated.
        best_checkpoint: The path of best.pt.
        last_checkpoint: The path of last.pt, from which the run can be resumed.
        output_directory: The run directory.
    """

    metrics: dict[str, Any]
    test_metrics: dict[str, Any] | None
    best_checkpoint: Path
    last_checkpoint: Path
    output_directory: Path


class _Evaluation(NamedTuple):
    split: Split
    predictions: SplitPredictions | None  # of best.pt, if validation has computed them already
    novelty: Novelty | None  # only on rank 0


def train_model(job: Job[TrainConfig]) -> TrainResult:
    """Train or resume the run that `job` describes, and evaluate its best checkpoint."""
    config = job.config
    with preserve_rng_state():
        validate_components(config)
        launch(partial(_run_rank, job), config.device, config.devices, handles_stop_signal=True)
    synchronize_ranks()  # under torchrun, the other ranks wait until rank 0 has written the results
    directory = job.output_directory
    has_test_metrics = (directory / TEST_DIRECTORY / METRICS_FILE).exists()
    return TrainResult(
        metrics=read_metrics(directory),
        test_metrics=read_metrics(directory / TEST_DIRECTORY) if has_test_metrics else None,
        best_checkpoint=directory / BEST_CHECKPOINT,
        last_checkpoint=directory / LAST_CHECKPOINT,
        output_directory=directory,
    )


def _run_rank(job: Job[TrainConfig]) -> None:
    with job.activate_logging_and_plugins(is_main_process=is_main_process()), set_cudnn_benchmark(False):
        config, evaluations = _run_trainer(job)
        if evaluations:
            synchronize_ranks()  # rank 0 has written best.pt
            _evaluate_best_checkpoint(config, job.output_directory, evaluations)


def _run_trainer(job: Job[TrainConfig]) -> tuple[TrainConfig, list[_Evaluation]]:
    """Train to the end.

    Returns:
        The config with its automatic values resolved, and the evaluations of best.pt that are to be written; none if
        the run has them already.
    """
    config = job.config
    directory = job.output_directory
    is_resumed = (directory / LAST_CHECKPOINT).exists()
    dataset = _load_resumed_dataset(config.data, directory) if is_resumed else DatasetIndex(config.data)
    if not is_resumed:  # A stored run keeps its splits.
        dataset.require_disjoint_splits()
    if config.data.name == "synthetic":
        log.info("The data is synthetic. Its scores say nothing about real scans.")
    test_split = dataset.get_split("test") if config.test and "test" in dataset.split_names else None
    val_split = dataset.get_split("val")
    # The validation split comes last, since its metrics.json marks the run as complete.
    evaluation_splits = [split for split in (test_split, val_split) if split is not None]
    train_split = dataset.get_split("train")
    # The search for near-duplicates follows the last step, and the time budget counts it as spent from the start.
    start_time = job.start_time - _estimate_search_seconds(config, train_split, evaluation_splits)
    with _explain_out_of_memory(config):
        trainer = build_trainer(config, train_split, val_split, directory, start_time=start_time, test_split=test_split)
    config = trainer.config
    is_complete = trainer.is_finished and all(_has_current_results(split, directory) for split in evaluation_splits)
    if all_gather_object(is_complete)[0]:
        log.info(
            "This run finished after epoch %d. To train longer, raise solver.epochs or solver.max_minutes.",
            trainer.epoch,
        )
        return config, []
    if is_main_process():
        if not is_resumed:
            dataset.write_split_lists(directory / SPLIT_DIRECTORY)
        write_yaml(directory / CONFIG_FILE, config.to_dict())
        for results_directory in (directory, directory / TEST_DIRECTORY):  # an extended run is no longer complete
            (results_directory / METRICS_FILE).unlink(missing_ok=True)
    with _explain_out_of_memory(config):
        trainer.train()

    validator = trainer.get_callback(Validator)
    log.info("The best epoch was %d.", validator.best_epoch)
    novelties = _compare_with_train_split(dataset, train_split, evaluation_splits) if is_main_process() else {}
    return config, [
        _Evaluation(split, validator.best_predictions if split is val_split else None, novelties.get(split.name))
        for split in evaluation_splits
    ]


def _estimate_search_seconds(config: TrainConfig, train_split: Split, evaluation_splits: list[Split]) -> float:
    """Estimate the time of `_compare_with_train_split`, or return 0 if the run has no time budget."""
    if not config.solver.max_minutes:
        return 0
    query_counts = [len(split) for split in evaluation_splits]
    if not config.test:  # The test split is not loaded yet, and is assumed to be as large as val.
        query_counts.append(count_compared_images(evaluation_splits[-1]))
    return estimate_comparison_seconds(train_split, query_counts, config.data.white_level)


def _compare_with_train_split(
    dataset: DatasetIndex, train_split: Split, evaluation_splits: list[Split]
) -> dict[str, Novelty]:
    """Log how many val and test images have a near-duplicate in train. Return the result for each evaluated split."""
    try:
        train_index = TrainImageIndex(train_split, dataset.config.white_level)
    except FileError as error:
        return dict.fromkeys((split.name for split in evaluation_splits), omit_novel_subset(error))
    novelties = {split.name: train_index.find_novel_images(split) for split in evaluation_splits}
    if "test" in dataset.split_names and "test" not in novelties:
        train_index.find_novel_images(dataset.inspect_split("test"), limit_benign=True)
    return novelties


def _evaluate_best_checkpoint(config: TrainConfig, run_directory: Path, evaluations: list[_Evaluation]) -> None:
    best = Checkpoint.load(run_directory / BEST_CHECKPOINT)
    inference_config = InferenceConfig(
        device=config.device, precision=config.inference_precision, cuda_graphs=config.cuda_graphs
    )
    predictor = build_predictor(best, inference_config)
    for split, predictions, novelty in evaluations:
        if predictions is None:
            predictions = run_inference_on_split(predictor, split, compute_clutter=True)
        if is_main_process():
            write_results(
                _get_results_directory(split, run_directory),
                split,
                predictions,
                protocol=config.protocol,
                metadata=collect_provenance(best, predictor) | {"settings": config.to_dict()},
                white_level=config.data.white_level,
                plots=config.plots,
                novelty=novelty,
            )


def _get_results_directory(split: Split, run_directory: Path) -> Path:
    return run_directory / TEST_DIRECTORY if split.name == "test" else run_directory


def _has_current_results(split: Split, run_directory: Path) -> bool:
    """Return whether the run has results for `split` with its current labels."""
    directory = _get_results_directory(split, run_directory)
    if not (directory / METRICS_FILE).exists():
        return False
    return read_metrics(directory)["split_fingerprint"] == split.compute_fingerprint()


def _load_resumed_dataset(data_config: DataConfig, run_directory: Path) -> DatasetIndex:
    """Return the dataset with the run's stored splits, and warn of images that a new run would add to them."""
    listed_config = apply_run_split_lists(data_config, run_directory)
    if listed_config is None:
        raise UserError(
            f"{run_directory / SPLIT_DIRECTORY} is missing, so the run cannot keep its splits. "
            "Restore it, or start a new run with weights=RUN_DIR/last.pt."
        )
    dataset = DatasetIndex(listed_config)
    if not is_main_process():  # only rank 0 logs, so the others need not read the labels a second time
        return dataset
    try:
        new_files = DatasetIndex(data_config).list_files() - dataset.list_files()
    except UserError:  # the user's own `data.lists` are gone, and the run does not need them
        return dataset
    if new_files:
        log.warning(
            "A resumed run keeps its splits, so it ignores %d new scans, such as %s. "
            "To use them, start a new run with weights=RUN_DIR/best.pt.",
            len(new_files),
            min(new_files),
        )
    return dataset


@contextmanager
def _explain_out_of_memory(config: TrainConfig) -> Iterator[None]:
    """Replace a GPU's OutOfMemoryError with a UserError that names the remedies."""
    try:
        yield
    except torch.OutOfMemoryError:
        solver = config.solver
        raise UserError(
            f"The GPU ran out of memory with solver.batch_size={solver.batch_size}. Gradient accumulation keeps the "
            f"recipe with smaller batches: solver.batch_size={max(solver.batch_size // 2, 1)} "
            f"solver.nominal_batch_size={solver.nominal_batch_size or solver.batch_size}. "
            "More `devices`, a smaller image_size and augment_on_device=false also help."
        ) from None
