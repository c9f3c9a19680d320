"""Solver configs and training engines at a tiny size."""

from copy import deepcopy
from functools import cache

import torch

from tests.helpers import MODEL_OVERRIDES, build_seeded_model, load_train_config, make_synthetic_batch
from xraydet.acceleration.runtime import Runtime
from xraydet.config.base import validate_config
from xraydet.config.solver import SolverConfig
from xraydet.engine.training_engine import build_training_engine

CPU = Runtime.from_options("cpu")


@cache
def load_solver_preset(name):
    return load_train_config("data=synthetic", f"solver={name}").solver


def make_solver_config(preset="sgd", **options):
    """Return a preset with `options`, by default with one warm-up step and no accumulation."""
    defaults = {"batch_size": 2, "nominal_batch_size": None, "warmup_epochs": 0, "warmup_steps": 1}
    return validate_config(SolverConfig, load_solver_preset(preset).to_dict() | defaults | options)


@cache
def _build_shared_model(family):
    return build_seeded_model(*MODEL_OVERRIDES[family])


def build_tiny_model(family="yolo"):
    return deepcopy(_build_shared_model(family))


def build_engine(solver_config, family="yolo", runtime=CPU, steps_per_epoch=10):
    return build_training_engine(
        build_tiny_model(family), solver_config, runtime, steps_per_epoch=steps_per_epoch, seed=0
    )


def run_steps(engine, steps):
    batch = make_synthetic_batch(64, 2)
    for step in steps:
        engine.run_step(batch, step)


def get_groups_by_name(engine):
    return {group["name"]: group for group in engine.param_groups}


def get_group_names_by_parameter(engine):
    group_names = {parameter: group["name"] for group in engine.param_groups for parameter in group["params"]}
    return {name: group_names.get(parameter) for name, parameter in engine.model.named_parameters()}


def assert_equal_state(module, expected_module):
    torch.testing.assert_close(module.state_dict(), expected_module.state_dict(), rtol=0, atol=0)
