import pytest
import torch

from tests.solver.helpers import (
    CPU,
    build_engine,
    build_tiny_model,
    get_group_names_by_parameter,
    make_solver_config,
    run_steps,
)
from xraydet.errors import UserError
from xraydet.solver import OPTIMIZERS
from xraydet.solver.muon import Muon, orthogonalize_matrices, orthogonalize_padded_batches


def test_muon_matches_torch_muon_in_each_group():
    torch.manual_seed(0)
    initial_weights = [torch.randn(shape) for shape in ((16, 24), (16, 24), (40, 8), (16, 24))]
    parameters = [torch.nn.Parameter(weight.clone()) for weight in initial_weights]
    expected_parameters = [torch.nn.Parameter(weight.clone()) for weight in initial_weights]

    def make_groups(weights):
        return [{"params": weights[:3]}, {"params": weights[3:], "lr": 0.001}]

    options = {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1}
    optimizer = Muon(make_groups(parameters), **options)
    reference_optimizer = torch.optim.Muon(make_groups(expected_parameters), adjust_lr_fn="match_rms_adamw", **options)
    for _ in range(3):
        for parameter, expected in zip(parameters, expected_parameters, strict=True):
            parameter.grad = torch.randn_like(parameter)
            expected.grad = parameter.grad.clone()
        optimizer.step()
        reference_optimizer.step()
    for initial, parameter, expected in zip(initial_weights, parameters, expected_parameters, strict=True):
        assert (parameter - expected).norm() < 0.05 * (initial - expected).norm()  # torch's computes in bf16


def test_biases_and_norm_gains_have_their_own_groups():
    group_names = get_group_names_by_parameter(build_engine(make_solver_config("adamw"), "detr"))
    assert group_names["head.layers.0.self_attention.in_proj_bias"] == group_names["head.prepare_norm.bias"] == "biases"
    assert group_names["head.prepare_norm.weight"] == group_names["encoder.project.norm.weight"] == "gains"
    assert group_names["encoder.attention.power"] == group_names["head.prepare.weight"] == "weights"


def test_muon_state_keeps_stored_layout():
    state = build_engine(make_solver_config("muon")).state_dict()
    assert list(state) == ["weights", "optimizer", "muon", "scaler", "updates"]
    assert [group["name"] for group in state["optimizer"]["param_groups"]] == ["weights", "gains", "biases"]
    (matrix_group,) = state["muon"]["param_groups"]
    assert matrix_group.keys() == {"params", "name", "lr", "momentum", "weight_decay"}
    assert matrix_group["name"] == "matrices"


def test_optimizer_spec_passes_options():
    engine = build_engine(make_solver_config("adamw", optimizer={"name": "adamw", "beta2": 0.95}))
    assert engine.param_groups[0]["betas"] == (0.9, 0.95)


def test_registered_optimizer_keeps_its_lr_ratio_and_gets_group_names():
    @OPTIMIZERS.register("flat")
    def build_flat_optimizer(param_groups, solver_config):
        parameters = [parameter for group in param_groups for parameter in group["params"]]
        return torch.optim.RMSprop(parameters, solver_config.lr / 10)

    engine = build_engine(make_solver_config(optimizer="flat", lr=0.01))
    run_steps(engine, [1])
    (group,) = engine.param_groups
    assert (group["name"], group["lr"], group["momentum"]) == ("group_0", pytest.approx(0.001), 0)
    with pytest.raises(UserError, match="'flat' discards the parameter groups"):
        build_engine(make_solver_config(optimizer="flat", lr_multipliers={"backbone": 0.1}))


@pytest.mark.parametrize("optimizer", ["rmsprop", "muon"])
def test_loss_scaler_skips_update_after_overflow(optimizer):
    OPTIMIZERS.register("rmsprop")(lambda param_groups, solver_config: torch.optim.RMSprop(param_groups))
    engine = build_engine(make_solver_config(optimizer=optimizer, lr_multipliers={"backbone": 0.1}))
    engine.scaler = torch.amp.GradScaler(CPU.device.type)  # fp16 arithmetic is slow on a CPU, and is not needed here
    hooks = [
        parameter.register_hook(lambda gradient: gradient * torch.inf)
        for parameter in engine.model.parameters()
        if parameter.requires_grad
    ]
    initial_weights = torch.nn.utils.parameters_to_vector(build_tiny_model().parameters())

    def get_weights():
        return torch.cat([parameter.flatten() for parameter in engine.model.parameters()])

    run_steps(engine, [1])
    assert torch.equal(get_weights(), initial_weights)
    for hook in hooks:
        hook.remove()
    run_steps(engine, [2])
    assert not torch.equal(get_weights(), initial_weights)
    assert engine.is_finite()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adam"}, "Unknown optimizer 'adam'. Did you mean 'adamw'"),
        ({"optimizer": {"beta2": 0.9}}, "optimizer cannot be .* a name with options"),
        ({"optimizer": {"name": "adamw", "beta2": 2}}, "'adamw' cannot take beta2=2"),
        ({"optimizer": "nothing"}, "must return a torch.optim.Optimizer, not NoneType"),
        ({"optimizer": "partial"}, "omits the trainable parameter backbone"),
        ({"scheduler": "cosin"}, "Unknown scheduler 'cosin'. Did you mean 'cosine'"),
    ],
)
def test_invalid_optimizer_or_scheduler_is_explained(options, message):
    OPTIMIZERS.register("nothing")(lambda param_groups, solver_config: None)
    OPTIMIZERS.register("partial")(lambda param_groups, solver_config: torch.optim.SGD(param_groups[:1]))
    with pytest.raises(UserError, match=message):
        build_engine(make_solver_config(**options))


@pytest.mark.parametrize("rank", [0, 1, 8, 64])
@pytest.mark.parametrize("shape", [(64, 576), (128, 64)])
def test_gram_iteration_matches_direct_iteration(shape, rank):
    torch.manual_seed(0)
    matrices = (torch.randn(2, shape[0], rank) * torch.logspace(0, -4, rank)) @ torch.randn(2, rank, shape[1])
    expected = orthogonalize_matrices(matrices, torch.float64)
    assert (orthogonalize_matrices(matrices, torch.float32) - expected).norm() <= 0.01 * expected.norm()


def test_orthogonalize_padded_batches_matches_separate_batches():
    shapes = [(2, 8, 24), (1, 40, 16), (3, 16, 16), (1, 16, 72), (2, 100, 8), (1, 70, 70)]
    batches = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    expected = [orthogonalize_matrices(batch, torch.float64) for batch in batches]
    torch.testing.assert_close(orthogonalize_padded_batches(batches, torch.float64, 5), expected)
