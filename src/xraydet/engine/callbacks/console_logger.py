"""The messages that a run writes to the terminal and to log.txt."""

import logging
from collections.abc import Mapping
from typing import Any

from xraydet.engine.callbacks.base import Callback
from xraydet.engine.callbacks.early_stopping import EarlyStopping
from xraydet.engine.callbacks.validation import Validator
from xraydet.engine.trainer import Trainer

log = logging.getLogger(__name__)


class ConsoleLogger(Callback):
    """Logs a summary of the run, one line for each epoch, and the reason if the run ends before `solver.epochs`."""

    def __init__(self, validator: Validator, early_stopping: EarlyStopping, *, is_compiled: bool) -> None:
        self.validator = validator
        self.early_stopping = early_stopping
        self.is_compiled = is_compiled

    def before_train(self, trainer: Trainer) -> None:
        dataset = trainer.loader.dataset
        parameter_count = sum(parameter.numel() for parameter in trainer.model.parameters())
        log.info(f"Training {parameter_count:,} parameters on {trainer.engine.runtime}, in {trainer.output_directory}")
        log.info(
            f"An epoch has {len(dataset.threat_indices):,} annotated and {dataset.benign_count_per_epoch:,} benign "
            f"scans, in {dataset.steps_per_epoch:,} steps. The validation split has {len(self.validator.split):,} "
            f"scans. Classes: {', '.join(trainer.metadata.classes)}"
        )
        if self.is_compiled:
            log.info("The first step is compiled, which takes a few minutes. compile=false starts at once.")
        if trainer.step:
            log.info(f"Resuming after step {trainer.step:,}, in epoch {trainer.epoch + 1}")
        warmup_steps = trainer.engine.scheduler.warmup_steps
        if warmup_steps >= len(dataset):
            log.warning(
                f"The warm-up of {warmup_steps:,} steps covers all {len(dataset):,} steps of the run. "
                "Lower solver.warmup_steps and solver.warmup_epochs."
            )
        if trainer.inference_runtime.is_cuda:
            log.info("GPU kernels are not deterministic, so the same seed gives close results, not equal ones.")

    def after_validation(self, trainer: Trainer, metrics: Mapping[str, Any]) -> None:
        scores = f"val mAP50 {_format_score(metrics['map50'])}, mAP50:95 {_format_score(metrics['map50_95'])}"
        suffix = " (best)" if metrics["is_best"] else ""
        log.info(f"{_format_epoch(trainer)}, {scores}{suffix}")

    def after_epoch(self, trainer: Trainer) -> None:
        if not self.validator.is_due(trainer):
            log.info(_format_epoch(trainer))

    def after_train(self, trainer: Trainer) -> None:
        if trainer.state.time_budget_fraction >= 1:
            log.info(
                f"solver.max_minutes has ended the run, after {trainer.step / trainer.steps_per_epoch:.1f} epochs."
            )
        elif trainer.state.is_stopped_early and trainer.epoch < trainer.config.solver.epochs:
            self._log_early_stop(trainer)

    def _log_early_stop(self, trainer: Trainer) -> None:
        if self.early_stopping.is_triggered:
            log.info(
                f"Stopping early: no improvement on epoch {self.validator.best_epoch} within "
                f"solver.patience={trainer.config.solver.patience} epochs."
            )
        else:
            log.info(f"Stopping early after step {trainer.step:,}, as a callback requested.")
        if trainer.config.augment.close_mosaic and trainer.loader.dataset.uses_mosaic(trainer.started_epoch_count - 1):
            log.info("The last epochs, which have no mosaic, were not reached and are not run, as in the papers.")


def _format_epoch(trainer: Trainer) -> str:
    return f"Epoch {trainer.started_epoch_count}/{trainer.config.solver.epochs}: {trainer.progress_text}"


def _format_score(score: float | None) -> str:
    return "n/a" if score is None else f"{score:.4f}"
