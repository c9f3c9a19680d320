"""`record.json`: the model and the options that hold for every verdict in an output directory."""

from typing import Any

from xraydet.config.schema import PredictConfig
from xraydet.engine.run_directory import CONFIG_FILE, RECORD_FILE
from xraydet.errors import FileError, UserError
from xraydet.files import read_json, write_json, write_yaml
from xraydet.inference.predictor import Predictor
from xraydet.workflows.job import Job

RECORDED_OPTIONS = (
    *("views", "image_size", "skip_air", "white_level", "tiling", "flip_tta", "nms_iou", "check_colors", "precision"),
    *("view_count", "draw", "tdr"),
)
"""The options that change a verdict or the files of a bag. A run that continues another must have the same ones."""


def start_or_continue_record(
    job: Job[PredictConfig], predictor: Predictor, model_sha256: str, source_directory: str, *, has_verdicts: bool
) -> None:
    """Write `record.json` and `config.yaml` for this run.

    Raises:
        UserError: The directory `has_verdicts`, and they were made with another model, source or option.
    """
    config = job.config.to_dict()
    record: dict[str, Any] = {
        "model_sha256": model_sha256,
        "thresholds": dict(zip(predictor.classes, predictor.thresholds, strict=True)),
        "source_directory": source_directory,
        **{option: config[option] for option in RECORDED_OPTIONS},
    }
    path = job.output_directory / RECORD_FILE
    if not has_verdicts:
        write_json(path, record)
    elif not isinstance(stored_record := read_json(path), dict):
        raise FileError(path, "It is not a JSON object. Restore it, or choose another output_dir.")
    elif differing_keys := [key for key, value in record.items() if stored_record.get(key) != value]:
        raise UserError(
            f"{job.output_directory} already holds a run that differs from this one in {', '.join(differing_keys)}. "
            f"Choose another output_dir, or continue with the values in {path}."
        )
    write_yaml(job.output_directory / CONFIG_FILE, config)
