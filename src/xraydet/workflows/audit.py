"""The `audit` command: count and check the contents of a dataset, and rank its suspect annotations with a model."""

import logging
from pathlib import Path
from typing import Any

from xraydet.analysis.audit import build_audit_report
from xraydet.analysis.contact_sheets import write_contact_sheets
from xraydet.analysis.label_errors import rank_suspects
from xraydet.analysis.label_report import (
    build_label_report,
    format_ranking_faults,
    format_suspects,
    format_suspects_csv,
)
from xraydet.config.data import DataConfig
from xraydet.config.schema import AuditConfig, InferenceConfig
from xraydet.data import DatasetIndex, Problem
from xraydet.data.dataset import format_problems
from xraydet.engine.run_directory import SUSPECT_LABELS_FILE
from xraydet.errors import UserError
from xraydet.files import write_json, write_text
from xraydet.inference.predictor import Predictor
from xraydet.inference.runner import run_inference_on_split
from xraydet.workflows.job import Job
from xraydet.workflows.loading import build_predictor, load_model_file
from xraydet.workflows.run_data import apply_data_overrides, resolve_data_config
from xraydet.workflows.split_counts import format_split_counts

log = logging.getLogger(__name__)


def audit_dataset(job: Job[AuditConfig]) -> dict[str, Any]:
    """Audit the dataset, write `audit.json` and the plots, and return the content of `audit.json`.

    With `checkpoint`, also rank the suspect annotations, and write them as CSV and as contact sheets.
    """
    config = job.config
    label_report = {}
    if isinstance(config.data, DataConfig):
        _require_no_ranking_options(config)
        dataset = DatasetIndex(config.data)
    else:
        dataset, predictor = _load_dataset_and_predictor(config, config.data, job.override_keys)
        # The ranking is first, so that an unknown split or class is reported before every image is decoded.
        label_report = _rank_annotations(dataset, predictor, config.split, job.output_directory)
    report = build_audit_report(dataset, job.output_directory) | label_report
    write_json(job.output_directory / "audit.json", report)

    _log_dataset_summary(report, dataset.class_names)
    if label_report:
        log.info(format_suspects(label_report))
        if faults := label_report["ranking"]["faults"]:
            log.warning(format_ranking_faults(faults))
    return report


def _require_no_ranking_options(config: AuditConfig) -> None:
    for key in ("split", *InferenceConfig.model_fields):
        if getattr(config, key) != AuditConfig.model_fields[key].default:
            alternative = f", or set data.{key}" if key in DataConfig.model_fields else ""
            raise UserError(f"{key} applies only to the ranking of annotations. Add checkpoint=FILE{alternative}.")


def _load_dataset_and_predictor(
    config: AuditConfig, data_values: dict[str, Any], override_keys: frozenset[str]
) -> tuple[DatasetIndex, Predictor]:
    model_path = Path(config.checkpoint or "").expanduser()
    model = load_model_file(model_path)
    config = apply_data_overrides(config, data_values, override_keys)
    data_config = resolve_data_config(data_values, override_keys, model_path.parent, model)
    predictor = build_predictor(model, config)
    updates = {
        "white_level": predictor.preprocess.white_level,
        "views": data_config.views if config.views is None else config.views,
    }
    return DatasetIndex(data_config.model_copy(update=updates)), predictor


def _rank_annotations(
    dataset: DatasetIndex, predictor: Predictor, split_name: str | None, output_directory: Path
) -> dict[str, Any]:
    """Rank the split `split_name` or else all, write the CSV and the contact sheets, and return the label report."""
    splits = [dataset.inspect_split(name) for name in ([split_name] if split_name else dataset.split_names)]
    split_predictions = [run_inference_on_split(predictor, split) for split in splits]
    ranking = rank_suspects(splits, split_predictions)
    label_report = build_label_report(splits, split_predictions, ranking)
    write_text(output_directory / SUSPECT_LABELS_FILE, format_suspects_csv(label_report["suspect_labels"]))
    write_contact_sheets(output_directory, ranking, predictor.preprocess.white_level)
    return label_report


def _log_dataset_summary(report: dict[str, Any], class_names: list[str]) -> None:
    log.info(format_split_counts(report["splits"], class_names))
    problems = [Problem(**problem) for problem in report["problems"]]
    blocking_count = sum(problem.blocking for problem in problems)
    summary = f"{len(problems):,} problems, of which {blocking_count:,} make a scan unusable."
    log.info(format_problems(summary, problems))
