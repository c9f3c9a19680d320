"""Selecting a model's modules by name, and freezing them."""

from collections.abc import Sequence

from torch import nn

from xraydet.errors import UserError, format_suggestions


def get_named_module(model: nn.Module, name: str, option: str) -> nn.Module:
    """Return the submodule of `model` with the dotted `name`.

    Raises:
        UserError: If there is none. The message names the config `option`, and lists the modules at that level.
    """
    module = model
    prefix = ""
    for part in name.split("."):
        try:
            module = module.get_submodule(part or ".")  # "" would select the module itself
        except AttributeError:
            child_names = [prefix + child_name for child_name, _ in module.named_children()]
            suggestions = format_suggestions(prefix + part, child_names)
            raise UserError(f"{option} names '{name}', which is not a module of the model. {suggestions}") from None
        prefix += f"{part}."
    return module


def freeze_modules(model: nn.Module, names: Sequence[str]) -> None:
    """Stop training the parameters and running statistics of the submodules with the dotted `names`.

    Only their normalization layers are put in eval mode, and a later `model.train()` undoes that.

    Raises:
        UserError: If a name is unknown, or no trainable parameter remains.
    """
    frozen_modules = [get_named_module(model, name, "solver.freeze") for name in names]
    for frozen_module in frozen_modules:
        frozen_module.requires_grad_(False)
        for module in frozen_module.modules():
            if getattr(module, "track_running_stats", False):
                module.eval()
    if names and not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(
            f"solver.freeze=[{','.join(names)}] freezes every parameter of the model. Remove a module from the list."
        )
