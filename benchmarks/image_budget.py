"""A plugin that ends a run after a number of training images, so that runs of part of an epoch are comparable.

xraydet train ... plugins=[benchmarks/image_budget.py] 'callbacks=[{name:image_budget,image_count:2000}]'
"""

from xraydet.engine import CALLBACKS, Callback
from xraydet.engine.trainer import Trainer


@CALLBACKS.register("image_budget")
class ImageBudget(Callback):
    """Drives the schedules and the end of a run as `solver.max_minutes` does, but by images instead of time."""

    def __init__(self, *, image_count: int) -> None:
        self.image_count = image_count

    def after_step(self, trainer: Trainer) -> None:
        trainer.state.time_budget_fraction = trainer.step * trainer.config.solver.batch_size / self.image_count
