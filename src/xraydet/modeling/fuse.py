"""Reparameterization for inference: folding BatchNorm into convolutions, and merging parallel branches."""

from collections.abc import Callable

import torch
from torch import nn

from xraydet.layers.copying import copy_module


@torch.no_grad()
def fuse_model[Model: nn.Module](model: Model) -> Model:
    """Return a copy in eval mode, in which each module with a `fused()` method is replaced by that method's result."""
    fused_model = copy_module(model).eval()
    replace_modules(fused_model, _fuse_module)
    return fused_model.eval()


def replace_modules(parent: nn.Module, get_replacement: Callable[[nn.Module], nn.Module | None]) -> None:
    """Replace the descendants of `parent` in place. A module for which `get_replacement` gives None is searched."""
    for name, child in parent.named_children():
        replacement = get_replacement(child)
        if replacement is None:
            replace_modules(child, get_replacement)
        else:
            setattr(parent, name, replacement)


def _fuse_module(module: nn.Module) -> nn.Module | None:
    build_fused = getattr(module, "fused", None)
    return build_fused() if callable(build_fused) else None
