"""The `export` command."""

import logging
from pathlib import Path

import numpy as np

from xraydet.acceleration.runtime import resolve_device
from xraydet.checkpoint import Checkpoint
from xraydet.config.schema import ExportConfig
from xraydet.data import DatasetIndex
from xraydet.errors import UserError
from xraydet.export.exporter import VERIFICATION_IMAGE_COUNT, export_checkpoint
from xraydet.export.formats import FORMATS, ExportFormat
from xraydet.workflows.job import Job
from xraydet.workflows.loading import resolve_thresholds
from xraydet.workflows.run_data import apply_data_overrides, resolve_data_config
from xraydet.workflows.sources import Sources

log = logging.getLogger(__name__)


def export_model(job: Job[ExportConfig]) -> Path:
    """Export a checkpoint into the job's output directory, and return the path of the exported file."""
    config = apply_data_overrides(job.config, job.config.data, job.override_keys)
    export_format = FORMATS[config.format]
    checkpoint = Checkpoint.load(config.checkpoint)
    precision = _resolve_precision(export_format, config.precision)
    resolve_device(export_format.device)  # fails early if the device is unavailable
    checkpoint = _apply_overrides(checkpoint, config, precision)
    if precision == "int8":
        image_paths = _sample_image_paths(job, config.scans)
    elif config.source or config.data.get("name"):
        image_paths = _sample_image_paths(job, VERIFICATION_IMAGE_COUNT)
    else:
        image_paths = []
    output_path = job.output_directory / f"model{export_format.suffix}"
    export_checkpoint(checkpoint, export_format, precision, image_paths, output_path)
    return output_path


def _resolve_precision(export_format: ExportFormat, precision: str) -> str:
    if precision == "auto":
        return export_format.precisions[0]
    if precision not in export_format.precisions:
        supported = " or ".join(export_format.precisions)
        raise UserError(f"The {export_format.name} format takes precision={supported}, not {precision}.")
    return precision


def _apply_overrides(checkpoint: Checkpoint, config: ExportConfig, precision: str) -> Checkpoint:
    """Return a copy with the preprocessing and thresholds of `config`, and without a calibration that they void."""
    preprocess = config.override_preprocess_config(checkpoint.preprocess)
    thresholds = resolve_thresholds(checkpoint, config.threshold)
    calibration = checkpoint.calibration
    is_modified = precision != "fp32" or preprocess != checkpoint.preprocess or thresholds != checkpoint.thresholds
    if calibration and is_modified:
        log.warning("This export differs from the calibrated model. Run `xraydet calibrate` on it.")
        calibration = None
    updates = {"preprocess": preprocess, "thresholds": thresholds, "calibration": calibration}
    return checkpoint.model_copy(update=updates)


def _sample_image_paths(job: Job[ExportConfig], image_count: int) -> list[str]:
    """Sample from `source`, or from the train split with threats first, since they give the largest activations."""
    config = job.config
    rng = np.random.default_rng(0)
    if config.source:
        image_paths = Sources(config.source, job.output_directory).image_files
        if not image_paths:
            raise UserError(f"source={config.source} contains no image file. It takes a file, a directory or a glob.")
        return [image_paths[index] for index in rng.permutation(len(image_paths))[:image_count]]
    run_directory = Path(config.checkpoint).expanduser().parent
    split = DatasetIndex(resolve_data_config(config.data, job.override_keys, run_directory)).get_split("train")
    image_indices = np.lexsort((rng.random(len(split)), ~split.has_threat))[:image_count]
    return [split.get_image_path(image_index) for image_index in image_indices]
