"""The optional callback `epoch_checkpoints`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import PositiveInt

from xraydet.engine.callbacks.base import Callback
from xraydet.registry import CALLBACKS

if TYPE_CHECKING:
    from xraydet.engine.trainer import Trainer


@CALLBACKS.register("epoch_checkpoints")
class EpochCheckpoints(Callback):
    """Keeps the EMA weights of every `period`th epoch as `epoch_N.pt`, with the latest validation's thresholds."""

    def __init__(self, *, period: PositiveInt = 10) -> None:
        self.period = period

    def after_epoch(self, trainer: Trainer) -> None:
        if trainer.is_main_process and trainer.is_between_epochs and trainer.epoch % self.period == 0:
            trainer.build_checkpoint().save(trainer.output_directory / f"epoch_{trainer.epoch}.pt")
