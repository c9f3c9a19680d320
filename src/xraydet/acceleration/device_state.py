"""Saving, restoring and comparing what a call changes on a GPU."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


class DeviceStateSnapshot:
    """Copies of `tensors`, and of the state of the random generator of `device`."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self._tensors = tensors
        self._device = device
        self._copies = [tensor.detach().clone() for tensor in tensors]
        self._rng_state = torch.cuda.get_rng_state(device)

    @torch.no_grad()
    def restore(self) -> None:
        """Undo all changes since the snapshot."""
        for tensor, copy in self._find_changed_tensors():
            tensor.copy_(copy)
        torch.cuda.set_rng_state(self._rng_state, self._device)

    def compute_max_error(self) -> float:
        """Return the largest relative error of a tensor against its copy."""
        return compute_max_relative_error(self._find_changed_tensors())

    def _find_changed_tensors(self) -> list[tuple[Tensor, Tensor]]:
        pairs = zip(self._tensors, self._copies, strict=True)
        return [(tensor, copy) for tensor, copy in pairs if not torch.equal(tensor, copy)]


@torch.no_grad()
def compute_max_relative_error(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """Return the largest `|actual - expected| / |expected|` of (actual, expected) pairs, in the L2 norm, or 0.

    Expected elements that are not finite are ignored, since fp16 gradients overflow until the loss scale has adapted.
    """
    errors = [0.0]
    for actual, expected in pairs:
        is_finite = expected.isfinite()
        difference = torch.where(is_finite, actual.double() - expected.double(), 0).norm()
        magnitude = torch.where(is_finite, expected.double(), 0).norm().clamp(min=1e-12)
        errors.append(float((difference / magnitude).nan_to_num(torch.inf, torch.inf)))
    return max(errors)
