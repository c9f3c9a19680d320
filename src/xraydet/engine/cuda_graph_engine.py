"""The training step, replayed from CUDA graphs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from xraydet.acceleration.cuda_graphs import CUDAGraphRunner
from xraydet.distributed import get_world_size
from xraydet.engine.training_engine import LossTerms, TrainingEngine
from xraydet.structures import Targets


class CUDAGraphTrainingEngine(TrainingEngine):
    """An engine with graphs for the forward and backward pass, and another for the update.

    All collectives run between graphs, so ranks may capture, replay or fall back at different steps.

    Args:
        *args: As for `TrainingEngine`.
        capture_update: Whether the optimizers are safe to capture. If not, every update runs eagerly.
        compile: As for `TrainingEngine`.
        **kwargs: As for `TrainingEngine`.
    """

    def __init__(self, *args: Any, capture_update: bool, compile: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, compile=compile, **kwargs)
        device = self.runtime.device
        self._needs_static_shapes = True
        self._backward_runner = CUDAGraphRunner(
            partial(self._run_forward_backward, self.model.compute_losses),
            device,
            compiled_function=partial(self._run_forward_backward, self._compute_losses) if compile else None,
            model=self.model,
            # `capture_safe` does not rule out a collective, which would be captured.
            verify=not self.model.is_capture_safe or get_world_size() > 1,
            mutated_tensors=self._gradient_buffer.flat_tensors,
            release_on_eager_call=True,
        )
        self._update_runner = (
            CUDAGraphRunner(self._update_from_tensor, device, verify=False) if capture_update else None
        )
        self._weight_buffers = [parameter.detach() for parameter in self._trainable_parameters]

    def release_graph_memory(self) -> None:
        self._backward_runner.release_memory()

    def _accumulate_gradients(self, images: Tensor, targets: Targets) -> LossTerms:
        return self._backward_runner(images, targets)

    def _run_update(self, ema_weight: float) -> None:
        if self._update_runner is None:
            super()._run_update(ema_weight)
            self._restore_weight_addresses()
            return
        scalars = torch.tensor([ema_weight, *(group["lr"] for group in self.param_groups)], dtype=torch.float32)
        self._update_runner(scalars, self._hash_update_constants())

    def _hash_update_constants(self) -> int:
        """Hash what the update's graph fixes. While that varies, as SGD's momentum does at first, updates are eager."""
        hyperparameters = [
            value
            for group in self.param_groups
            for key, value in group.items()
            if key not in ("params", "lr") and not isinstance(value, Tensor)
        ]
        addresses = tuple((tensor.data_ptr(), tensor.requires_grad) for tensor in self.ema.get_source_tensors())
        return hash((repr(hyperparameters), self.clip_norm, addresses))

    def _update_from_tensor(self, scalars: Tensor, _constants_hash: int) -> None:
        """Run an update with the EMA weight and each group's rate in `scalars`, where a replay can change them."""
        ema_weight, *rates = scalars.unbind()
        groups = self.param_groups
        eager_options = [{"lr": group["lr"], "capturable": group.get("capturable", False)} for group in groups]
        is_capturing = torch.cuda.is_current_stream_capturing()
        for group, rate in zip(groups, rates, strict=True):
            group.update(lr=rate, capturable=is_capturing)
        try:
            self._step_optimizers()
            self.ema.update_weights(ema_weight)
        finally:
            for group, options in zip(groups, eager_options, strict=True):
                group.update(options)

    @torch.no_grad()
    def _restore_weight_addresses(self) -> None:
        """Undo assignments to `parameter.data` by an optimizer, each of which would discard the graphs."""
        for parameter, weight in zip(self._trainable_parameters, self._weight_buffers, strict=True):
            if parameter.data_ptr() != weight.data_ptr():
                parameter.data = weight.copy_(parameter)
