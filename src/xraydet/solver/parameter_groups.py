"""Partitioning a model's trainable parameters by weight decay and learning rate."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from xraydet.config.solver import SolverConfig
from xraydet.modeling import DetectionModel
from xraydet.solver.freezing import get_named_module

ParameterGroup = dict[str, Any]

NORM_LAYERS = (
    nn.BatchNorm1d,
    nn.BatchNorm2d,
    nn.BatchNorm3d,
    nn.SyncBatchNorm,
    nn.InstanceNorm1d,
    nn.InstanceNorm2d,
    nn.InstanceNorm3d,
    nn.LayerNorm,
    nn.GroupNorm,
    nn.RMSNorm,
)
MIN_MATRIX_CHANNELS = 8
"""First and last layers and depthwise kernels have fewer input or output channels, and Muon does not suit them."""


def build_parameter_groups(
    model: DetectionModel, solver_config: SolverConfig, *, separate_matrices: bool = False
) -> list[ParameterGroup]:
    """Partition the trainable parameters of `model` into groups with `params`, `name`, `lr` and `weight_decay`.

    The first three groups are `weights`, `gains` (of normalization layers) and `biases`, even if they are empty. Gains
    and biases have no weight decay. A module in `lr_multipliers` has its own groups, such as `backbone/weights`.

    Args:
        model: The model to train.
        solver_config: Gives the learning rates and the weight decay.
        separate_matrices: Whether hidden layers' matrices and kernels go into groups of the kind `matrices`.
    """
    multipliers = solver_config.lr_multipliers
    multiplier_names = _map_parameters_to_modules(model, multipliers)
    class_parameter_names = set(model.get_class_parameter_names())
    parameters_by_key: dict[tuple[str, str], list[Tensor]] = {("", kind): [] for kind in ("weights", "gains", "biases")}
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        owner_name, _, attribute_name = name.rpartition(".")
        if "bias" in attribute_name:
            kind = "biases"
        elif isinstance(model.get_submodule(owner_name), NORM_LAYERS):
            kind = "gains"
        elif separate_matrices and _is_large_matrix(parameter) and name not in class_parameter_names:
            kind = "matrices"
        else:
            kind = "weights"
        parameters_by_key.setdefault((multiplier_names.get(parameter, ""), kind), []).append(parameter)

    weight_decay = _compute_effective_weight_decay(solver_config)
    return [
        {
            "params": parameters,
            "name": f"{module_name}/{kind}" if module_name else kind,
            "lr": solver_config.lr * multipliers.get(module_name, 1),
            "weight_decay": 0.0 if kind in ("gains", "biases") else weight_decay,
        }
        for (module_name, kind), parameters in parameters_by_key.items()
    ]


def get_group_kind(group: ParameterGroup) -> str:
    """Return "weights", "gains", "biases" or "matrices" for a group from `build_parameter_groups`."""
    return group["name"].rpartition("/")[2]


def _map_parameters_to_modules(model: nn.Module, module_names: Iterable[str]) -> dict[Tensor, str]:
    """Map each parameter of the named modules to the most specific of `module_names` that contains it."""
    return {
        parameter: name
        for name in sorted(module_names, key=lambda name: (name.count("."), name))
        for parameter in get_named_module(model, name, "solver.lr_multipliers").parameters()
    }


def _is_large_matrix(parameter: Tensor) -> bool:
    return parameter.dim() in (2, 4) and min(parameter.shape[:2]) >= MIN_MATRIX_CHANNELS


def _compute_effective_weight_decay(solver_config: SolverConfig) -> float:
    """Return the weight decay for the number of images in one update, which may differ from `nominal_batch_size`."""
    effective_batch_size = solver_config.batch_size * round(solver_config.accumulation_ratio)
    nominal_batch_size = solver_config.nominal_batch_size or solver_config.batch_size
    return solver_config.weight_decay * effective_batch_size / nominal_batch_size
