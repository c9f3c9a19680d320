"""Early stopping by `solver.patience`."""

from collections.abc import Mapping
from typing import Any

from xraydet.engine.callbacks.base import Callback
from xraydet.engine.trainer import Trainer


class EarlyStopping(Callback):
    """Stops the run when the fitness has not improved for `max_stale_epochs` epochs. 0 or None disables it.

    Attributes:
        stale_epochs: The number of epochs from the best validation to the latest one.
    """

    def __init__(self, max_stale_epochs: int | None) -> None:
        self.max_stale_epochs = max_stale_epochs
        self.stale_epochs = 0

    @property
    def is_triggered(self) -> bool:
        if not self.max_stale_epochs:
            return False
        return self.stale_epochs >= self.max_stale_epochs

    def after_validation(self, trainer: Trainer, metrics: Mapping[str, Any]) -> None:
        self.stale_epochs = 0 if metrics["is_best"] else self.stale_epochs + trainer.config.validate_every
        if self.is_triggered:
            trainer.request_stop()

    def state_dict(self) -> dict[str, Any]:
        return {"stale_epochs": self.stale_epochs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.stale_epochs = state["stale_epochs"]
