"""Fitting a whole run, including its final evaluation, into `solver.max_minutes`."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from xraydet.data import Split
from xraydet.distributed import all_reduce_max, get_world_size
from xraydet.engine.callbacks.base import Callback
from xraydet.engine.trainer import Trainer
from xraydet.errors import UserError
from xraydet.inference.predictor import Predictor
from xraydet.ops.postprocess import MIN_SCORE

TRIAL_IMAGE_COUNT = 16
SAFETY_FACTOR = 1.2
FILE_SECONDS_PER_SPLIT = 2.0  # checkpoints and tables
PLOT_SECONDS_PER_SPLIT = 4.0
POSTPROCESS_SECONDS_PER_IMAGE = 0.004  # clutter, matching and predictions.json


class TimeBudget(Callback):
    """Measures the duration of a run, and updates `trainer.state.time_budget_fraction` if it has a budget.

    Args:
        max_minutes: The budget for all commands of the run together, or None.
        start_time: When this command started, by `time.time()`.
        val_split: The validation split, of which a few images are timed.
        evaluation_sizes: The number of images in each evaluation that follows the last step.
    """

    def __init__(
        self, max_minutes: float | None, start_time: float, val_split: Split, evaluation_sizes: Sequence[int]
    ) -> None:
        self.max_minutes = max_minutes
        self.start_time = start_time
        self.val_split = val_split
        self.evaluation_sizes = evaluation_sizes
        self._previous_seconds = 0.0  # in earlier commands of a resumed run
        self._training_seconds: float | None = None  # the budget less the final evaluation

    @property
    def elapsed_seconds(self) -> float:
        return time.time() - self.start_time + self._previous_seconds

    def before_train(self, trainer: Trainer) -> None:
        if not self.max_minutes or trainer.is_finished:
            return
        evaluation_seconds = estimate_evaluation_seconds(
            trainer.build_predictor(), self.val_split, self.evaluation_sizes, plots=trainer.config.plots
        )
        evaluation_seconds, elapsed_seconds = all_reduce_max(evaluation_seconds, self.elapsed_seconds)
        budget_seconds = 60 * self.max_minutes
        self._training_seconds = budget_seconds - evaluation_seconds
        if elapsed_seconds >= self._training_seconds:
            raise UserError(
                f"solver.max_minutes={self.max_minutes:g} ({budget_seconds:.0f} s) is less than the elapsed time "
                f"({elapsed_seconds:.0f} s) plus the estimated evaluation time ({evaluation_seconds:.0f} s). "
                "Increase solver.max_minutes or set data.limit."
            )

    def after_step(self, trainer: Trainer) -> None:
        if not trainer.engine.pending_batch_count:
            self._update_fraction(trainer)

    def after_validation(self, trainer: Trainer, metrics: Mapping[str, Any]) -> None:
        self._update_fraction(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self.elapsed_seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._previous_seconds = state["seconds"]

    def _update_fraction(self, trainer: Trainer) -> None:
        if self._training_seconds is not None:
            trainer.state.time_budget_fraction = all_reduce_max(self.elapsed_seconds / self._training_seconds)[0]


def estimate_evaluation_seconds(predictor: Predictor, split: Split, sizes: Sequence[int], *, plots: bool) -> float:
    """Estimate the total time of several evaluations from two passes over a few images.

    Args:
        predictor: The model to time. Its first pass includes the preparation of kernels.
        split: The source of the trial images.
        sizes: The number of images in each evaluation.
        plots: Whether the evaluations draw plots.
    """
    image_indices = np.linspace(0, len(split) - 1, TRIAL_IMAGE_COUNT, dtype=int)
    image_paths = [split.get_image_path(index) for index in image_indices]
    cold_seconds = _time_prediction(predictor, image_paths)
    warm_seconds = _time_prediction(predictor, image_paths)
    inference_seconds = SAFETY_FACTOR * min(cold_seconds, warm_seconds) / TRIAL_IMAGE_COUNT / get_world_size()
    seconds_per_image = inference_seconds + POSTPROCESS_SECONDS_PER_IMAGE
    seconds_per_split = FILE_SECONDS_PER_SPLIT + (PLOT_SECONDS_PER_SPLIT if plots else 0)
    return 2 * cold_seconds + seconds_per_image * sum(sizes) + seconds_per_split * len(sizes)


def _time_prediction(predictor: Predictor, image_paths: Sequence[str]) -> float:
    start_time = time.perf_counter()
    list(predictor.predict_stream(image_paths, MIN_SCORE))
    return time.perf_counter() - start_time
