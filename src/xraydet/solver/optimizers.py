"""The built-in optimizers, and building the one that `solver.optimizer` selects.

A factory in `OPTIMIZERS` is called as `factory(param_groups, solver_config, **options)`. It returns an optimizer, or
several by their keys in a checkpoint. It may be registered with these declarations:

- `capture_safe=True`: `step()` can be recorded in a CUDA graph, with a 0-d tensor as each group's `lr`.
- `separate_matrices=True`: see `build_parameter_groups`.
- `sgd_warmup=True`: see `WarmupScheduler`.
"""

from collections.abc import Iterable, Mapping

import torch
from pydantic import PositiveFloat, PositiveInt
from torch.optim import Optimizer

from xraydet.config.base import ProperFraction
from xraydet.config.solver import SolverConfig
from xraydet.errors import UserError
from xraydet.modeling import DetectionModel
from xraydet.registry import OPTIMIZERS
from xraydet.solver.muon import NEWTON_SCHULZ_STEPS, Muon
from xraydet.solver.parameter_groups import ParameterGroup, build_parameter_groups, get_group_kind

MAIN_OPTIMIZER_KEY = "optimizer"


@OPTIMIZERS.register("sgd", capture_safe=True, sgd_warmup=True)
def build_sgd(param_groups: list[ParameterGroup], solver_config: SolverConfig, *, nesterov: bool = True) -> Optimizer:
    """Build fused SGD with `solver.momentum`."""
    sgd = torch.optim.SGD(param_groups, solver_config.lr, solver_config.momentum, nesterov=nesterov, fused=True)
    # Fused SGD would keep uninitialized momentum buffers if the loss scaler skipped its first step.
    for group in param_groups:
        for parameter in group["params"]:
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return sgd


@OPTIMIZERS.register("adamw", capture_safe=True)
def build_adamw(
    param_groups: list[ParameterGroup],
    solver_config: SolverConfig,
    *,
    beta2: ProperFraction = 0.999,
    eps: PositiveFloat = 1e-8,
) -> Optimizer:
    """Build fused AdamW, with `solver.momentum` as its first beta."""
    return torch.optim.AdamW(param_groups, solver_config.lr, (solver_config.momentum, beta2), eps, fused=True)


@OPTIMIZERS.register("muon", capture_safe=True, separate_matrices=True)
def build_muon(
    param_groups: list[ParameterGroup],
    solver_config: SolverConfig,
    *,
    newton_schulz_steps: PositiveInt = NEWTON_SCHULZ_STEPS,
) -> dict[str, Optimizer]:
    """Build Muon for the `matrices` groups, and AdamW for the others."""
    matrix_groups = [group for group in param_groups if get_group_kind(group) == "matrices"]
    other_groups = [group for group in param_groups if get_group_kind(group) != "matrices"]
    optimizers = {MAIN_OPTIMIZER_KEY: build_adamw(other_groups, solver_config)}
    if matrix_groups:
        optimizers["muon"] = Muon(
            matrix_groups, solver_config.lr, solver_config.momentum, newton_schulz_steps=newton_schulz_steps
        )
    return optimizers


def build_optimizers(
    model: DetectionModel, solver_config: SolverConfig, muon_dtype: torch.dtype = torch.float32
) -> dict[str, Optimizer]:
    """Build `solver_config.optimizer` for the trainable parameters of `model`.

    Args:
        model: The model, on its device and with its modules already frozen.
        solver_config: Selects the optimizer, and is passed to its factory.
        muon_dtype: The dtype of Muon's orthogonalization.

    Returns:
        The optimizers by their keys in a checkpoint. Each parameter group has a unique `name`.

    Raises:
        UserError: If the spec is invalid, or the factory's result does not optimize every trainable parameter.
    """
    spec = OPTIMIZERS.resolve_spec(solver_config.optimizer)
    separate_matrices = get_optimizer_flag(solver_config, "separate_matrices")
    param_groups = build_parameter_groups(model, solver_config, separate_matrices=separate_matrices)
    result = OPTIMIZERS.build(spec, param_groups, solver_config)
    optimizers = dict(result) if isinstance(result, Mapping) else {MAIN_OPTIMIZER_KEY: result}
    for optimizer in optimizers.values():
        if not isinstance(optimizer, Optimizer):
            raise UserError(
                f"The optimizer '{spec['name']}' must return a torch.optim.Optimizer, not {type(optimizer).__name__}."
            )
        if isinstance(optimizer, Muon):
            optimizer.compute_dtype = muon_dtype
    built_groups = get_param_groups(optimizers.values())
    _check_groups(built_groups, model, solver_config, spec["name"])
    _assign_unique_names(built_groups)
    return optimizers


def get_optimizer_flag(solver_config: SolverConfig, flag: str) -> bool:
    """Return whether `solver_config.optimizer` was registered with `flag=True`."""
    return bool(OPTIMIZERS.collect_metadata(solver_config.optimizer)[0].get(flag))


def get_param_groups(optimizers: Iterable[Optimizer]) -> list[ParameterGroup]:
    """Return the groups of all `optimizers`. Do not keep them: `Optimizer.load_state_dict` replaces the dicts."""
    return [group for optimizer in optimizers for group in optimizer.param_groups]


def _check_groups(
    param_groups: list[ParameterGroup], model: DetectionModel, solver_config: SolverConfig, optimizer_name: str
) -> None:
    # The gradient of an omitted parameter would be neither unscaled nor zeroed, and would distort the clipping.
    optimized_parameters = {parameter for group in param_groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter not in optimized_parameters:
            raise UserError(
                f"The optimizer '{optimizer_name}' omits the trainable parameter {name}. "
                "Pass it all parameter groups, and exclude modules with solver.freeze."
            )
    if solver_config.lr_multipliers and not all("name" in group for group in param_groups):
        raise UserError(
            f"The optimizer '{optimizer_name}' discards the parameter groups that solver.lr_multipliers needs. "
            "Pass it the groups that its factory receives."
        )


def _assign_unique_names(param_groups: list[ParameterGroup]) -> None:
    """Name the groups that a factory has created or copied, since learning rates are logged by name."""
    used_names = set()
    for index, group in enumerate(param_groups):
        if "name" not in group or group["name"] in used_names:
            group["name"] = f"{group.get('name', 'group')}_{index}"
        used_names.add(group["name"])
