"""Loading a checkpoint or an exported file, and building its predictor."""

from pathlib import Path

import numpy as np

from xraydet.acceleration.runtime import Runtime
from xraydet.checkpoint import Checkpoint, ModelMetadata
from xraydet.config.base import Thresholds
from xraydet.config.schema import InferenceConfig, PredictorConfig
from xraydet.data.classes import build_class_index, normalize_class_name
from xraydet.errors import UserError, format_suggestions
from xraydet.export.exported_model import ExportedBackend, ExportedModel
from xraydet.export.formats import get_export_format
from xraydet.files import MIB, StrPath
from xraydet.inference.backend import InferenceBackend, TorchBackend
from xraydet.inference.calibration import void_calibration
from xraydet.inference.predictor import Predictor


def load_model_file(path: StrPath) -> Checkpoint | ExportedModel:
    """Load an exported file if `path` has the suffix of an export format, and otherwise a checkpoint."""
    path = Path(path).expanduser()
    export_format = get_export_format(path)
    return ExportedModel.load(path, export_format) if export_format else Checkpoint.load(path)


def build_predictor(
    model: Checkpoint | ExportedModel, config: InferenceConfig, threshold: Thresholds = None
) -> Predictor:
    """Build a predictor, and record on it each option that voids the model's calibration.

    Args:
        model: The result of `load_model_file`.
        config: The device, the precision, and overrides of what `model` stores.
        threshold: Overrides the stored thresholds, as in `resolve_thresholds`.
    """
    preprocess = config.override_preprocess_config(model.preprocess)
    backend: InferenceBackend
    if isinstance(model, Checkpoint):
        is_calibrated_in_fp32 = model.calibration and model.calibration.precision == "fp32"
        precision = "fp32" if is_calibrated_in_fp32 and config.precision == "auto" else config.precision
        runtime = Runtime.from_options(config.device, precision, config.cuda_graphs)
        backend = TorchBackend(model.build_model(), runtime, compile=config.compile)
        if config.skip_air is None and not model.calibration:
            preprocess = runtime.adapt_preprocess_config(preprocess)
    else:
        backend = ExportedBackend(model, config)
    model_nms_iou = backend.nms_iou
    if isinstance(config, PredictorConfig) and config.nms_iou is not None:
        backend.nms_iou = config.nms_iou
    if backend.device_type == "cpu":
        _warm_up_allocator()
    content_limits = model.content_limits
    if not config.check_colors:
        content_limits = content_limits.model_copy(update={"colors": None})
    thresholds = resolve_thresholds(model, threshold)
    views = model.views.override_names(config.views)
    predictor = Predictor(backend, model.classes, preprocess, thresholds, content_limits, views)
    for option in _find_calibration_overrides(model, model_nms_iou, predictor, config):
        void_calibration(predictor, option)
    return predictor


def _find_calibration_overrides(
    model: ModelMetadata, model_nms_iou: float | None, predictor: Predictor, config: InferenceConfig
) -> list[str]:
    """Return the names of the options in which `predictor` differs from the model as it was calibrated."""
    if model.calibration is None:
        return []
    stored = model.preprocess
    used = predictor.preprocess
    calibrated_precision = model.calibration.precision
    if calibrated_precision is None and config.precision != "auto":
        calibrated_precision = model.precision if isinstance(model, ExportedModel) else "fp32"
    is_overridden = {
        "threshold": predictor.thresholds != model.thresholds,
        "image_size": used.size != stored.size,
        "skip_air": used.skip_air != stored.skip_air,
        "white_level": used.white_level != stored.white_level,
        "tiling": used.tiling != stored.tiling,
        "flip_tta": used.flip_tta != stored.flip_tta,
        "nms_iou": predictor.backend.nms_iou != model_nms_iou,
        "precision": calibrated_precision not in (None, predictor.backend.precision),
        "check_colors": predictor.content_limits.colors is not None and not model.calibration.check_colors,
    }
    return [option for option, differs in is_overridden.items() if differs]


def _warm_up_allocator() -> None:
    """Allocate and free one large block, which saves about a tenth of a small network's time on a CPU.

    Otherwise glibc returns each image's feature maps to the kernel, and the next image page-faults on them again.
    It retains twice the largest block of up to 32 MiB that was ever freed: see M_MMAP_THRESHOLD in mallopt(3).
    """
    np.empty(31 * MIB, np.uint8)


def resolve_thresholds(model: ModelMetadata, threshold: Thresholds) -> list[float]:
    """Return the score threshold of each of the model's classes.

    Args:
        model: Provides the stored thresholds.
        threshold: None keeps them, a number replaces all, and a mapping replaces those of the classes that it names.
    """
    if threshold is None:
        return list(model.thresholds)
    if not isinstance(threshold, dict):
        return [threshold] * len(model.classes)
    thresholds = list(model.thresholds)
    class_index = build_class_index(model.classes)
    for name, value in threshold.items():
        label = class_index.get(normalize_class_name(name))
        if label is None:
            raise UserError(f"The model has no class '{name}'. {format_suggestions(name, model.classes)}")
        thresholds[label] = value
    return thresholds
