"""The exponential moving average (EMA) of a model, which is what is validated and stored."""

import math

import torch
from torch import Tensor, nn

from xraydet.layers.copying import copy_module
from xraydet.modeling import DetectionModel


class ModelEMA:
    """Averages the floating-point parameters and buffers of a model.

    Args:
        source: The model that is trained, already on its device.
        decay: The limit that the decay approaches.
        ramp_updates: The time constant of that approach, in updates.

    Attributes:
        model: A copy of `source` in eval mode, with the averaged weights.
        update_count: The number of updates so far.
    """

    def __init__(self, source: DetectionModel, decay: float, ramp_updates: float) -> None:
        self.model = copy_module(source).eval().requires_grad_(False)
        self.decay = decay
        self.ramp_updates = ramp_updates
        self.update_count = 0
        self._averaged_tensors = get_float_tensors(self.model)
        # The parameters themselves, not detached views, since an optimizer may assign `parameter.data`.
        source_state = source.state_dict(keep_vars=True)
        self._source_tensors = [tensor for tensor in source_state.values() if tensor.is_floating_point()]
        self._buffer_owners = {
            buffer: (module, name)
            for module in source.modules()
            for name, buffer in module.named_buffers(recurse=False)
        }

    def get_source_tensors(self) -> list[Tensor]:
        """Return the tensors that are averaged. Buffers are looked up by name, since a module may assign new ones."""
        owners = self._buffer_owners
        return [getattr(*owners[tensor]) if tensor in owners else tensor for tensor in self._source_tensors]

    def advance_decay(self) -> float:
        """Count one update, and return its `lerp_weight`: 1 minus the current decay."""
        self.update_count += 1
        return 1 - self.decay * (1 - math.exp(-self.update_count / self.ramp_updates))

    @torch.no_grad()
    def update_weights(self, lerp_weight: float | Tensor) -> None:
        """Move the average towards the source by the fraction `lerp_weight`. Under a CUDA graph it is a 0-d tensor."""
        source_tensors = self.get_source_tensors()
        # No public function updates a list of tensors in one kernel, and _foreach_lerp_ takes no 0-d tensor.
        if isinstance(lerp_weight, Tensor):
            differences = torch._foreach_sub(source_tensors, self._averaged_tensors)
            torch._foreach_mul_(differences, lerp_weight)
            torch._foreach_add_(self._averaged_tensors, differences)
        else:
            torch._foreach_lerp_(self._averaged_tensors, source_tensors, lerp_weight)


def get_float_tensors(model: nn.Module) -> list[Tensor]:
    """Return detached views of the floating-point parameters and persistent buffers of `model`."""
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
