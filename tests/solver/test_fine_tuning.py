"""`solver.lr_multipliers` and `solver.freeze`."""

from copy import deepcopy

import pytest
import torch

from tests.helpers import get_tiny_overrides, read_tensorboard_events, run_command
from tests.solver.helpers import (
    assert_equal_state,
    build_engine,
    build_tiny_model,
    get_group_names_by_parameter,
    get_groups_by_name,
    make_solver_config,
    run_steps,
)
from xraydet.checkpoint import Checkpoint
from xraydet.errors import UserError


def test_most_specific_lr_multiplier_wins():
    config = make_solver_config(lr_multipliers={"head.layers": {0: 2}, "head": 0.5})
    assert config.lr_multipliers == {"head.layers.0": 2, "head": 0.5}
    group_names = get_group_names_by_parameter(build_engine(config, "detr"))
    assert group_names["head.layers.0.self_attention.in_proj_bias"] == "head.layers.0/biases"
    assert group_names["head.layers.1.self_attention.in_proj_bias"] == "head/biases"
    assert group_names["encoder.project.norm.weight"] == "gains"


@pytest.mark.parametrize("preset", ["sgd", "adamw", "muon"])
def test_lr_multiplier_applies_during_and_after_warmup(preset):
    engine = build_engine(make_solver_config(preset, lr_multipliers={"backbone": 0.1}, warmup_steps=4))
    groups = get_groups_by_name(engine)
    assert len(groups) == len(engine.param_groups) == (8 if preset == "muon" else 6)
    for step in (1, 50):
        engine.scheduler.update_groups(engine.param_groups, step)
        for name, group in groups.items():
            if name.startswith("backbone/"):
                assert 0 < group["lr"] == pytest.approx(0.1 * groups[name.removeprefix("backbone/")]["lr"])


@pytest.mark.parametrize(("preset", "family"), [("sgd", "yolo"), ("adamw", "detr"), ("muon", "yolo")])
def test_frozen_modules_stay_equal_and_resume_is_exact(preset, family):
    config = make_solver_config(preset, freeze=["backbone", "neck"], lr_multipliers={"encoder": 0.1}, ema_decay=0.9)
    engine = build_engine(config, family)
    run_steps(engine, [0, 1])
    resumed_engine = build_engine(config, family)
    resumed_engine.ema.model.load_state_dict(engine.ema.model.state_dict())
    resumed_engine.load_state_dict(deepcopy(engine.state_dict()))
    run_steps(engine, [2])
    run_steps(resumed_engine, [2])
    assert_equal_state(resumed_engine.model, engine.model)
    assert_equal_state(resumed_engine.ema.model, engine.ema.model)

    initial_model = build_tiny_model(family)
    for model in (engine.model, engine.ema.model):
        assert_equal_state(model.backbone, initial_model.backbone)
        assert_equal_state(model.neck, initial_model.neck)
        assert not torch.equal(next(model.encoder.parameters()), next(initial_model.encoder.parameters()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze": "backbon"}, r"solver\.freeze names 'backbon'.*Did you mean 'backbone'"),
        ({"freeze": [""]}, r"solver\.freeze names ''"),
        ({"lr_multipliers": {"head": {"layer": 2}}}, r"solver\.lr_multipliers.*Did you mean 'head\.layers'"),
        ({"lr_multipliers": {"head": -1}}, r"lr_multipliers\.head cannot be -1"),
        ({"freeze": ["backbone", "encoder", "neck", "head"]}, "freezes every parameter"),
    ],
)
def test_invalid_module_selection_is_explained(options, message):
    with pytest.raises(UserError, match=message):
        build_engine(make_solver_config(**options), "detr")


def test_train_command_takes_solver_options_and_resumes_with_them():
    overrides = [
        *get_tiny_overrides(),
        "solver.optimizer={name:adamw,beta2:0.95}",
        "solver.scheduler=cosine",
        "solver.freeze=backbone",
        "+solver.lr_multipliers.neck=0.1",
        "output_dir=run",
        "resume=auto",
    ]
    run_command("train", *overrides, "solver.epochs=1")
    first_weights = Checkpoint.load("run/last.pt").model
    run_command("train", *overrides)
    last = Checkpoint.load("run/last.pt")
    assert last.training["state"]["epoch"] == 2
    assert all(torch.equal(last.model[name], first_weights[name]) for name in last.model if name.startswith("backbone"))
    assert {"lr/weights", "lr/neck/weights"} <= set(read_tensorboard_events("run").Tags()["scalars"])
