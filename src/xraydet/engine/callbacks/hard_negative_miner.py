"""Hard-negative mining at intervals that grow from a few hundred images to an epoch."""

import math
from typing import Any

import numpy as np
import torch

from xraydet.config.augment import AugmentConfig
from xraydet.data.hard_negatives import HardNegativePool
from xraydet.data.transforms.curriculum import compute_run_progress
from xraydet.distributed import get_world_size
from xraydet.engine.callbacks.base import Callback
from xraydet.engine.mining import DeviceDetector, mine_hard_negatives
from xraydet.engine.process_state import set_cudnn_benchmark
from xraydet.engine.trainer import Trainer
from xraydet.inference.predictor import Predictor

MIN_INTERVAL_IMAGES = 400
INTERVAL_GROWTH = 0.4
"""An interval is this fraction of the steps before it, since the model changes ever more slowly."""
MIN_REMAINING_INTERVALS = 0.5
"""Mining is skipped if the rest of the run is a smaller fraction of the past interval than this."""
BATCH_SIZE_FACTOR = 4
"""On the device, a mining batch is this many training batches. Inference keeps no activations, so it still fits."""


class HardNegativeMiner(Callback):
    """Collects the model's false positives on the training split, and gives them to the loader.

    It does nothing unless `augment_config` draws crops from hard negatives.
    """

    def __init__(self, augment_config: AugmentConfig) -> None:
        self.is_enabled = bool(augment_config.windows and augment_config.clutter and augment_config.mined)
        self.pool = HardNegativePool()
        self._interval = range(0)

    def before_train(self, trainer: Trainer) -> None:
        trainer.loader.set_hard_negatives(self.pool)
        self._interval = _find_interval(trainer)

    def at_resume_point(self, trainer: Trainer) -> None:
        # Not `after_step`, since only here is it known whether a callback has stopped the run.
        if not self.is_enabled or trainer.step < self._interval.stop or trainer.is_finished:
            return
        step_count = len(self._interval)
        self._interval = _find_interval(trainer)
        dataset = trainer.loader.dataset
        elapsed_epochs = trainer.step / trainer.steps_per_epoch
        progress = compute_run_progress(elapsed_epochs, dataset.epochs, trainer.state.time_budget_fraction)
        if progress.fraction * (1 + MIN_REMAINING_INTERVALS * step_count / trainer.step) >= 1:
            return
        upcoming_order = np.roll(dataset.get_epoch_order(trainer.epoch), -trainer.state.position * dataset.batch_size)
        image_order = upcoming_order[: step_count * dataset.batch_size]
        with set_cudnn_benchmark(False):
            self.pool = mine_hard_negatives(_build_detector(trainer), dataset.image_cache.split, image_order, self.pool)
        trainer.loader.set_hard_negatives(self.pool)

    def state_dict(self) -> dict[str, Any]:
        return {"pool": torch.from_numpy(self.pool.table)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.is_enabled:
            self.pool = HardNegativePool(state["pool"].numpy())


def _find_interval(trainer: Trainer) -> range:
    """Return the steps of the interval with `trainer.step`. They depend only on the config, so resuming is exact."""
    min_step_count = math.ceil(MIN_INTERVAL_IMAGES / trainer.loader.dataset.batch_size)
    start = 0
    while (step_count := max(min_step_count, int(INTERVAL_GROWTH * start))) < trainer.steps_per_epoch:
        if trainer.step < start + step_count:
            return range(start, start + step_count)
        start += step_count
    start = trainer.step - (trainer.step - start) % trainer.steps_per_epoch
    return range(start, start + trainer.steps_per_epoch)


def _build_detector(trainer: Trainer) -> Predictor | DeviceDetector:
    """Return a detector with rank 0's EMA weights. One on the device leaves the step's CUDA graphs as they are."""
    if augmenter := trainer.loader.device_augmenter:
        batch_size = BATCH_SIZE_FACTOR * trainer.config.solver.batch_size // get_world_size()
        return DeviceDetector(trainer.prepare_ema_model(), trainer.inference_runtime, augmenter, batch_size)
    predictor = trainer.build_predictor()
    predictor.preprocess = predictor.preprocess.model_copy(update={"tiling": False})
    return predictor
