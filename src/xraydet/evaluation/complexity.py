"""Parameter and FLOP counts of a model, for each stage and in total.

A stage is a direct child of the model, such as `backbone`.
"""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from xraydet.layers.copying import copy_module


def count_parameters(model: nn.Module) -> dict[str, int]:
    """Return the parameter count of each stage by name, and of the whole model as `total`."""
    modules = _get_stages(model) | {"total": model}
    return {name: sum(parameter.numel() for parameter in module.parameters()) for name, module in modules.items()}


@torch.inference_mode(False)  # which would keep operators such as `linear` from decomposing into counted ones
def count_gflops(model: nn.Module, image_size: tuple[int, int]) -> dict[str, float]:
    """Count the GFLOPs of a forward pass on one image: twice the multiply-adds of convolutions and matrix products.

    Args:
        model: A model that takes uint8 images [B, 3, H, W]. It is copied to the CPU, and not modified.
        image_size: Height and width in pixels.

    Returns:
        The count of each stage by name, and of the whole model as `total`.
    """
    model = copy_module(model).cpu().eval().requires_grad_(False)
    counter = _FlopCounter()
    stages = _get_stages(model)
    for name, stage in stages.items():
        # A container such as nn.ModuleDict is never called, and a stage's children may be called without it.
        for module in stage.modules():
            module.register_forward_pre_hook(partial(counter.enter_stage, name))
            module.register_forward_hook(counter.exit_stage)
    # The counter cannot see the products inside fused attention kernels. The math backend disables those of
    # scaled_dot_product_attention, and requiring gradients disables the fast path of nn.MultiheadAttention.
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention):
            module.requires_grad_()
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), counter:
        model(torch.zeros(1, 3, *image_size, dtype=torch.uint8))
    return {name: counter.flops[name] / 1e9 for name in stages} | {"total": counter.flops.total() / 1e9}


class _FlopCounter(TorchDispatchMode):
    """Applies PyTorch's FLOP formulas. Unlike `FlopCounterMode`, it computes no convolution and loads no compiler.

    Attributes:
        flops: The count of each stage by name. That of operations outside of all stages is under None.
    """

    def __init__(self) -> None:
        from torch.utils.flop_counter import flop_registry  # slow to import, and `predict` does not need it

        super().__init__()
        self.flops: Counter[str | None] = Counter()
        self._formulas = flop_registry
        self._stage_stack: list[str | None] = [None]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """By default a mode is hidden from torch.compile by a decorator, which takes seconds to import the compiler."""
        return False

    def enter_stage(self, name: str, *_hook_arguments: object) -> None:
        self._stage_stack.append(name)

    def exit_stage(self, *_hook_arguments: object) -> None:
        self._stage_stack.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = _skip_convolution(*args) if func is torch.ops.aten.convolution.default else func(*args, **kwargs)
        if formula := self._formulas.get(func.overloadpacket):
            self.flops[self._stage_stack[-1]] += formula(*args, **kwargs, out_val=output)
        return output


def _skip_convolution(x: Tensor, *arguments: Any) -> Tensor:
    """Return ones in the shape of a convolution's output. An empty batch gives that shape without arithmetic."""
    empty_output = torch.ops.aten.convolution(x[:0], *arguments)
    return empty_output.new_ones(len(x), *empty_output.shape[1:])


def _get_stages(model: nn.Module) -> dict[str, nn.Module]:
    """Return the direct children by name, except for empty containers."""
    return {
        name: child
        for name, child in model.named_children()
        if not isinstance(child, nn.ModuleDict | nn.ModuleList) or len(child) > 0
    }
