"""CPU inference through oneDNN's fused kernels, which torch.compile would also select, without compiling.

Weights are reordered for the kernel once and not at every call, and the activation is applied inside the convolution.
"""

from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from xraydet.modeling.fuse import replace_modules

ACTIVATION_NAMES: dict[type[nn.Module], str] = {nn.SiLU: "swish", nn.ReLU: "relu", nn.Identity: "none"}
TYPICAL_FEATURE_SIDE = 40


def is_prepacking_faster() -> bool:
    """Return whether this CPU has AVX2 or AVX-512, for which the prepacked kernels are known to be faster."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@torch.no_grad()
def prepack_weights(fused_model: nn.Module) -> None:
    """Replace the convolutions and linear layers of a fused float32 model on the CPU, in place."""
    replace_modules(fused_model, _prepack_module)


class PrepackedLayer(nn.Module):
    """Exposes the attributes of the `layer` that it replaces, since the parent module may read them."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.__dict__["original_layer"] = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("original_layer"), name)


class PrepackedConv(PrepackedLayer):
    """`conv`, followed by the oneDNN activation `activation_name`.

    oneDNN selects a weight layout for each input shape and thread count, and converts any other layout at every call,
    which can take longer than the convolution. So the weight is packed on first use, once for each distinct layout.
    """

    def __init__(self, conv: nn.Conv2d, activation_name: str) -> None:
        super().__init__(conv)
        self.activation_name = activation_name
        self.plain_weight = conv.weight.data
        self.plain_bias = None if conv.bias is None else conv.bias.data
        self.geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self.weights_by_input: dict[tuple[torch.Size, int], Tensor] = {}
        self.weights_by_layout: dict[bytes, Tensor] = {}

    def forward(self, x: Tensor) -> Tensor:
        key = (x.shape, torch.get_num_threads())
        if key not in self.weights_by_input:
            self.weights_by_input[key] = self._pack_weight(x.shape)
        return torch.ops.mkldnn._convolution_pointwise(
            x, self.weights_by_input[key], self.plain_bias, *self.geometry, self.activation_name, [], ""
        )

    def _pack_weight(self, input_shape: torch.Size) -> Tensor:
        weight = torch.ops.mkldnn._reorder_convolution_weight(self.plain_weight, *self.geometry, input_shape)
        layout = torch.ops.mkldnn._get_mkldnn_serialized_md(weight).numpy().tobytes()
        return self.weights_by_layout.setdefault(layout, weight)


class PrepackedLinear(PrepackedLayer):
    """`linear`, with reordered weights."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear)
        self.plain_bias = None if linear.bias is None else linear.bias.data
        self.packed_weight = torch.ops.mkldnn._reorder_linear_weight(linear.weight.data, TYPICAL_FEATURE_SIDE**2)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed_weight, self.plain_bias, "none", [], "")


def _prepack_module(module: Any) -> nn.Module | None:
    if type(module) is nn.Sequential and len(module) == 2:
        conv, activation = module
        if _is_plain_conv(conv) and type(activation) in ACTIVATION_NAMES:
            return PrepackedConv(conv, ACTIVATION_NAMES[type(activation)])
    if _is_plain_conv(module):
        return PrepackedConv(module, "none")
    return PrepackedLinear(module) if type(module) is nn.Linear else None


def _is_plain_conv(module: nn.Module) -> TypeGuard[nn.Conv2d]:
    return type(module) is nn.Conv2d and module.padding_mode == "zeros" and not isinstance(module.padding, str)
