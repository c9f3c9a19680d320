"""Exporting a checkpoint, and verifying the exported file against it."""

import logging
import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch

from xraydet.acceleration.runtime import Runtime
from xraydet.checkpoint import Checkpoint
from xraydet.config.data import SPLITTING_OPTIONS
from xraydet.config.schema import InferenceConfig, PreprocessConfig
from xraydet.data.fingerprints import hash_file_content
from xraydet.data.images import read_image
from xraydet.data.preprocess import PreprocessedImage
from xraydet.data.synthetic_generator import generate_bag
from xraydet.errors import UserError
from xraydet.export.agreement import MIN_MATCH_RATE, TOLERANCES, compute_match_rate
from xraydet.export.exported_model import ExportedBackend, ExportedModel, InputSignature
from xraydet.export.formats import ExportFormat, InputRanges
from xraydet.export.onnx_graph import convert_to_onnx
from xraydet.inference.backend import Crops, InferenceBackend, TorchBackend, collate_images, group_by_shape
from xraydet.inference.predictor import choose_batch_size
from xraydet.inference.tiling import tile_image
from xraydet.migrations import migrate_run_config

VERIFICATION_IMAGE_COUNT = 16
VERIFICATION_BATCH_SIZE = 2
SYNTHETIC_IMAGE_SIZES = ((512, 512), (512, 512), (400, 512), (512, 400), (200, 512))

log = logging.getLogger(__name__)


def export_checkpoint(
    checkpoint: Checkpoint, export_format: ExportFormat, precision: str, image_paths: Sequence[str], path: Path
) -> None:
    """Export `checkpoint` to `path`, provided that the file reproduces PyTorch's outputs.

    Args:
        checkpoint: The model, with the preprocessing and thresholds to store.
        export_format: The format of the file.
        precision: One of `export_format.precisions`.
        image_paths: Images for INT8's activation ranges and for verification. If empty, synthetic bags are used.
        path: The output file. OpenVINO also writes a `.bin` file beside it.

    Raises:
        UserError: The model cannot be traced, or the exported file disagrees with it.
    """
    format_module = export_format.import_module()
    model = checkpoint.build_model()
    preprocess = checkpoint.preprocess
    reference = TorchBackend(model, Runtime.from_options("cpu"))
    signature = InputSignature.from_export_options(model.stride, preprocess, export_format, precision)
    samples = _load_samples(image_paths, preprocess, model.stride)
    sample_inputs = [signature.build_inputs(*collate_images([sample]), min_score=1) for sample in samples]
    input_ranges = _compute_input_ranges(signature, preprocess, export_format.device)

    log.info("Exporting to %s in %s", export_format.name, precision)
    graph = convert_to_onnx(model, "fp16" if precision == "fp16" else "fp32", signature)
    seen_image_hashes = checkpoint.seen
    if precision == "int8" and seen_image_hashes is not None:  # calibration must exclude these images too
        sample_hashes = torch.tensor([hash_file_content(image_path) for image_path in image_paths])
        seen_image_hashes = torch.cat([seen_image_hashes, sample_hashes]).unique()
    exported = ExportedModel(
        classes=checkpoint.classes,
        preprocess=preprocess,
        thresholds=checkpoint.thresholds,
        calibration=checkpoint.calibration,
        content_limits=checkpoint.content_limits,
        views=checkpoint.views,
        validation_scores=checkpoint.validation_scores,
        seen=seen_image_hashes,
        settings=_select_portable_settings(checkpoint.settings),
        stride=model.stride,
        nms_iou=model.nms_iou,
        precision=precision,
        **reference.measure_complexity(preprocess.size),
        export_format=export_format,
        network=format_module.convert_graph(graph, precision, sample_inputs, input_ranges),
    )
    verification_samples = samples[:VERIFICATION_IMAGE_COUNT]
    if preprocess.skip_air:
        verification_samples += _crop_whole_canvases(verification_samples, model.stride)
    _verify_and_save_export(exported, reference, verification_samples, path)


def _load_samples(image_paths: Sequence[str], preprocess: PreprocessConfig, stride: int) -> list[PreprocessedImage]:
    """Return the tiles of `image_paths`, or of untiled synthetic bags if there are no paths."""
    if image_paths:
        images = (read_image(image_path, preprocess.white_level) for image_path in image_paths)
    else:
        rng = np.random.default_rng(0)
        images = (
            generate_bag(rng, 512, 3, 0.25).image[:height, :width].copy() for height, width in SYNTHETIC_IMAGE_SIZES
        )
        preprocess = preprocess.model_copy(update={"tiling": False})
    return [tile.preprocessed for image in images for tile in tile_image(image, preprocess, stride).tiles]


def _crop_whole_canvases(samples: Sequence[PreprocessedImage], stride: int) -> list[PreprocessedImage]:
    """Return a crop of each sample that fills its canvas, since such a sample does not test the graph's cropping."""
    return [
        sample._replace(pixels=sample.pixels[stride:, stride:], crop_origin=(stride, stride))
        for sample in samples
        if sample.pixels.shape[:2] == sample.canvas_size and min(sample.canvas_size) > stride
    ]


def _compute_input_ranges(signature: InputSignature, preprocess: PreprocessConfig, device_type: str) -> InputRanges:
    """Return the smallest and the largest shapes that a predictor or the verification will pass."""
    batch_size = max(choose_batch_size(device_type, preprocess), VERIFICATION_BATCH_SIZE)
    height, width = (math.ceil(side / signature.stride) * signature.stride for side in preprocess.size)
    min_inputs = signature.build_inputs(np.empty((1, signature.stride, signature.stride, 3), np.uint8), None)
    max_inputs = signature.build_inputs(np.empty((batch_size, height, width, 3), np.uint8), None)
    return {name: (min_inputs[name].shape, max_inputs[name].shape) for name in max_inputs}


def _verify_and_save_export(
    exported: ExportedModel, reference: InferenceBackend, samples: Sequence[PreprocessedImage], path: Path
) -> None:
    """Save to a temporary directory, load the file again, and move it to `path` if it agrees with `reference`."""
    with tempfile.TemporaryDirectory(prefix=".draft", dir=path.parent) as draft_directory:
        draft_path = Path(draft_directory, path.name)
        exported.save(draft_path)
        config = InferenceConfig(device=exported.export_format.device)
        backend = ExportedBackend(ExportedModel.load(draft_path, exported.export_format), config)
        match_rate = compute_match_rate(reference, backend, _iterate_batches(samples), TOLERANCES[exported.precision])
        if match_rate < MIN_MATCH_RATE:
            remedy = "" if exported.precision == "fp32" else " Try precision=fp32."
            raise UserError(
                f"The export disagrees with PyTorch, and is not saved: {match_rate:.0%} of their top-scoring boxes "
                f"match, and {MIN_MATCH_RATE:.0%} must.{remedy}"
            )
        for file in sorted(Path(draft_directory).iterdir()):
            shutil.move(file, path.parent)
    log.info("%s agrees with PyTorch on %.0f%% of their top-scoring boxes.", path.name, 100 * match_rate)


def _iterate_batches(samples: Sequence[PreprocessedImage]) -> Iterator[tuple[np.ndarray, Crops | None]]:
    for group in group_by_shape(dict(enumerate(samples))):
        for indices in batched(group, VERIFICATION_BATCH_SIZE):
            yield collate_images([samples[index] for index in indices])


def _select_portable_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a training config that `eval` and `calibrate` need. Other keys hold local paths."""
    data_values = migrate_run_config(settings).get("data", {})
    options = [option for option in ("name", *SPLITTING_OPTIONS, "class_map") if option in data_values]
    return {
        "name": settings.get("name"),
        "seed": settings.get("seed"),
        "data": {option: data_values[option] for option in options},
    }
