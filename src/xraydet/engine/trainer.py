"""The training loop. `xraydet.engine.build` builds its parts, and callbacks do everything but the steps."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from xraydet.acceleration.runtime import Runtime
from xraydet.checkpoint import Checkpoint, ModelMetadata
from xraydet.config.schema import TrainConfig
from xraydet.data.loader import TrainLoader
from xraydet.distributed import all_reduce_max, broadcast_tensors, is_main_process
from xraydet.engine import signals
from xraydet.engine.callbacks import Callback
from xraydet.engine.process_state import set_cudnn_benchmark
from xraydet.engine.training_engine import TrainingEngine
from xraydet.inference.backend import TorchBackend
from xraydet.inference.predictor import Predictor
from xraydet.modeling import DetectionModel
from xraydet.progress import track_progress
from xraydet.solver.batch_norm import STATISTICS_BATCH_COUNT, find_stale_batch_norms, recompute_statistics
from xraydet.solver.ema import get_float_tensors
from xraydet.structures import Batch

LAST_CHECKPOINT = "last.pt"
BEST_CHECKPOINT = "best.pt"


@dataclass
class TrainerState:
    """The progress of a run. It is the same on all ranks.

    Attributes:
        epoch: The number of completed epochs.
        position: The number of completed steps in the current epoch.
        time_budget_fraction: The used fraction of the training time in `solver.max_minutes`; 0 without a budget.
        is_stopped_early: Whether a callback has stopped the run.
    """

    epoch: int = 0
    position: int = 0
    time_budget_fraction: float = 0.0
    is_stopped_early: bool = False


class Trainer:
    """Runs training steps, and calls the hooks of its callbacks around them.

    Args:
        config: The config of the run.
        output_directory: The run directory.
        engine: Owns the model and its optimizers, and runs one step.
        loader: Supplies the batch of each step.
        callbacks: Called in this order.
        state: The progress to start from.
        metadata: What checkpoints and predictors need besides weights. Validation updates its thresholds.
        inference_runtime: The device and precision of predictors.

    Attributes:
        batch: The batch of the latest step.
        losses: This rank's loss terms in the latest step, as detached scalars on the training device.
        progress_text: The text after the progress bar.
    """

    batch: Batch
    losses: dict[str, Tensor]

    def __init__(
        self,
        *,
        config: TrainConfig,
        output_directory: Path,
        engine: TrainingEngine,
        loader: TrainLoader,
        callbacks: Sequence[Callback],
        state: TrainerState,
        metadata: ModelMetadata,
        inference_runtime: Runtime,
    ) -> None:
        self.config = config
        self.output_directory = output_directory
        self.engine = engine
        self.loader = loader
        self.callbacks = list(callbacks)
        self.state = state
        self.metadata = metadata
        self.inference_runtime = inference_runtime
        self.progress_text = ""
        self._is_stop_requested = False

    def train(self) -> None:
        """Train until `is_finished`.

        Raises:
            TrainingInterrupted: After Ctrl-C or SIGTERM, once last.pt has been saved.
        """
        with self._activate_callbacks(), signals.defer_stop_signals(signals.stop_event.set), closing(self.loader):
            while not self.is_finished:
                self.call_hook("before_epoch")
                with set_cudnn_benchmark(True):  # pays for the one input shape of training, not for validation's many
                    self._train_epoch()
                self.call_hook("after_epoch")
                self._synchronize_stop_request()
                self.call_hook("at_resume_point")

    def _train_epoch(self) -> None:
        state = self.state
        positions = range(state.position, self.steps_per_epoch)
        title = f"Epoch {state.epoch + 1}/{self.config.solver.epochs}"
        for _ in track_progress(positions, title, len(positions), lambda: self.progress_text):
            self.batch = self.loader.fetch_batch(self.step, state.time_budget_fraction)
            self.losses = self.engine.run_step(self.batch, self.step, state.time_budget_fraction)
            state.position += 1
            self.call_hook("after_step")
            if state.position < self.steps_per_epoch and not self.engine.pending_batch_count:
                self._synchronize_stop_request()
                if self.is_finished:
                    return
                self.call_hook("at_resume_point")
        state.epoch += 1
        state.position = 0

    @property
    def step(self) -> int:
        """The number of completed steps. A step is one batch, with or without an optimizer update."""
        return self.state.epoch * self.steps_per_epoch + self.state.position

    @property
    def epoch(self) -> int:
        """The number of completed epochs."""
        return self.state.epoch

    @property
    def started_epoch_count(self) -> int:
        """The number of epochs with a completed step, which is the 1-based number of the latest step's epoch."""
        return math.ceil(self.step / self.steps_per_epoch)

    @property
    def steps_per_epoch(self) -> int:
        return self.loader.dataset.steps_per_epoch

    @property
    def model(self) -> DetectionModel:
        """The model that the optimizers update."""
        return self.engine.model

    @property
    def ema_model(self) -> DetectionModel:
        """The moving average of `model`, which is validated and stored."""
        return self.engine.ema.model

    @property
    def is_main_process(self) -> bool:
        return is_main_process()

    @property
    def is_between_epochs(self) -> bool:
        return self.state.position == 0

    @property
    def is_finished(self) -> bool:
        """Whether the epochs or the time budget are used up, or a callback has stopped the run."""
        state = self.state
        return state.epoch >= self.config.solver.epochs or state.time_budget_fraction >= 1 or state.is_stopped_early

    def request_stop(self) -> None:
        """Finish the run at the next resume point, where it is validated and saved. One rank's request stops all."""
        self._is_stop_requested = True

    def call_hook(self, name: str, *arguments: Any) -> None:
        """Call the method `name` of every callback with this trainer and `arguments`."""
        for callback in self.callbacks:
            getattr(callback, name)(self, *arguments)

    def get_callback[T: Callback](self, callback_type: type[T]) -> T:
        """Return the first callback that is an instance of `callback_type`."""
        for callback in self.callbacks:
            if isinstance(callback, callback_type):
                return callback
        raise LookupError(f"The trainer has no callback of type {callback_type.__name__}.")

    def prepare_ema_model(self) -> DetectionModel:
        """Return `ema_model` for inference, with rank 0's weights. Every rank must call it.

        Stale BatchNorm statistics are first recomputed from the latest steps' batches.
        """
        if layer_names := find_stale_batch_norms(self.model):
            steps = range(self.step)[-STATISTICS_BATCH_COUNT:]
            batches = (self.loader.build_batch(step).to(self.inference_runtime.device).images for step in steps)
            with self.inference_runtime.autocast():
                recompute_statistics(self.ema_model, layer_names, batches)
        broadcast_tensors(get_float_tensors(self.ema_model))
        return self.ema_model

    def build_predictor(self, model: DetectionModel | None = None) -> Predictor:
        """Return a predictor for `model`, by default for that of `prepare_ema_model`. Every rank must call it."""
        self.engine.release_graph_memory()
        backend = TorchBackend(self.prepare_ema_model() if model is None else model, self.inference_runtime)
        metadata = self.metadata
        preprocess = self.inference_runtime.adapt_preprocess_config(metadata.preprocess)
        return Predictor(
            backend, metadata.classes, preprocess, metadata.thresholds, metadata.content_limits, metadata.views
        )

    def build_checkpoint(
        self, weights: dict[str, Tensor] | None = None, training: dict[str, Any] | None = None
    ) -> Checkpoint:
        """Return a checkpoint with the current `metadata`.

        Args:
            weights: A state dict of the model; by default the EMA weights, which are not copied.
            training: The state for resuming, which only last.pt has.
        """
        weights = self.ema_model.state_dict() if weights is None else weights
        return Checkpoint(**dict(self.metadata), spec=self.model.spec, model=weights, training=training)

    def _synchronize_stop_request(self) -> None:
        self.state.is_stopped_early = bool(all_reduce_max(self._is_stop_requested)[0])

    @contextmanager
    def _activate_callbacks(self) -> Iterator[None]:
        """Call `before_train` on entry. On any exit, call `after_train` of the callbacks that were started."""
        started_callbacks = []
        try:
            for callback in self.callbacks:
                callback.before_train(self)
                started_callbacks.append(callback)
            yield
        finally:
            for callback in started_callbacks:
                callback.after_train(self)
