"""Saving a run to last.pt, and restoring it from there."""

import io
import logging
import shlex
import time
from collections.abc import Mapping
from typing import Any

import torch

from xraydet.checkpoint import Checkpoint
from xraydet.distributed import all_reduce_max
from xraydet.engine import signals
from xraydet.engine.callbacks.base import Callback
from xraydet.engine.callbacks.early_stopping import EarlyStopping
from xraydet.engine.callbacks.hard_negative_miner import HardNegativeMiner
from xraydet.engine.callbacks.metric_logger import check_finite_weights
from xraydet.engine.callbacks.time_budget import TimeBudget
from xraydet.engine.callbacks.validation import Validator
from xraydet.engine.trainer import LAST_CHECKPOINT, Trainer, TrainerState
from xraydet.errors import TrainingInterrupted, UserError

log = logging.getLogger(__name__)


class Checkpointer(Callback):
    """Saves last.pt after each epoch, every `save_minutes`, and before it exits on a stop signal.

    It must be the last callback, so that it stores the state of the others after their hooks have run. The keys under
    `training` are part of the checkpoint format, and this class maps them to the objects that own their values.

    Args:
        train_fingerprint: The fingerprint of the training split.
        user_callbacks: The callbacks of `config.callbacks`, by the key under which their state is stored.
    """

    def __init__(
        self,
        *,
        train_fingerprint: str,
        validator: Validator,
        early_stopping: EarlyStopping,
        time_budget: TimeBudget,
        miner: HardNegativeMiner,
        user_callbacks: Mapping[str, Callback],
    ) -> None:
        self.train_fingerprint = train_fingerprint
        self.validator = validator
        self.early_stopping = early_stopping
        self.time_budget = time_budget
        self.miner = miner
        self.user_callbacks = user_callbacks
        self._last_save_time = time.monotonic()

    def before_train(self, trainer: Trainer) -> None:
        if self.validator.is_best_rescored:
            self._save_run(trainer)

    def at_resume_point(self, trainer: Trainer) -> None:
        is_period_over = time.monotonic() - self._last_save_time > 60 * trainer.config.save_minutes
        is_due = signals.consume_save_request() or is_period_over or trainer.is_between_epochs or trainer.is_finished
        should_save, should_exit = all_reduce_max(is_due, signals.stop_event.is_set())
        if should_save or should_exit:
            trainer.call_hook("before_save")
            check_finite_weights(trainer)
            self._save_run(trainer)
        if should_exit:
            signals.stop_event.clear()
            directory = shlex.quote(str(trainer.output_directory))
            raise TrainingInterrupted(f"Saved after step {trainer.step}. To resume: xraydet train resume={directory}")

    def restore_run(self, trainer: Trainer, last: Checkpoint) -> None:
        """Load the state of the trainer, its engine and its callbacks from `last`, the content of last.pt."""
        assert last.training is not None
        training = last.training
        state = training["state"]
        trainer.state = TrainerState(
            epoch=state["epoch"],
            position=min(state["position"], trainer.steps_per_epoch - 1),  # the training split may have shrunk
            time_budget_fraction=state.get("spent", 0.0),
            is_stopped_early=training.get("stopped_early", False),
        )
        trainer.engine.load_state_dict(training["learner"])
        self.validator.load_state_dict(
            {
                "best_fitness": state["best_fitness"],
                "best_epoch": state["best_epoch"],
                "fingerprint": training.get("validation_data"),  # absent in format 1
            }
        )
        self.early_stopping.load_state_dict({"stale_epochs": state["stale_epochs"]})
        self.time_budget.load_state_dict({"seconds": state.get("seconds", 0.0)})
        if training["data"] != self.train_fingerprint:
            log.warning("The training labels have changed, so this run will differ from an uninterrupted one.")
        elif "alarms" in training:
            self.miner.load_state_dict({"pool": training["alarms"]})
        stored_states = training.get("callbacks", {})
        for key, callback in self.user_callbacks.items():
            if key in stored_states:
                callback.load_state_dict(stored_states[key])
        self._reset_stop_conditions(trainer, last.settings["solver"])

    def _reset_stop_conditions(self, trainer: Trainer, stored_solver: dict[str, Any]) -> None:
        """Let a finished run continue if `solver.epochs`, `solver.max_minutes` or `solver.patience` allow it now."""
        solver = trainer.config.solver
        has_more_epochs = solver.epochs > stored_solver["epochs"]
        has_new_budget = solver.max_minutes != stored_solver.get("max_minutes")
        if has_new_budget:
            trainer.state.time_budget_fraction = 0.0
        if has_more_epochs and self.early_stopping.is_triggered:
            self.early_stopping.stale_epochs = 0
        if has_more_epochs or has_new_budget or solver.patience != stored_solver.get("patience"):
            trainer.state.is_stopped_early = False
        if self.early_stopping.is_triggered:
            trainer.state.is_stopped_early = True

    def _save_run(self, trainer: Trainer) -> None:
        if trainer.is_main_process:
            checkpoint = trainer.build_checkpoint(training=self._collect_training_state(trainer))
            checkpoint.save(trainer.output_directory / LAST_CHECKPOINT)
        self._last_save_time = time.monotonic()

    def _collect_training_state(self, trainer: Trainer) -> dict[str, Any]:
        validator_state = self.validator.state_dict()
        return {
            "state": {
                "epoch": trainer.state.epoch,
                "position": trainer.state.position,
                "best_fitness": validator_state["best_fitness"],
                "best_epoch": validator_state["best_epoch"],
                "stale_epochs": self.early_stopping.state_dict()["stale_epochs"],
                "threshold": trainer.metadata.thresholds[0],
                "seconds": self.time_budget.state_dict()["seconds"],
                "spent": trainer.state.time_budget_fraction,
            },
            "stopped_early": trainer.state.is_stopped_early,
            "learner": trainer.engine.state_dict(),
            "alarms": self.miner.state_dict()["pool"],
            "data": self.train_fingerprint,
            "validation_data": validator_state["fingerprint"],
            "callbacks": {key: _get_loadable_state(key, callback) for key, callback in self.user_callbacks.items()},
        }


def _get_loadable_state(key: str, callback: Callback) -> dict[str, Any]:
    """Return `callback.state_dict()`, or raise UserError if a checkpoint that contains it could not be loaded."""
    state = callback.state_dict()
    if _is_loadable(state):
        return state
    invalid_entries = []
    if isinstance(state, dict):
        invalid_entries = [f"{name!r}" for name, value in state.items() if not _is_loadable({name: value})]
    location = f"under {', '.join(invalid_entries)}" if invalid_entries else f"of type {type(state).__name__}"
    raise UserError(
        f"The callback '{key}' has state {location} that torch.load(weights_only=True) cannot read, so "
        f"{LAST_CHECKPOINT} was not saved. state_dict() may return tensors, numbers, strings, None, and lists and "
        "dicts of these. Convert NumPy values with .tolist()."
    )


def _is_loadable(value: object) -> bool:
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        buffer.seek(0)
        torch.load(buffer, map_location="cpu", weights_only=True)
    except Exception:  # pickling runs the object's own code, which may raise anything
        return False
    return True
