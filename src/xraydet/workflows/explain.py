"""The `explain` command: draw heat maps of one or more checkpoints on images."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from xraydet.analysis.heat_maps import HeatMap, compute_feature_responses, compute_grad_cam, overlay_heat_map
from xraydet.config.schema import ExplainConfig, InferenceConfig
from xraydet.data.images import read_image, write_image
from xraydet.drawing import draw_detections, make_image_grid
from xraydet.errors import FileError, UserError
from xraydet.faults import ScanError
from xraydet.inference.predictor import Predictor
from xraydet.progress import track_progress
from xraydet.workflows.job import Job
from xraydet.workflows.loading import build_predictor, load_model_file
from xraydet.workflows.sources import Sources

log = logging.getLogger(__name__)


class _Panel(NamedTuple):
    image: np.ndarray
    caption: str


def explain_model(job: Job[ExplainConfig]) -> list[Path]:
    """Write one image grid for each source image, with a row for each checkpoint: its detections, then its heat maps.

    Returns:
        The path of each grid, in the order of the sources.

    Raises:
        UserError: If any image could not be read or drawn, after all others have been written.
    """
    config = job.config
    sources = Sources(config.source, job.output_directory)
    inference_config = InferenceConfig(device=config.device, precision="fp32", white_level=config.white_level)
    model_names = _shorten_paths(config.checkpoint)
    predictors = [
        build_predictor(load_model_file(path), inference_config, config.threshold) for path in config.checkpoint
    ]
    output_paths = []
    failure_count = 0
    for file in track_progress(sources.files, "Explaining", len(sources.files)):
        try:
            rows = [
                _draw_panels(model_name, predictor, file, config)
                for model_name, predictor in zip(model_names, predictors, strict=True)
            ]
            output_path = sources.get_picture_path(file)
            write_image(output_path, _arrange_panels(rows))
        except (FileError, ScanError) as error:
            log.error("%s", error)
            failure_count += 1
        else:
            output_paths.append(output_path)
    if failure_count:
        raise UserError(f"{failure_count} scans could not be read or drawn. The log gives the cause for each.")
    return output_paths


def _shorten_paths(paths: Sequence[str]) -> list[str]:
    """Keep the last three components of each path, or as many more as are needed to make them distinct."""
    all_parts = [Path(path).parts for path in paths]
    part_count = 3
    while len({parts[-part_count:] for parts in all_parts}) < len(set(all_parts)):
        part_count += 1
    return [Path(*parts[-part_count:]).as_posix() for parts in all_parts]


def _draw_panels(model_name: str, predictor: Predictor, file: str, config: ExplainConfig) -> list[_Panel]:
    """Return the row of one checkpoint: the image with its detections, followed by each heat map."""
    image = read_image(file, predictor.preprocess.white_level)
    heat_maps = _compute_heat_maps(predictor, image, config)
    (prediction,) = predictor.predict_stream([image], min(predictor.thresholds))
    detections = prediction.detections.filter_by_score(predictor.thresholds)
    caption = f"{model_name}: {prediction.fault.cause}" if prediction.fault else model_name
    panels = [_Panel(draw_detections(image, detections, predictor.classes), caption)]
    for heat_map in heat_maps:
        overlay = overlay_heat_map(image, heat_map.values)
        panels.append(_Panel(draw_detections(overlay, heat_map.detection, predictor.classes), heat_map.caption))
    return panels


def _compute_heat_maps(predictor: Predictor, image: np.ndarray, config: ExplainConfig) -> list[HeatMap]:
    if config.method == "features":
        return compute_feature_responses(predictor, image, layers=config.layers)
    return compute_grad_cam(
        predictor,
        image,
        layers=config.layers,
        class_names=config.classes,
        max_detections=config.detections,
        pooled=config.method == "pooled_gradcam",
    )


def _arrange_panels(rows: Sequence[list[_Panel]]) -> np.ndarray:
    """Return one image grid of `rows`, with blank panels at the end of the shorter ones."""
    column_count = max(map(len, rows))
    blank_panel = _Panel(np.full((1, 1000, 3), 235, np.uint8), "")  # flat, so that it adds no height to its row
    panels = [panel for row in rows for panel in row + [blank_panel] * (column_count - len(row))]
    images, captions = zip(*panels, strict=True)
    return make_image_grid(images, captions, max_columns=column_count, tile_size=480)
