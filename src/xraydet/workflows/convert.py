"""`xraydet convert`: write a dataset with its splits for other tools."""

import logging
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from xraydet.config.base import validate_config
from xraydet.config.convert import ConvertConfig
from xraydet.config.data import DataConfig
from xraydet.data import DatasetIndex, Problem, Split
from xraydet.data.dataset import format_problems
from xraydet.data.writers.coco import ANNOTATION_DIRECTORY, select_category_ids, write_coco_annotations
from xraydet.data.writers.images import IMAGE_DIRECTORY, WrittenImage, write_split_images
from xraydet.data.writers.names import assign_unique_stems
from xraydet.data.writers.summary import MANIFEST_FILE, count_split_contents, write_manifest
from xraydet.data.writers.yolo import DATASET_YAML, LABEL_DIRECTORY, write_dataset_yaml, write_yolo_labels
from xraydet.engine.run_directory import CONFIG_FILE, SPLIT_DIRECTORY
from xraydet.errors import UserError
from xraydet.files import write_yaml
from xraydet.workflows.job import Job
from xraydet.workflows.resume import apply_run_split_lists, read_run_config
from xraydet.workflows.split_counts import format_split_counts

CONVERSION_FILE = "conversion.yaml"  # A COCO reader would take a JSON file for annotations.
OUTPUT_DIRECTORIES = (IMAGE_DIRECTORY, LABEL_DIRECTORY, ANNOTATION_DIRECTORY)
OUTPUT_FILES = (DATASET_YAML, MANIFEST_FILE, CONVERSION_FILE)
RUN_DATA_OPTIONS = ("root", "skip_bad", "white_level")
"""The options of `data` that may replace those of `run`."""

COMMON_WARNINGS = {
    "omitted": "Train scans with a threat but no box, which are omitted, as in xraydet's training: {count}. "
    "keep_unboxed_threats=true writes them.",
    "unboxed_threats": "Scans with a threat but no box, which other tools treat as benign: {count}.",
    "renamed": f"Images with an ambiguous or unportable name, which are renamed: {{count}}. See {MANIFEST_FILE}.",
    "reencoded": "Images that other tools may decode differently, which are written as upright 8-bit PNG: {count}.",
}
WARNINGS = {
    "yolo": COMMON_WARNINGS
    | {
        "crowd_regions": "Crowd regions, which are omitted because the YOLO format has none: {count}.",
        "boxes_beyond_edge": "Boxes that extend beyond their image, which are clipped: {count}.",
    },
    "coco": COMMON_WARNINGS
    | {"boxes_beyond_edge": "Boxes that extend beyond their image, which are written unclipped: {count}."},
}
"""By format and by key in `conversion.yaml`, the warning for a count above zero."""

log = logging.getLogger(__name__)


def check_output_directory(config: ConvertConfig, override_keys: frozenset[str]) -> None:
    """Raise UserError if `output_dir` is inside `data.root`, or has files that the conversion would overwrite."""
    output_directory = Path(config.output_dir).expanduser()
    root = _resolve_data_config(config, override_keys).root
    _require_outside_source(output_directory, [os.path.dirname(root) if os.path.isfile(root) else root])
    for name in (*OUTPUT_DIRECTORIES, *OUTPUT_FILES):
        if os.path.lexists(output_directory / name):
            raise UserError(f"{output_directory} already contains {name}. Choose another output_dir.")


def convert_dataset(job: Job[ConvertConfig]) -> dict[str, Any]:
    """Write the dataset, and return the content of `conversion.yaml`. A failure leaves no partial dataset."""
    config = job.config
    data_config = _resolve_data_config(config, job.override_keys)
    dataset = DatasetIndex(data_config)
    split_names = list(dict.fromkeys(config.splits or dataset.split_names))
    if len(split_names) > 1:
        dataset.require_disjoint_splits()
    splits = [dataset.get_split(name) for name in split_names]
    # A dataset YAML or a list may name images outside data.root.
    source_directories = {os.path.dirname(file) for split in splits for file in split.files}
    _require_outside_source(job.output_directory, (Path(dataset.root_directory, path) for path in source_directories))

    try:
        summary = _write_dataset(splits, config, data_config, job.output_directory)
    except BaseException:
        for name in OUTPUT_DIRECTORIES:
            shutil.rmtree(job.output_directory / name, ignore_errors=True)
        for name in OUTPUT_FILES:
            (job.output_directory / name).unlink(missing_ok=True)
        raise
    _log_summary(summary)
    return summary


def _resolve_data_config(config: ConvertConfig, override_keys: frozenset[str]) -> DataConfig:
    """Return the dataset that `data` selects, or that of `run` with the run's split lists."""
    if bool(config.data.get("name")) == bool(config.run):
        raise UserError("Give either the data, as in data=yolo data.root=..., or run=RUN_DIR.")
    if not config.run:
        return validate_config(DataConfig, config.data, prefix="data.")
    run_config = read_run_config(Path(config.run))
    listed_config = apply_run_split_lists(run_config.data, Path(config.run)) if run_config else None
    if listed_config is None:
        raise UserError(
            f"run={config.run} is not the directory of a training run, which has {CONFIG_FILE} and {SPLIT_DIRECTORY}/."
        )
    overridden_values = {key: value for key, value in config.data.items() if f"data.{key}" in override_keys}
    if fixed_keys := sorted(overridden_values.keys() - set(RUN_DATA_OPTIONS)):
        raise UserError(
            f"run=RUN_DIR selects the run's exact data, so data.{fixed_keys[0]} cannot be set. "
            f"Use data=... data.lists={Path(config.run, SPLIT_DIRECTORY)} instead of run."
        )
    return validate_config(DataConfig, listed_config.to_dict() | overridden_values, prefix="data.")


def _require_outside_source(output_directory: Path, source_directories: Iterable[str | Path]) -> None:
    resolved_directory = output_directory.resolve()
    for directory in source_directories:
        if resolved_directory.is_relative_to(Path(directory).resolve()):
            raise UserError(
                f"output_dir={output_directory} is inside the dataset's directory {directory}, which xraydet never "
                "writes to. Choose an output_dir outside it."
            )


def _write_dataset(
    splits: Sequence[Split], config: ConvertConfig, data_config: DataConfig, output_directory: Path
) -> dict[str, Any]:
    images_by_split = {}
    counts_by_split = {}
    for split in splits:
        indices = _select_image_indices(split, config)
        images = _write_images(split, indices, config, data_config, output_directory)
        images_by_split[split.name] = images
        counts_by_split[split.name] = count_split_contents(split, images) | {
            "omitted": len(split) - len(indices),
            "undecodable": len(indices) - len(images),
        }
    if config.format == "yolo":
        for split in splits:
            write_yolo_labels(split, images_by_split[split.name], output_directory)
        write_dataset_yaml(splits, output_directory)
    else:
        category_ids = select_category_ids(splits)
        for split in splits:
            write_coco_annotations(split, images_by_split[split.name], category_ids, output_directory)
    write_manifest(splits, images_by_split, output_directory)
    summary = {"format": config.format, "classes": list(splits[0].class_names), "splits": counts_by_split}
    write_yaml(output_directory / CONVERSION_FILE, summary)
    return summary


def _select_image_indices(split: Split, config: ConvertConfig) -> list[int]:
    """Return all indices, except those of the train images that have a threat but would be written as benign."""
    if split.name != "train" or config.keep_unboxed_threats:
        return list(range(len(split)))
    has_crowd_regions = config.format == "coco"
    is_selected = ~split.has_threat
    is_selected[split.get_annotation_image_indices() if has_crowd_regions else split.get_annotated_indices()] = True
    return np.flatnonzero(is_selected).tolist()


def _write_images(
    split: Split, indices: Sequence[int], config: ConvertConfig, data_config: DataConfig, output_directory: Path
) -> list[WrittenImage]:
    """Write the images at `indices`. One that cannot be decoded raises UserError, unless `data.skip_bad` is set."""
    stems = assign_unique_stems(split.files, data_config.views)
    outcomes = list(
        write_split_images(
            split,
            {index: stems[index] for index in indices},
            output_directory,
            white_level=data_config.white_level,
            use_symlinks=config.images == "symlink",
        )
    )
    if problems := [outcome for outcome in outcomes if isinstance(outcome, Problem)]:
        message = format_problems(f"The {split.name} split has images that cannot be decoded:", problems)
        if not data_config.skip_bad:
            raise UserError(f"{message}\nFix them, or set data.skip_bad=true to skip them.")
        log.warning("%s\nThey are skipped.", message)
    return [outcome for outcome in outcomes if isinstance(outcome, WrittenImage)]


def _log_summary(summary: Mapping[str, Any]) -> None:
    split_counts = summary["splits"].values()
    log.info(format_split_counts(summary["splits"], summary["classes"]))
    for key, template in WARNINGS[summary["format"]].items():
        if total_count := sum(counts[key] for counts in split_counts):
            log.warning(template.format(count=f"{total_count:,}"))
    if any(counts["bags"] < counts["images"] for counts in split_counts):
        log.warning("Other tools treat the views of a bag as separate images. %s has their bag ids.", MANIFEST_FILE)
    if summary["format"] == "yolo" and not {"train", "val"} <= summary["splits"].keys():
        log.warning("Ultralytics requires a train and a val split in %s.", DATASET_YAML)
