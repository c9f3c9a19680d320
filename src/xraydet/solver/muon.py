"""Muon (Jordan et al., 2024): orthogonalized momentum, so that all singular directions get updates of similar size."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
ADAMW_UPDATE_RMS = 0.2
"""Updates are scaled to AdamW's typical RMS, so that both can share `lr` and `weight_decay` (Liu et al., 2025)."""
MIN_GRAM_ASPECT_RATIO = 2
"""From this ratio of sides, iterating on the Gram matrix takes fewer operations. It is unstable in bf16 and TF32."""
SIZE_CLASS_LIMITS = (64, 256, 1024, 4096)
"""On a GPU, matrices are padded into one batch if their short sides, and their long sides, are in the same class."""


class Muon(torch.optim.Optimizer):
    """Muon with Nesterov momentum and decoupled weight decay.

    Unlike torch.optim.Muon, it takes convolution kernels, and orthogonalizes matrices of one shape as a batch.

    Args:
        param_groups: Groups of matrices [out, in] and channels-last kernels [out, in, H, W].
        lr: The default learning rate. A group's `lr` may be a 0-d tensor.
        momentum: The default momentum.
        weight_decay: The default weight decay.
        newton_schulz_steps: The number of iterations of the orthogonalization.

    Attributes:
        compute_dtype: The dtype of the orthogonalization.
    """

    # With this private flag, GradScaler sets `self.found_inf` instead of reading it, which would synchronize CUDA.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        param_groups: Iterable[dict[str, Any]],
        lr: float,
        momentum: float,
        weight_decay: float = 0.0,
        newton_schulz_steps: int = NEWTON_SCHULZ_STEPS,
    ) -> None:
        super().__init__(param_groups, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self.newton_schulz_steps = newton_schulz_steps
        self.compute_dtype = torch.float32
        self._batches_by_group = [_group_by_matrix_shape(group["params"]) for group in self.param_groups]
        for batches in self._batches_by_group:
            for shape, batch in batches.items():
                self.state[batch[0]]["momenta"] = batch[0].new_zeros(len(batch), *shape)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update the parameters, unless a GradScaler has found a gradient that is not finite."""
        found_inf = getattr(self, "found_inf", None)
        is_finite = None if found_inf is None else found_inf == 0
        for group, batches in zip(self.param_groups, self._batches_by_group, strict=True):
            self._update_group(group, batches, is_finite)

    def _update_group(
        self, group: dict[str, Any], batches: dict[torch.Size, list[Tensor]], is_finite: Tensor | None
    ) -> None:
        lr = group["lr"] if is_finite is None else group["lr"] * is_finite
        nesterov_momenta = []
        for batch in batches.values():
            gradients = torch.stack([_view_as_matrix(_get_gradient(parameter)) for parameter in batch])
            momenta = self.state[batch[0]]["momenta"]
            if is_finite is not None:  # after an overflow, this leaves the momenta unchanged
                gradients = torch.where(is_finite, gradients, momenta)
            momenta.lerp_(gradients, 1 - group["momentum"])
            nesterov_momenta.append(gradients.lerp_(momenta, group["momentum"]))
        options = (self.compute_dtype, self.newton_schulz_steps)
        if nesterov_momenta[0].is_cuda:
            directions = orthogonalize_padded_batches(nesterov_momenta, *options)
        else:
            directions = [orthogonalize_matrices(batch_momenta, *options) for batch_momenta in nesterov_momenta]
        step_size = lr * ADAMW_UPDATE_RMS
        matrices: list[Tensor] = []
        updates: list[Tensor] = []
        for (shape, batch), batch_directions in zip(batches.items(), directions, strict=True):
            batch_directions.mul_(step_size * max(shape) ** 0.5)
            for parameter, update in zip(batch, batch_directions.unbind(), strict=True):
                if parameter.requires_grad:  # a callback may have frozen it
                    matrices.append(_view_as_matrix(parameter))
                    updates.append(update)
        if not matrices:
            return
        # No public function updates a list of tensors in one kernel.
        torch._foreach_mul_(matrices, 1 - lr * group["weight_decay"])
        torch._foreach_sub_(matrices, updates)


def orthogonalize_matrices(matrices: Tensor, compute_dtype: torch.dtype, steps: int = NEWTON_SCHULZ_STEPS) -> Tensor:
    """Orthogonalize matrices approximately, by Newton-Schulz iteration.

    Args:
        matrices: [B, M, N].
        compute_dtype: The dtype of the iteration.
        steps: The number of iterations.

    Returns:
        [B, M, N] with the dtype and singular vectors of `matrices`. After 5 steps, singular values are 0.7 to 1.2.
    """
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)).to(compute_dtype)
    if is_tall:  # for the smaller of the two Gram matrices
        x = x.mT
    if x.is_cpu and compute_dtype == torch.float32 and x.shape[2] >= MIN_GRAM_ASPECT_RATIO * x.shape[1]:
        x = _compute_inverse_root(x @ x.mT, steps) @ x
    else:
        for _ in range(steps):
            x = _apply_step(_compute_polynomial(x @ x.mT), x)
    if is_tall:
        x = x.mT
    return x.to(matrices.dtype).contiguous()


def _compute_polynomial(gram: Tensor) -> Tensor:
    _, b, c = NEWTON_SCHULZ_COEFFICIENTS
    return torch.baddbmm(gram, gram, gram, beta=b, alpha=c)


def _apply_step(polynomial: Tensor, x: Tensor) -> Tensor:
    return torch.baddbmm(x, polynomial, x, beta=NEWTON_SCHULZ_COEFFICIENTS[0])


def _compute_inverse_root(gram: Tensor, steps: int) -> Tensor:
    """Return the matrices [B, M, M] by which `steps` Newton-Schulz steps multiply x, for `gram` = x @ x.mT."""
    polynomial = _compute_polynomial(gram)
    product = polynomial + NEWTON_SCHULZ_COEFFICIENTS[0] * torch.eye(gram.shape[1], device=gram.device)
    for _ in range(steps - 1):
        gram = _apply_step(polynomial, _apply_step(polynomial, gram).mT)
        polynomial = _compute_polynomial(gram)
        product = _apply_step(polynomial, product)
    return product


def orthogonalize_padded_batches(batches: Sequence[Tensor], compute_dtype: torch.dtype, steps: int) -> list[Tensor]:
    """Return `orthogonalize_matrices` of each of `batches` [B, M, N], with a fraction of the kernel launches.

    Batches of similar shapes are padded with zeros and joined. That changes neither singular values nor vectors.
    """
    results = [torch.empty_like(batch) for batch in batches]
    size_classes = defaultdict(list)
    for batch, result in zip(batches, results, strict=True):
        wide_views = (batch.mT, result.mT) if batch.shape[1] > batch.shape[2] else (batch, result)
        size_classes[tuple(bisect_left(SIZE_CLASS_LIMITS, side) for side in wide_views[0].shape[1:])].append(wide_views)
    for members in size_classes.values():
        counts, heights, widths = zip(*(source.shape for source, _ in members), strict=True)
        padded = batches[0].new_zeros(sum(counts), max(heights), max(widths))
        for (source, _), chunk in zip(members, padded.split(counts), strict=True):
            chunk[:, : source.shape[1], : source.shape[2]] = source
        orthogonalized = orthogonalize_matrices(padded, compute_dtype, steps)
        for (_, result), chunk in zip(members, orthogonalized.split(counts), strict=True):
            result.copy_(chunk[:, : result.shape[1], : result.shape[2]])
    return results


def _group_by_matrix_shape(parameters: list[Tensor]) -> dict[torch.Size, list[Tensor]]:
    batches = defaultdict(list)
    for parameter in parameters:
        batches[_view_as_matrix(parameter).shape].append(parameter)
    return batches


def _get_gradient(parameter: Tensor) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


def _view_as_matrix(weight: Tensor) -> Tensor:
    """Return a view with one row per output channel. A kernel must be channels-last."""
    return weight.movedim(1, -1).view(len(weight), -1)
