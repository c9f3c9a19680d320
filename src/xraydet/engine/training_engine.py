"""The training step: losses, gradients, and a weight update after each accumulation window."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from xraydet.acceleration.runtime import Runtime
from xraydet.config.solver import SolverConfig
from xraydet.distributed import broadcast_tensors, get_rank, get_world_size
from xraydet.errors import UserError
from xraydet.modeling import DetectionModel
from xraydet.solver import ModelEMA, WarmupScheduler, build_optimizers, build_scheduler, freeze_modules
from xraydet.solver.ema import get_float_tensors
from xraydet.solver.gradient_buffer import GradientBuffer
from xraydet.solver.optimizers import get_optimizer_flag, get_param_groups
from xraydet.solver.parameter_groups import ParameterGroup
from xraydet.structures import Batch, Targets

LossFunction = Callable[[Tensor, Targets], dict[str, Tensor]]
LossTerms = tuple[list[str], Tensor]
"""The names of the loss terms, and their detached values [number of terms]."""


class TrainingEngine:
    """Trains a model one batch at a time, with gradient accumulation, loss scaling and clipping.

    Ranks start from the weights of rank 0, and average their gradients before each update. Each keeps its own BatchNorm
    statistics, which do not affect training. With built-in components, a step synchronizes the device only for the DETR
    head's matcher.

    Args:
        model: The model, on `runtime.device` and in training mode.
        optimizers: The optimizers of its trainable parameters, by their keys in `state_dict`.
        scheduler: Sets the optimizers' hyperparameters and the accumulation at each step.
        ema: The moving average of `model`.
        runtime: The device and the precision.
        clip_norm: The limit of the gradients' total L2 norm.
        seed: With the step and the rank, it seeds the global RNG at each step.
        compile: Whether the loss computation runs through torch.compile.

    Attributes:
        pending_batch_count: The number of batches whose gradients have accumulated since the last update.
    """

    def __init__(
        self,
        model: DetectionModel,
        optimizers: Mapping[str, Optimizer],
        scheduler: WarmupScheduler,
        ema: ModelEMA,
        runtime: Runtime,
        *,
        clip_norm: float,
        seed: int,
        compile: bool = False,
    ) -> None:
        self.model = model
        self.optimizers = optimizers
        self.scheduler = scheduler
        self.ema = ema
        self.runtime = runtime
        self.clip_norm = clip_norm
        self.seed = seed
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
        self.pending_batch_count = 0
        self._needs_static_shapes = compile
        self._target_capacity = 0
        self._trainable_parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._gradient_buffer = GradientBuffer(self._trainable_parameters)
        self._compute_losses: LossFunction = runtime.compile_function(model.compute_losses, compile)
        broadcast_tensors([tensor.detach() for tensor in (*model.parameters(), *model.buffers())])

    @property
    def param_groups(self) -> list[ParameterGroup]:
        """The parameter groups of all optimizers, each with a unique `name`."""
        return get_param_groups(self.optimizers.values())

    def run_step(self, batch: Batch, step: int, time_budget_fraction: float = 0.0) -> dict[str, Tensor]:
        """Accumulate the gradients of `batch`, and update the weights if the accumulation window or the epoch ends.

        This reseeds the global RNG, so that a checkpoint needs no random state for each rank.

        Args:
            batch: This rank's images and targets, on any device.
            step: The zero-based index of the batch in the run.
            time_budget_fraction: The elapsed fraction of `solver.max_minutes`.

        Returns:
            The loss terms by name, as detached 0-d tensors on the device.
        """
        self._seed_generators(step)
        self.pending_batch_count += 1
        ends_epoch = (step + 1) % self.scheduler.steps_per_epoch == 0
        should_update = ends_epoch or self.pending_batch_count >= self.scheduler.get_accumulation_steps(step)
        batch = batch.to(self.runtime.device)
        targets = self._pad_targets(batch.targets) if self._needs_static_shapes else batch.targets
        names, losses = self._accumulate_gradients(batch.images, targets)
        self.scheduler.update_groups(self.param_groups, step, time_budget_fraction)
        if should_update:
            self._gradient_buffer.average_gradients()
            self._run_update(self.ema.advance_decay())
            self.pending_batch_count = 0
        return dict(zip(names, losses.unbind(), strict=True))

    def release_graph_memory(self) -> None:
        """Free the memory of CUDA graphs, if the device is short of it. Call it before other work on the device."""

    def is_finite(self) -> bool:
        """Return whether every tensor of the model and the EMA has a finite sum. This synchronizes the device."""
        tensors = get_float_tensors(self.model) + get_float_tensors(self.ema.model)
        return bool(torch.stack([tensor.sum() for tensor in tensors]).isfinite().all())

    def state_dict(self) -> dict[str, Any]:
        """Return the state between two updates, without the EMA's weights, which a checkpoint holds as `model`."""
        assert not self.pending_batch_count
        return {
            "weights": self.model.state_dict(),
            **{key: optimizer.state_dict() for key, optimizer in self.optimizers.items()},
            "scaler": self.scaler.state_dict(),
            "updates": self.ema.update_count,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`, before the first step. The EMA keeps the weights it was built with."""
        self.model.load_state_dict(state["weights"])
        for key, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state[key])
        if state["scaler"]:  # empty unless the run was in fp16
            self.scaler.load_state_dict(state["scaler"])
        self.ema.update_count = state["updates"]

    def _seed_generators(self, step: int) -> None:
        """Seed the CPU and this device. `torch.manual_seed` would also format a stack trace for each absent backend."""
        seed = int(np.random.SeedSequence([self.seed, step, get_rank()]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.runtime.device.type == "cuda":
            with torch.cuda.device(self.runtime.device):
                torch.cuda.manual_seed(seed)

    def _pad_targets(self, targets: Targets) -> Targets:
        """Pad to a length with spare capacity, since each new shape is compiled and recorded again."""
        length = targets.valid.shape[1]
        if length > self._target_capacity:
            self._target_capacity = 2 * length
        return targets.pad_to_length(self._target_capacity)

    def _accumulate_gradients(self, images: Tensor, targets: Targets) -> LossTerms:
        return self._run_forward_backward(self._compute_losses, images, targets)

    def _run_forward_backward(self, compute_losses: LossFunction, images: Tensor, targets: Targets) -> LossTerms:
        with self.runtime.autocast():
            losses = compute_losses(images, targets)
        values = torch.stack(list(losses.values()))
        self._gradient_buffer.accumulate_gradients(self.scaler.scale(values.sum()))
        return list(losses), values.detach()

    def _run_update(self, ema_weight: float) -> None:
        self._step_optimizers()
        self.ema.update_weights(ema_weight)

    def _step_optimizers(self) -> None:
        self._gradient_buffer.attach_gradients()  # an optimizer may have assigned `parameter.grad`
        for optimizer in self.optimizers.values():
            self.scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(self._trainable_parameters, self.clip_norm, foreach=True)
        for optimizer in self.optimizers.values():
            self.scaler.step(optimizer)
        self.scaler.update()
        self._gradient_buffer.zero_gradients()


def build_training_engine(
    model: DetectionModel,
    solver_config: SolverConfig,
    runtime: Runtime,
    *,
    steps_per_epoch: int,
    seed: int,
    compile: bool = False,
) -> TrainingEngine:
    """Build the optimizers, scheduler and EMA that `solver_config` selects, and an engine around them.

    Args:
        model: It is modified in place: moved to the device, put in training mode, and frozen as `solver_config` says.
        solver_config: The `solver` group of the config.
        runtime: The device, the precision, and whether to use CUDA graphs. SyncBatchNorm rules them out.
        steps_per_epoch: The number of batches in an epoch.
        seed: The run's seed.
        compile: Whether the loss computation runs through torch.compile.
    """
    from xraydet.engine.cuda_graph_engine import CUDAGraphTrainingEngine  # it imports this module for its base class

    runtime = runtime.resolve_cuda_graphs(model)
    if uses_sync_batch_norm(solver_config):
        runtime = runtime._replace(cuda_graphs=False)
    model = runtime.move_to_device(model)
    ema = ModelEMA(model, solver_config.ema_decay, solver_config.ema_ramp)
    _configure_batch_norm(model.train(), solver_config, runtime)
    freeze_modules(model, solver_config.freeze)
    muon_dtype = torch.bfloat16 if runtime.precision == "bf16" else torch.float32
    optimizers = build_optimizers(model, solver_config, muon_dtype)
    scheduler = build_scheduler(optimizers.values(), solver_config, steps_per_epoch)
    options: dict[str, Any] = {"clip_norm": solver_config.clip_norm, "seed": seed, "compile": compile}
    if runtime.cuda_graphs:
        capture_update = get_optimizer_flag(solver_config, "capture_safe")
        return CUDAGraphTrainingEngine(
            model, optimizers, scheduler, ema, runtime, capture_update=capture_update, **options
        )
    return TrainingEngine(model, optimizers, scheduler, ema, runtime, **options)


def uses_sync_batch_norm(solver_config: SolverConfig) -> bool:
    """Return whether every BatchNorm layer runs collectives, which would split a graph or a compiled step."""
    return solver_config.batch_norm == "sync" and get_world_size() > 1


def _configure_batch_norm(model: nn.Module, solver_config: SolverConfig, runtime: Runtime) -> None:
    if uses_sync_batch_norm(solver_config):
        if not runtime.is_cuda:
            raise UserError("solver.batch_norm=sync needs GPUs. On CPUs, use solver.batch_norm=local.")
        nn.SyncBatchNorm.convert_sync_batchnorm(model)  # replaces the submodules in place
    elif solver_config.batch_norm == "frozen":
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.eval()
