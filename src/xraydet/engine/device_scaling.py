"""Resolving the options that depend on a GPU's memory: `solver.batch_size`, `solver.lr` and `augment_on_device`."""

import logging
import math

import numpy as np
import torch

from xraydet.acceleration.runtime import Runtime
from xraydet.config.schema import TrainConfig
from xraydet.config.solver import AutoValue
from xraydet.data import Split
from xraydet.data.batch_dataset import count_epoch_images
from xraydet.data.cache import compute_resized_sizes
from xraydet.data.transforms import PixelTransform, build_transform_pipeline
from xraydet.data.transforms.device import BYTES_PER_PIXEL, compute_atlas_shape
from xraydet.distributed import all_reduce_max, get_local_world_size, get_world_size
from xraydet.errors import UserError
from xraydet.modeling import DetectionModel

MAX_RANK_BATCH_FACTOR = 8
"""A GPU's batch is at most this many times `solver.cpu_batch_size`. A larger one would hardly be faster per image."""
MAX_TOTAL_BATCH_FACTOR = 16
MIN_UPDATES = 3_000
"""The batch grows only while the run keeps this many updates."""
LR_EXPONENT = 0.25
"""The rate grows with this power of the batch size. The size of Muon's update does not depend on the gradient's, and
the rate of the small batches is already high, so this is half of the exponent that is usual for Adam."""
TRAINING_BYTES_PER_PIXEL = 600
"""An estimate of a step's memory in mixed precision, per input pixel and square root of a million parameters."""
MAX_STEP_MEMORY_FRACTION = 0.5
MIN_RESERVED_BYTES = 4e9

log = logging.getLogger(__name__)


def resolve_solver_config(
    config: TrainConfig, runtime: Runtime, model: DetectionModel, train_split: Split, val_split: Split
) -> TrainConfig:
    """Return `config` with numbers in place of `solver.batch_size=auto` and `solver.lr=auto`. Every rank must call it.

    `lr=auto` follows only an automatic batch size, so an explicit one has the same rate on every device.
    """
    solver = config.solver
    batch_size = int(solver.batch_size)
    lr = float(solver.lr)
    if runtime.is_cuda and isinstance(solver.batch_size, AutoValue):
        epoch_image_count = _count_mean_epoch_images(config, train_split, val_split)
        batch_size = _choose_gpu_batch_size(config, runtime, model, epoch_image_count)
        if isinstance(solver.lr, AutoValue):
            lr = float(f"{lr * (batch_size / solver.batch_size) ** LR_EXPONENT:.3g}")
    if isinstance(solver.batch_size, AutoValue) or isinstance(solver.lr, AutoValue):
        log.info("Using solver.batch_size=%d solver.lr=%g.", batch_size, lr)
    updates = {"batch_size": batch_size, "lr": lr, "cpu_batch_size": None, "cpu_lr": None}
    return config.model_copy(update={"solver": solver.model_copy(update=updates)})


def should_augment_on_device(config: TrainConfig, runtime: Runtime, model: DetectionModel, split: Split) -> bool:
    """Resolve `config.augment_on_device`, for the resolved batch size. Every rank must call it.

    `auto` is on for a GPU if every transform can run there, and the images fit beside twice a step's estimated memory.

    Raises:
        UserError: If the option is true, and the images fit neither there nor in `cache_gb`.
    """
    is_required = config.augment_on_device is True
    if not is_required and not (config.augment_on_device and runtime.is_cuda):
        return False
    transforms = build_transform_pipeline(config.augment.transforms).transforms
    cpu_only_names = [name for name, transform in transforms if not isinstance(transform, PixelTransform)]
    sizes = compute_resized_sizes(split, config.preprocess)
    byte_count = BYTES_PER_PIXEL * math.prod(compute_atlas_shape(sizes))
    max_bytes = config.cache_gb * 1e9 / get_local_world_size() if is_required else 0
    if runtime.is_cuda:
        step_bytes = _estimate_bytes_per_image(config, model) * config.solver.batch_size / get_world_size()
        max_bytes = max(max_bytes, _get_free_bytes(runtime) - max(2 * step_bytes, MIN_RESERVED_BYTES))

    if cpu_only_names:
        reason = f"the transform '{cpu_only_names[0]}' is not a PixelTransform"
    elif not sizes.all():
        reason = f"the train split has too many images, {len(split):,}"
    elif byte_count > max_bytes:
        reason = f"the training images need {byte_count / 1e9:.2g} GB, and the limit is {max_bytes / 1e9:.2g} GB"
    else:
        return True
    if is_required:
        remedy = "Raise cache_gb, or set" if sizes.all() and not cpu_only_names else "Set"
        raise UserError(f"augment_on_device=true is not possible: {reason}. {remedy} augment_on_device=false.")
    log.info("Augmentation runs on the CPU, since %s.", reason)
    return False


def _count_mean_epoch_images(config: TrainConfig, train_split: Split, val_split: Split) -> float:
    """Return the size of an epoch. With folds it is the mean over them, so that all resolve the same values."""
    fold_count = config.data.folds
    if not fold_count:
        return sum(count_epoch_images([train_split], config.data.benign_share))
    return sum(count_epoch_images([train_split, val_split], config.data.benign_share)) * (fold_count - 1) / fold_count


def _choose_gpu_batch_size(
    config: TrainConfig, runtime: Runtime, model: DetectionModel, epoch_image_count: float
) -> int:
    """Return the total batch size: the CPU's, doubled while no limit is exceeded, and divisible among the ranks."""
    solver = config.solver
    world_size = get_world_size()
    images_per_gpu = MAX_STEP_MEMORY_FRACTION * _get_free_bytes(runtime) / _estimate_bytes_per_image(config, model)
    max_batch_size = min(
        solver.batch_size * min(MAX_RANK_BATCH_FACTOR * world_size, MAX_TOTAL_BATCH_FACTOR),
        images_per_gpu * world_size,
        solver.epochs * epoch_image_count / MIN_UPDATES,
        solver.nominal_batch_size or math.inf,
    )
    doubling_count = int(np.log2(max(max_batch_size / solver.batch_size, 1)))
    batch_size = solver.batch_size << doubling_count
    return max(batch_size // world_size, math.ceil(solver.batch_size / world_size)) * world_size


def _estimate_bytes_per_image(config: TrainConfig, model: DetectionModel) -> float:
    """Estimate one image's share of a step's memory. Activations grow with the width, and weights with its square."""
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    precision_factor = 2 if config.precision == "fp32" else 1
    width_factor = math.sqrt(max(parameter_count / 1e6, 1))
    return TRAINING_BYTES_PER_PIXEL * math.prod(config.image_size) * width_factor * precision_factor


def _get_free_bytes(runtime: Runtime) -> float:
    """Return the least free memory of any rank's GPU, so that all ranks resolve the same values."""
    free_bytes, _ = torch.cuda.mem_get_info(runtime.device)
    return -all_reduce_max(-free_bytes)[0]
