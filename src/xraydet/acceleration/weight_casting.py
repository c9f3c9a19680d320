"""Casting weights to half precision once, instead of at every call under autocast."""

import torch
from torch import nn

from xraydet.acceleration.inference_model import InferenceModel
from xraydet.acceleration.runtime import DTYPES, Runtime


@torch.no_grad()
def cast_autocast_weights(model: InferenceModel, runtime: Runtime) -> None:
    """Cast to `runtime.precision`, in place, the layers of `model` that a trial run calls with autocast enabled."""
    autocast_layers: set[nn.Module] = set()

    def record_autocast_layer(layer: nn.Module, _inputs: object) -> None:
        if torch.is_autocast_enabled(runtime.device.type):
            autocast_layers.add(layer)

    hooks = [
        layer.register_forward_pre_hook(record_autocast_layer)
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d | nn.Linear | nn.MultiheadAttention)
    ]
    side = 2 * model.model.stride
    with runtime.autocast():
        model(torch.zeros(1, 3, side, side, dtype=torch.uint8, device=runtime.device))
    for hook in hooks:
        hook.remove()
    for layer in autocast_layers:
        layer.to(DTYPES[runtime.precision])
