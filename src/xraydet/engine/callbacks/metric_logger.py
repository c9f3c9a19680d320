"""Periodic losses, learning rates and speed, without a device synchronization in each step."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from xraydet.distributed import all_gather_object, all_reduce_max
from xraydet.engine.callbacks.base import Callback
from xraydet.engine.trainer import Trainer
from xraydet.errors import UserError

LOG_PERIOD = 20  # steps


class _StepRecord(NamedTuple):
    step: int  # 1-based
    losses: Tensor  # [number of loss terms], on the training device
    files: Sequence[str]


class _NonFiniteLoss(NamedTuple):
    step: int
    description: str


class MetricLogger(Callback):
    """Buffers the losses on the device, and periodically passes their means to every callback's `log_scalars`.

    A non-finite loss on any rank raises UserError on all ranks, before last.pt is saved.
    """

    def __init__(self) -> None:
        self._records: list[_StepRecord] = []
        self._interval_start_time = 0.0
        self._interval_start_wait_seconds = 0.0

    def before_epoch(self, trainer: Trainer) -> None:
        self._start_interval(trainer)

    def after_step(self, trainer: Trainer) -> None:
        losses = torch.stack(list(trainer.losses.values()))  # also a copy: a CUDA graph reuses its output memory
        self._records.append(_StepRecord(trainer.step, losses, trainer.batch.files))
        if trainer.state.position % LOG_PERIOD == 0 or trainer.state.position == trainer.steps_per_epoch:
            self._flush_records(trainer)

    def after_epoch(self, trainer: Trainer) -> None:
        self._flush_records(trainer)

    def before_save(self, trainer: Trainer) -> None:
        self._flush_records(trainer)

    def _flush_records(self, trainer: Trainer) -> None:
        if not self._records:
            return
        scalars = self._compute_mean_losses(list(trainer.losses))
        elapsed_seconds = time.perf_counter() - self._interval_start_time
        images_per_second = len(self._records) * trainer.config.solver.batch_size / elapsed_seconds
        wait_seconds = trainer.loader.wait_seconds - self._interval_start_wait_seconds
        scalars["epoch"] = trainer.step / trainer.steps_per_epoch
        scalars["speed/images_per_second"] = images_per_second
        scalars["speed/data_wait"] = wait_seconds / elapsed_seconds
        scalars |= {f"lr/{group['name']}": group["lr"] for group in trainer.engine.param_groups}
        self._start_interval(trainer)
        trainer.progress_text = f"loss {scalars['loss/total']:.4g}, {images_per_second:.3g} images/s"
        trainer.call_hook("log_scalars", scalars)

    def _start_interval(self, trainer: Trainer) -> None:
        self._records = []
        self._interval_start_time = time.perf_counter()
        self._interval_start_wait_seconds = trainer.loader.wait_seconds

    def _compute_mean_losses(self, names: list[str]) -> dict[str, float]:
        """Average each loss term over the buffered steps of all ranks, with one transfer from the device."""
        losses = torch.stack([record.losses for record in self._records]).tolist()
        rank_results = all_gather_object((losses, self._find_non_finite_loss(names, losses)))
        failures = [failure for _, failure in rank_results if failure]
        if failures:
            raise _build_divergence_error(min(failures, key=lambda failure: failure.step).description)
        means = np.mean([rank_losses for rank_losses, _ in rank_results], axis=(0, 1))
        scalars = {f"loss/{name}": float(mean) for name, mean in zip(names, means, strict=True)}
        return scalars | {"loss/total": float(means.sum())}

    def _find_non_finite_loss(self, names: list[str], losses: list[list[float]]) -> _NonFiniteLoss | None:
        for record, step_losses in zip(self._records, losses, strict=True):
            for name, value in zip(names, step_losses, strict=True):
                if not math.isfinite(value):
                    files = ", ".join(record.files)
                    description = f"At step {record.step} the loss term '{name}' was {value}, on the images: {files}."
                    return _NonFiniteLoss(record.step, description)
        return None


def check_finite_weights(trainer: Trainer) -> None:
    """Raise UserError on all ranks if any rank has a non-finite weight. Every rank must call it."""
    if all_reduce_max(not trainer.engine.is_finite())[0]:
        raise _build_divergence_error(
            f"After step {trainer.step} the weights are not finite, although the losses were."
        )


def _build_divergence_error(cause: str) -> UserError:
    return UserError(
        f"Training has diverged. {cause}\n"
        "Nothing since the last checkpoint was saved. Try a lower solver.lr, a higher solver.warmup_steps, "
        "or precision=fp32."
    )
