"""The batch size, the learning rate and `augment_on_device`, resolved for a mock GPU."""

from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from tests.helpers import build_split, load_train_config
from xraydet.acceleration.runtime import Runtime
from xraydet.config.base import validate_config
from xraydet.config.schema import TrainConfig
from xraydet.engine import device_scaling
from xraydet.errors import UserError
from xraydet.files import write_yaml
from xraydet.registry import TRANSFORMS
from xraydet.workflows.resume import find_resumed_config

CPU = Runtime(torch.device("cpu"), "fp32")
GPU = Runtime(torch.device("cuda"), "bf16")
MODEL = torch.nn.Linear(2000, 2000, device="meta")  # 4 million parameters: about 0.5 GB for each image of 640 x 640

TRANSFORMS.register("test_identity")(lambda: lambda sample, rng: sample)


@cache
def load_plus_config(*overrides):
    return load_train_config("experiment=yolo11_ors_plus", "data=synthetic", *overrides)


@cache
def build_square_split(image_count):
    split = build_split([[(0, 0, 9, 9, 0, 0)]] + [[]] * (image_count - 1))
    split.image_sizes[:] = 640
    return split


def resolve_solver_config(config, runtime, model, train_split, val_image_count=500):
    val_split = build_square_split(val_image_count)
    return device_scaling.resolve_solver_config(config, runtime, model, train_split, val_split)


def call_with_gpus(function, config, runtime=GPU, *, free_bytes=80e9, image_count=7000, world_size=1):
    with (
        patch("torch.cuda.mem_get_info", return_value=(free_bytes, 80e9)),
        patch.object(device_scaling, "get_world_size", return_value=world_size),
    ):
        return function(config, runtime, MODEL, build_square_split(image_count))


@pytest.mark.parametrize(
    ("overrides", "conditions", "expected"),
    [
        ((), {"runtime": CPU}, (4, 0.008)),
        ((), {}, (32, 0.0135)),
        ((), {"free_bytes": 12e9}, (8, 0.00951)),
        ((), {"free_bytes": 1e9}, (4, 0.008)),
        ((), {"image_count": 1700}, (16, 0.0113)),
        ((), {"image_count": 100}, (4, 0.008)),
        ((), {"world_size": 2}, (64, 0.016)),
        ((), {"world_size": 3}, (63, 0.0159)),
        ((), {"world_size": 8, "image_count": 100}, (8, 0.00951)),
        (("solver.batch_size=16",), {}, (16, 0.008)),
        (("solver.lr=0.001", "solver.nominal_batch_size=16"), {}, (16, 0.001)),
        (("experiment=rpr_detr_plus",), {"runtime": CPU}, (2, 0.002)),
    ],
)
def test_solver_auto_values_follow_device_memory_ranks_and_dataset(overrides, conditions, expected):
    config = validate_config(TrainConfig, load_plus_config(*overrides).to_dict())
    solver = call_with_gpus(resolve_solver_config, config, **conditions).to_dict()["solver"]
    assert (solver["batch_size"], solver["lr"]) == expected


def test_folds_of_different_sizes_resolve_the_same_values():
    config = load_plus_config("data.folds=5")
    for train_count, val_count in ((700, 300), (900, 100)):
        resolve_fold = partial(resolve_solver_config, val_image_count=val_count)
        solver = call_with_gpus(resolve_fold, config, image_count=train_count).solver
        assert (solver.batch_size, solver.lr) == (8, 0.00951)


def test_resumed_run_keeps_the_values_that_it_resolved():
    config = load_plus_config()
    Path("run").mkdir()
    write_yaml(Path("run/config.yaml"), call_with_gpus(resolve_solver_config, config).to_dict())
    resumed = find_resumed_config(config.model_copy(update={"resume": "auto", "output_dir": "run"}), frozenset())
    solver = call_with_gpus(resolve_solver_config, resumed, CPU).solver
    assert (solver.batch_size, solver.lr) == (32, 0.0135)


def test_auto_batch_size_without_cpu_value_is_an_error():
    with pytest.raises(UserError, match=r"solver.batch_size cannot be 'auto'.*\+solver.cpu_batch_size="):
        load_train_config("data=synthetic", "solver.batch_size=auto")


@pytest.mark.parametrize(
    ("updates", "transforms", "conditions", "expected"),
    [
        ({}, ["gamma"], {}, True),
        ({}, [], {"runtime": CPU}, False),
        ({}, [], {"free_bytes": 15e9}, False),
        ({}, ["test_identity"], {}, False),
        ({"augment_on_device": False}, [], {}, False),
        ({"augment_on_device": True, "cache_gb": 12}, [], {"free_bytes": 15e9}, True),
    ],
)
def test_augment_on_device_selection(updates, transforms, conditions, expected):
    config = load_plus_config()
    config = config.model_copy(
        update=updates | {"augment": config.augment.model_copy(update={"transforms": transforms})}
    )
    assert call_with_gpus(device_scaling.should_augment_on_device, config, **conditions) is expected


def test_augment_on_device_true_without_memory_is_an_error():
    config = load_plus_config().model_copy(update={"augment_on_device": True})
    with pytest.raises(UserError, match=r"need 12 GB, and the limit is 11 GB\. Raise cache_gb"):
        call_with_gpus(device_scaling.should_augment_on_device, config, free_bytes=15e9)
