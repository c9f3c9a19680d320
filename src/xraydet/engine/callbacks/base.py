"""The base class of callbacks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xraydet.engine.trainer import Trainer


class Callback:
    """Code that the trainer calls at fixed points of a run. Every hook does nothing by default.

    Hooks run on every rank, in the order of `trainer.callbacks`. Check `trainer.is_main_process` before writing files.
    """

    def before_train(self, trainer: Trainer) -> None:
        """Called once before the first step of a new or resumed run, after `load_state_dict`."""

    def before_epoch(self, trainer: Trainer) -> None:
        """Called before each epoch, including one that a resumed run continues partway."""

    def after_step(self, trainer: Trainer) -> None:
        """Called after each batch, which `trainer.step` already counts.

        `trainer.losses` is on the training device. Reading its values synchronizes a GPU, so prefer `log_scalars`.
        """

    def log_scalars(self, trainer: Trainer, scalars: Mapping[str, float]) -> None:
        """Called every 20 steps, at the end of an epoch, and before last.pt is saved.

        Args:
            trainer: The trainer.
            scalars: `loss/*` (means over all ranks since the previous call), `lr/*`, `speed/*` and `epoch`.
        """

    def after_validation(self, trainer: Trainer, metrics: Mapping[str, Any]) -> None:
        """Called after each validation, when best.pt is up to date.

        Args:
            trainer: The trainer.
            metrics: The scores under their keys in metrics.json (`map50`, `per_class`, ...), plus `fitness`, which
                selects best.pt, and `is_best`. They are the same on all ranks.
        """

    def after_epoch(self, trainer: Trainer) -> None:
        """Called after each epoch and its validation, including a last epoch that was cut short."""

    def at_resume_point(self, trainer: Trainer) -> None:
        """Called wherever the run can be saved: after each optimizer update within an epoch, and after each epoch."""

    def before_save(self, trainer: Trainer) -> None:
        """Called before last.pt is saved at a resume point. Flush buffered output here."""

    def after_train(self, trainer: Trainer) -> None:
        """Called once when the loop exits, also by an exception or a signal. Release resources here.

        `trainer.is_finished` tells whether the run is complete. Other ranks may have failed, so use no collectives.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return the state to store in last.pt, as tensors and plain values. Only rank 0's is stored."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`, on every rank of a resumed run. Tensors are on the CPU."""
