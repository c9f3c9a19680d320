"""Validation during training, and the selection of best.pt."""

import logging
from typing import Any

import numpy as np
from torch import Tensor

from xraydet.checkpoint import Checkpoint
from xraydet.data import Split
from xraydet.engine.callbacks.base import Callback
from xraydet.engine.callbacks.metric_logger import check_finite_weights
from xraydet.engine.trainer import BEST_CHECKPOINT, Trainer
from xraydet.evaluation.matching import match_detections
from xraydet.evaluation.metrics import compute_fitness, compute_metrics
from xraydet.evaluation.screening import sample_annotation_scores
from xraydet.inference.predictor import Predictor
from xraydet.inference.runner import SplitPredictions, run_inference_on_split

MODEL_SELECTION_SUBSET = "model_selection"

log = logging.getLogger(__name__)


class Validator(Callback):
    """Evaluates the EMA weights every `validate_every` epochs and at the end, and saves the best ones as best.pt.

    Each validation updates the thresholds in `trainer.metadata`, and calls every callback's `after_validation`.

    Args:
        split: The validation split.
        model_selection_mask: bool [len(split)], the images that count for the fitness. The others are held out for
            calibration.

    Attributes:
        best_epoch: The 1-based epoch of best.pt, or 0 before the first validation.
        best_predictions: The predictions of best.pt on `split`, or None if an earlier command computed them.
        predictions: The predictions of the current validation during `after_validation`, and otherwise None.
        is_best_rescored: Whether `before_train` evaluated best.pt again, because the labels had changed.
    """

    def __init__(self, split: Split, model_selection_mask: np.ndarray) -> None:
        self.split = split
        self.model_selection_mask = model_selection_mask
        self.best_fitness = 0.0
        self.best_epoch = 0
        self.best_predictions: SplitPredictions | None = None
        self.predictions: SplitPredictions | None = None
        self.is_best_rescored = False
        self._fingerprint = split.compute_fingerprint()
        self._is_best_fitness_stale = False
        self._validated_step: int | None = None

    def is_due(self, trainer: Trainer) -> bool:
        """Return whether the epoch that has just ended is to be validated."""
        return trainer.is_finished or trainer.epoch % trainer.config.validate_every == 0

    def before_train(self, trainer: Trainer) -> None:
        if self._is_best_fitness_stale:
            self._rescore_best_checkpoint(trainer)

    def after_epoch(self, trainer: Trainer) -> None:
        if self.is_due(trainer):
            self._run_validation(trainer)

    def at_resume_point(self, trainer: Trainer) -> None:
        # A callback may have stopped the run after an epoch that was not due. A finished run is always validated.
        if trainer.is_finished and self._validated_step != trainer.step:
            self._run_validation(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"best_fitness": self.best_fitness, "best_epoch": self.best_epoch, "fingerprint": self._fingerprint}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_fitness = state["best_fitness"]
        self.best_epoch = state["best_epoch"]
        self._is_best_fitness_stale = self.best_epoch > 0 and state["fingerprint"] != self._fingerprint
        if self._is_best_fitness_stale and state["fingerprint"]:
            log.warning("The validation labels have changed, so %s is evaluated again.", BEST_CHECKPOINT)

    def _run_validation(self, trainer: Trainer) -> None:
        check_finite_weights(trainer)
        predictions, metrics = self._evaluate_predictor(trainer, trainer.build_predictor())
        # While the fitness is 0, every epoch counts as the best, so early stopping waits for a first detection.
        is_best = bool(metrics["fitness"] > self.best_fitness or self.best_fitness == 0)
        if is_best:
            self.best_epoch = trainer.started_epoch_count
            self._save_best_checkpoint(trainer, predictions, metrics["fitness"])
        self._validated_step = trainer.step
        self.predictions = predictions
        trainer.call_hook("after_validation", metrics | {"is_best": is_best})
        self.predictions = None

    def _rescore_best_checkpoint(self, trainer: Trainer) -> None:
        """Evaluate best.pt on the current labels, so that later epochs are compared with it on the same labels."""
        path = trainer.output_directory / BEST_CHECKPOINT
        if not path.exists():
            self.best_fitness = 0.0
            return
        best = Checkpoint.load(path)
        predictions, metrics = self._evaluate_predictor(trainer, trainer.build_predictor(best.build_model()))
        self._save_best_checkpoint(trainer, predictions, metrics["fitness"], best.model)
        self.is_best_rescored = True

    def _evaluate_predictor(self, trainer: Trainer, predictor: Predictor) -> tuple[SplitPredictions, dict[str, Any]]:
        """Return the predictions and the metrics with `fitness`, and update `trainer.metadata` from them."""
        protocol = trainer.config.protocol
        class_names = trainer.metadata.classes
        # Clutter depends on the images only, so it is measured once.
        predictions = run_inference_on_split(predictor, self.split, compute_clutter=self.best_predictions is None)
        if self.best_predictions is not None:
            predictions = predictions._replace(clutter=self.best_predictions.clutter)
        matches = match_detections(self.split, predictions.detections, protocol)
        subsets = {} if self.model_selection_mask.all() else {MODEL_SELECTION_SUBSET: self.model_selection_mask}
        metrics = compute_metrics(matches, class_names, protocol, subsets)
        fitness = compute_fitness(metrics["subsets"].get(MODEL_SELECTION_SUBSET, metrics))
        thresholds = [metrics["threshold"]] * len(class_names)
        trainer.metadata = trainer.metadata.model_copy(
            update={"thresholds": thresholds, "validation_scores": sample_annotation_scores(self.split, matches)}
        )
        return predictions._replace(thresholds=thresholds), metrics | {"fitness": fitness}

    def _save_best_checkpoint(
        self, trainer: Trainer, predictions: SplitPredictions, fitness: float, weights: dict[str, Tensor] | None = None
    ) -> None:
        self.best_fitness = fitness
        self.best_predictions = predictions
        if trainer.is_main_process:
            trainer.build_checkpoint(weights).save(trainer.output_directory / BEST_CHECKPOINT)
