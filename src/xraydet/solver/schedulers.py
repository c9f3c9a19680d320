"""The learning rate, SGD's momentum and the gradient accumulation at each step.

A function in `SCHEDULERS` is called as `function(progress, **options)`, with `progress` from 0 to 1, and returns the
factor of `solver.lr`. If it is registered with `uses_final_lr_factor=True`, `solver.final_lr_factor` is its second
positional argument.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import SupportsFloat

import numpy as np
from torch.optim import Optimizer

from xraydet.config.solver import SolverConfig
from xraydet.errors import UserError
from xraydet.registry import SCHEDULERS
from xraydet.solver.optimizers import get_optimizer_flag, get_param_groups
from xraydet.solver.parameter_groups import ParameterGroup, get_group_kind

SGD_WARMUP_BIAS_LR = 0.1
"""SGD's biases start the warm-up at this rate. AdamW's start at 0, since this would be 1,000 times their rate."""
SGD_WARMUP_MOMENTUM = 0.8


@SCHEDULERS.register("linear", uses_final_lr_factor=True)
def compute_linear_factor(progress: float, final_lr_factor: float) -> float:
    """Interpolate linearly from 1 to `final_lr_factor`."""
    return 1 - progress + progress * final_lr_factor


@SCHEDULERS.register("cosine", uses_final_lr_factor=True)
def compute_cosine_factor(progress: float, final_lr_factor: float) -> float:
    """Interpolate from 1 to `final_lr_factor` along half a cosine period."""
    return compute_linear_factor((1 - math.cos(math.pi * progress)) / 2, final_lr_factor)


class WarmupScheduler:
    """A linear warm-up into a learning rate schedule. It is a function of the step, and has no state to save.

    Progress advances once per epoch. With `solver_config.hold` it stays 0 for that fraction of the run, and then
    advances at every step.

    Args:
        solver_config: Gives the base rate, the run's length, the warm-up and the accumulation.
        compute_factor: Maps progress in [0, 1] to the factor of `solver_config.lr`.
        lr_multipliers: For each parameter group, the ratio of its learning rate to the base rate.
        steps_per_epoch: The number of batches in an epoch.
        sgd_warmup: Whether the warm-up also raises `momentum`, and starts the biases at `SGD_WARMUP_BIAS_LR`.

    Attributes:
        warmup_steps: The number of warm-up steps.
    """

    def __init__(
        self,
        solver_config: SolverConfig,
        compute_factor: Callable[[float], float],
        lr_multipliers: Sequence[float],
        *,
        steps_per_epoch: int,
        sgd_warmup: bool = False,
    ) -> None:
        self._lr_multipliers = lr_multipliers
        self.steps_per_epoch = steps_per_epoch
        self.warmup_steps = max(round(solver_config.warmup_epochs * steps_per_epoch), solver_config.warmup_steps)
        self._config = solver_config
        self._compute_factor = compute_factor
        self._sgd_warmup = sgd_warmup

    def update_groups(
        self, param_groups: Sequence[ParameterGroup], step: int, time_budget_fraction: float = 0.0
    ) -> None:
        """Set the hyperparameters of `param_groups` for one step.

        Args:
            param_groups: The groups, in the order of `lr_multipliers`.
            step: The zero-based index of the batch in the run.
            time_budget_fraction: The elapsed fraction of `solver.max_minutes`. It replaces the elapsed fraction of the
                epochs if it is larger.
        """
        base_lr = self._config.lr * self._compute_factor(self._compute_progress(step, time_budget_fraction))
        for group, multiplier in zip(param_groups, self._lr_multipliers, strict=True):
            initial_lr = SGD_WARMUP_BIAS_LR if self._sgd_warmup and get_group_kind(group) == "biases" else 0
            group["lr"] = multiplier * self._interpolate_warmup(step, initial_lr, base_lr)
            if self._sgd_warmup:
                group["momentum"] = self._interpolate_warmup(step, SGD_WARMUP_MOMENTUM, self._config.momentum)

    def get_accumulation_steps(self, step: int) -> int:
        """Return the number of batches per update at `step`. It rises from 1 during the warm-up."""
        return round(self._interpolate_warmup(step, 1, self._config.accumulation_ratio))

    def _compute_progress(self, step: int, time_budget_fraction: float) -> float:
        hold = self._config.hold
        elapsed_epochs = step // self.steps_per_epoch if hold is None else step / self.steps_per_epoch
        run_fraction = max(elapsed_epochs / self._config.epochs, time_budget_fraction)
        return float(np.interp(run_fraction, (hold or 0, 1), (0, 1)))

    def _interpolate_warmup(self, step: int, start: float, end: float) -> float:
        return float(np.interp(step, (0, self.warmup_steps), (start, end))) if step < self.warmup_steps else end


def build_scheduler(
    optimizers: Iterable[Optimizer], solver_config: SolverConfig, steps_per_epoch: int
) -> WarmupScheduler:
    """Build `solver_config.scheduler` for new `optimizers`. Each group keeps its initial ratio to `solver_config.lr`.

    Raises:
        UserError: If the spec is invalid. The scheduler raises it too, if a factor is negative or not a finite number.
    """
    options = SCHEDULERS.resolve_spec(solver_config.scheduler)
    name = options.pop("name")
    schedule_function = SCHEDULERS.get_factory(name)
    uses_final_lr_factor = SCHEDULERS.metadata[name].get("uses_final_lr_factor")
    extra_inputs = [solver_config.final_lr_factor] if uses_final_lr_factor else []

    def compute_factor(progress: float) -> float:
        factor = schedule_function(progress, *extra_inputs, **options)
        if not (isinstance(factor, SupportsFloat) and 0 <= float(factor) < math.inf):
            raise UserError(
                f"The scheduler '{name}' returned {factor!r} at progress={progress:g}. "
                "It must return a finite number of at least 0."
            )
        return float(factor)

    return WarmupScheduler(
        solver_config,
        compute_factor,
        [float(group["lr"]) / solver_config.lr for group in get_param_groups(optimizers)],
        steps_per_epoch=steps_per_epoch,
        sgd_warmup=get_optimizer_flag(solver_config, "sgd_warmup"),
    )
