"""Recomputing BatchNorm's running statistics early in a run.

They start at a variance of 1, which can be a thousand times the true one, and then lag behind weights that change
quickly. At the papers' momentum of 0.03 that lasts for about 300 steps, in which a model detects little in eval mode.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from xraydet.modeling import DetectionModel

MAX_INITIAL_WEIGHT = 1e-4
"""Running statistics are stale while their initial values have a greater weight in them."""
STATISTICS_BATCH_COUNT = 8


def find_stale_batch_norms(model: nn.Module) -> list[str]:
    """Return the names of the layers of `model` that are in training mode and have stale running statistics."""
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm)
        and module.training
        and module.momentum
        and module.num_batches_tracked is not None
        and (1 - module.momentum) ** int(module.num_batches_tracked) > MAX_INITIAL_WEIGHT
    ]


@torch.no_grad()
def recompute_statistics(model: DetectionModel, layer_names: Sequence[str], batches: Iterable[Tensor]) -> None:
    """Set the running statistics of the named layers to their mean over `batches`. `model` is in eval mode."""
    layers = [layer for layer in map(model.get_submodule, layer_names) if isinstance(layer, nn.BatchNorm2d)]
    momenta = [layer.momentum for layer in layers]
    try:
        for batch_count, images in enumerate(batches, 1):
            for layer in layers:
                layer.train().momentum = 1 / batch_count
            model.predict_boxes(images)
    finally:
        for layer, momentum in zip(layers, momenta, strict=True):
            layer.eval().momentum = momentum
