"""Deep copies of modules, which loading a model and every validation need."""

from collections import OrderedDict
from copy import deepcopy

from torch import nn


def copy_module[Module: nn.Module](module: Module) -> Module:
    """Return `deepcopy(module)`, in a fraction of the time.

    `deepcopy` spends most of its time on the dozen empty hook registries of each submodule, so those are created here.
    """
    memo = {
        id(value): type(value)()
        for submodule in module.modules()
        for value in vars(submodule).values()
        if type(value) in (OrderedDict, set) and not value
    }
    return deepcopy(module, memo)
