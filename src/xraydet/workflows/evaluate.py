"""`xraydet eval`."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from xraydet.analysis.results import METRICS_FILE, collect_provenance, write_results
from xraydet.checkpoint import Checkpoint, ModelMetadata
from xraydet.config.schema import EvalConfig
from xraydet.data import DatasetIndex, Split
from xraydet.data.images import read_image
from xraydet.data.novelty import Novelty, TrainImageIndex, omit_novel_subset
from xraydet.data.views import group_indices_by_bag
from xraydet.distributed import all_gather_object, is_main_process
from xraydet.engine.launch import launch
from xraydet.engine.run_directory import SPLIT_DIRECTORY
from xraydet.errors import UserError
from xraydet.evaluation.predictions import read_predictions
from xraydet.files import read_json, read_lines
from xraydet.inference.calibration import void_calibration
from xraydet.inference.runner import SplitPredictions, measure_image_clutter, run_inference_on_split
from xraydet.progress import track_progress
from xraydet.threads import prefetch_map
from xraydet.workflows.errors import IncompleteResultError
from xraydet.workflows.job import Job
from xraydet.workflows.loading import build_predictor, load_model_file
from xraydet.workflows.run_data import apply_data_overrides, load_split, resolve_data_config
from xraydet.workflows.training_split import load_checkpoint_train_split, load_train_split

VARIANT_KEYS = ("name", "image_size", "skip_air", "white_level", "tiling", "flip_tta", "nms_iou")
"""The options by which `report` distinguishes evaluations of one model, besides `min_score`."""
SIZE_KEYS = {"params": "params_fused", "gflops": "gflops", "latency_ms": "latency_ms"}
"""The options that describe the model of a predictions file, and their keys in `metrics.json`."""

log = logging.getLogger(__name__)


def evaluate_model(job: Job[EvalConfig]) -> dict[str, Any]:
    """Score a model or a predictions file, and return the content of `metrics.json`.

    Raises:
        IncompleteResultError: After all results are written, if a scan gave no result.
    """
    config = job.config
    if (config.checkpoint is None) == (config.predictions is None):
        raise UserError("Give either checkpoint=FILE or predictions=FILE.")
    if config.predictions and config.threshold is not None:
        raise UserError("threshold needs checkpoint=FILE. A predictions file is scored at the threshold of best F1.")
    for option in ("flip_tta", "nms_iou"):
        if config.predictions and getattr(config, option) is not None:
            raise UserError(f"{option} needs checkpoint=FILE. A predictions file is scored as it is.")
    for option in SIZE_KEYS:
        if config.checkpoint and getattr(config, option) is not None:
            raise UserError(f"{option} needs predictions=FILE. For a checkpoint, `xraydet profile` measures it.")
    launch(partial(_evaluate_on_rank, job), config.device, config.devices if config.checkpoint else 1)
    metrics: Any = read_json(job.output_directory / METRICS_FILE) if is_main_process() else None
    metrics = all_gather_object(metrics)[0]  # Under torchrun, every rank returns them.
    if metrics["errors"]:
        predictions_path = job.output_directory / "predictions.json"
        raise IncompleteResultError(f"{metrics['errors']} scans gave no result. See {predictions_path}", metrics)
    return metrics


def _evaluate_on_rank(job: Job[EvalConfig]) -> None:
    config = apply_data_overrides(job.config, job.config.data, job.override_keys)
    with job.activate_logging_and_plugins(is_main_process=is_main_process()):
        if config.checkpoint:
            _evaluate_model_file(job, config, Path(config.checkpoint).expanduser())
        else:
            _evaluate_predictions_file(job, config, Path(config.predictions or "").expanduser())


def _evaluate_model_file(job: Job[EvalConfig], config: EvalConfig, model_path: Path) -> None:
    model = load_model_file(model_path)
    split = load_split(config, job.override_keys, model)
    _warn_of_train_overlap(split, model_path.parent)
    predictor = build_predictor(model, config, config.threshold)
    if model.calibration and any(len(indices) > model.calibration.views for indices in group_indices_by_bag(split)):
        void_calibration(predictor, "views")
    # A threshold below min_score still decides the statuses.
    lowest_score = min(config.min_score, *predictor.thresholds)
    predictions = run_inference_on_split(predictor, split, min_score=lowest_score, compute_clutter=config.difficult)
    provenance = collect_provenance(model, predictor)
    _write_evaluation(job, config, split, predictions, provenance, predictor.preprocess.white_level, model)


def _evaluate_predictions_file(job: Job[EvalConfig], config: EvalConfig, path: Path) -> None:
    data_config = resolve_data_config(config.data, job.override_keys, path.parent)
    if config.views is not None:
        data_config = data_config.model_copy(update={"views": config.views})
    if "min_score" not in job.override_keys:
        config = config.model_copy(update={"min_score": 0})
    split = DatasetIndex(data_config).get_split(config.split)
    white_level = config.white_level or data_config.white_level
    detections, faults = read_predictions(
        path, split, first_category_id=config.first_category_id, classes=config.classes, image_ids=config.image_ids
    )
    clutter = _measure_split_clutter(split, white_level) if config.difficult else None
    sizes = {key: value for option, key in SIZE_KEYS.items() if (value := getattr(config, option)) is not None}
    provenance = {"image_size": config.image_size, "seed": None, **sizes, "settings": {"name": str(path)}}
    _write_evaluation(
        job, config, split, SplitPredictions(detections, faults, clutter=clutter), provenance, white_level
    )


def _write_evaluation(
    job: Job[EvalConfig],
    config: EvalConfig,
    split: Split,
    predictions: SplitPredictions,
    provenance: dict[str, Any],
    white_level: int | None,
    model: ModelMetadata | None = None,
) -> None:
    if not is_main_process():
        return
    values = config.to_dict()
    variant_values = {key: values[key] for key in VARIANT_KEYS if values[key] is not None}
    recorded_config = provenance["settings"] | variant_values | {"min_score": config.min_score}
    write_results(
        job.output_directory,
        split,
        predictions,
        protocol=config.protocol,
        metadata=provenance | {"settings": recorded_config},
        white_level=white_level,
        plots=config.plots,
        min_score=config.min_score,
        novelty=_compare_with_train_split(job, split, white_level, model) if config.novel else None,
    )


def _compare_with_train_split(
    job: Job[EvalConfig], split: Split, white_level: int | None, model: ModelMetadata | None
) -> Novelty:
    """Compare `split` with the training split of a checkpoint, or else with that of the evaluated dataset."""
    config = job.config
    directory = Path(config.checkpoint or config.predictions or "").expanduser().parent
    data_config = resolve_data_config(config.data, job.override_keys, directory, model)
    try:
        if isinstance(model, Checkpoint):
            train_split = load_checkpoint_train_split(model, directory, data_config.root)
        else:  # `data.limit` shortens the evaluation, and says nothing about the training.
            train_split = load_train_split(DatasetIndex(data_config.model_copy(update={"limit": None})))
        train_index = TrainImageIndex(train_split, white_level)
    except UserError as error:
        return omit_novel_subset(error)
    return train_index.find_novel_images(split)


def _warn_of_train_overlap(split: Split, run_directory: Path) -> None:
    train_list_path = run_directory / SPLIT_DIRECTORY / "train.txt"
    if split.name == "train" or not train_list_path.is_file():
        return
    shared_files = set(split.files).intersection(file for _, file in read_lines(train_list_path))
    if shared_files:
        log.warning(
            "%d of these %s scans have the names of scans that the run trained on, such as %s.",
            len(shared_files),
            split.name,
            min(shared_files),
        )


def _measure_split_clutter(split: Split, white_level: int | None) -> np.ndarray:
    """Return the clutter measures [images, 3], which are zero for benign scans."""

    def measure_clutter(image_index: int) -> np.ndarray:
        if not split.has_threat[image_index]:
            return np.zeros(3)
        return measure_image_clutter(split, image_index, read_image(split.get_image_path(image_index), white_level))

    measures = prefetch_map(measure_clutter, range(len(split)))
    return np.array(list(track_progress(measures, "Measuring clutter", len(split))))
