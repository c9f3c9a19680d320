import math

import pytest
import torch

from tests.helpers import load_train_config
from tests.solver.helpers import build_engine, get_groups_by_name, make_solver_config
from xraydet.errors import UserError
from xraydet.solver import SCHEDULERS, build_scheduler


def compute_lrs(solver_config, steps, time_budget_fraction=0.0):
    """Return the learning rate at each of `steps`, with 100 steps per epoch."""
    optimizer = torch.optim.SGD([{"params": [torch.zeros(1)], "name": "weights"}], solver_config.lr)
    scheduler = build_scheduler([optimizer], solver_config, 100)
    lrs = []
    for step in steps:
        scheduler.update_groups(optimizer.param_groups, step, time_budget_fraction)
        lrs.append(optimizer.param_groups[0]["lr"])
    return lrs


def test_scheduler_follows_yolo11_ors_recipe():
    engine = build_engine(load_train_config("experiment=yolo11_ors_opixray").solver, steps_per_epoch=100)
    groups = get_groups_by_name(engine)
    engine.scheduler.update_groups(engine.param_groups, 0)
    assert (groups["weights"]["lr"], groups["biases"]["lr"], groups["gains"]["momentum"]) == (0, 0.1, 0.8)
    assert engine.scheduler.get_accumulation_steps(0) == 1

    engine.scheduler.update_groups(engine.param_groups, 100 * 100)
    assert (groups["biases"]["lr"], groups["gains"]["momentum"]) == (pytest.approx(0.00505), 0.937)
    assert engine.scheduler.get_accumulation_steps(100 * 100) == 2
    assert [group["weight_decay"] for group in groups.values()] == [5e-4, 0, 0]
    assert groups["weights"]["nesterov"]


def test_scheduler_follows_rpr_detr_recipe():
    engine = build_engine(load_train_config("experiment=rpr_detr_opixray").solver, steps_per_epoch=100)
    for step, expected_lr in {0: 0, 1000: 5e-5, 2000: 1e-4, 9999: 1e-4}.items():
        engine.scheduler.update_groups(engine.param_groups, step)
        assert [group["lr"] for group in engine.param_groups] == pytest.approx([expected_lr] * 3)


@pytest.mark.parametrize(("scheduler", "late_factor"), [("linear", 0.2), ("cosine", (1 + math.cos(0.8 * math.pi)) / 2)])
def test_scheduler_holds_lr_and_ends_with_epochs_or_time_budget(scheduler, late_factor):
    config = make_solver_config(scheduler=scheduler, epochs=10, hold=0.5, final_lr_factor=0.1, lr=1, warmup_steps=2)
    assert compute_lrs(config, [1, 400, 750, 1000], 0.1) == pytest.approx([0.5, 1, 0.55, 0.1])
    assert compute_lrs(config, [100, 900], 0.9) == pytest.approx([0.1 + 0.9 * late_factor] * 2)


def test_registered_scheduler_is_function_of_progress():
    @SCHEDULERS.register("step")
    def compute_step_factor(progress, *, milestone: float = 0.9):
        return 1 if progress < milestone else 0.1

    config = make_solver_config(scheduler={"name": "step", "milestone": 0.5}, epochs=10, lr=2, warmup_steps=2)
    assert compute_lrs(config, [1, 499, 500]) == pytest.approx([1, 2, 0.2])


@pytest.mark.parametrize("factor", [None, -1, math.nan])
def test_scheduler_rejects_invalid_factor(factor):
    SCHEDULERS.register("broken")(lambda progress: factor)
    with pytest.raises(UserError, match=f"'broken' returned {factor} at progress=0"):
        compute_lrs(make_solver_config(scheduler="broken"), [0])
