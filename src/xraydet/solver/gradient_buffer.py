"""Gradients in flat tensors, whose addresses a CUDA graph can rely on, and which one all-reduce averages."""

from collections.abc import Sequence

import torch
from torch import Tensor

from xraydet.distributed import average_across_ranks

ALIGNMENT = 16
"""Each gradient starts at a multiple of this many elements, which vectorized kernels need."""


class GradientBuffer:
    """Accumulates the gradients of `parameters`. That of a parameter which the loss does not use is zero.

    Attributes:
        flat_tensors: One tensor for each dtype of the parameters.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.flat_tensors: list[Tensor] = []
        self._gradients: dict[Tensor, Tensor] = {}
        for dtype in dict.fromkeys(parameter.dtype for parameter in parameters):
            group = [parameter for parameter in parameters if parameter.dtype == dtype]
            lengths = [parameter.numel() + -parameter.numel() % ALIGNMENT for parameter in group]
            self.flat_tensors.append(group[0].new_zeros(sum(lengths)))
            for parameter, chunk in zip(group, self.flat_tensors[-1].split(lengths), strict=True):
                dense_strides = torch.empty_like(parameter).stride()
                self._gradients[parameter] = chunk.as_strided(parameter.shape, dense_strides)

    def accumulate_gradients(self, loss: Tensor) -> None:
        """Run the backward pass of `loss`, and add its gradients."""
        for parameter in self._gradients:
            parameter.grad = None  # otherwise autograd would launch one addition for each parameter
        loss.backward()
        used_gradients = [(total, key.grad) for key, total in self._gradients.items() if key.grad is not None]
        if used_gradients:
            torch._foreach_add_(*zip(*used_gradients, strict=True))
        self.attach_gradients()

    def attach_gradients(self) -> None:
        """Set each parameter's `grad` to its accumulated gradient, or to None if it has been frozen meanwhile."""
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient if parameter.requires_grad else None

    def average_gradients(self) -> None:
        """Replace the gradients by their mean over the ranks. Every rank must call it."""
        for tensor in self.flat_tensors:
            average_across_ranks(tensor)

    def zero_gradients(self) -> None:
        for tensor in self.flat_tensors:
            tensor.zero_()
