"""The functions that tests run in the ranks of `launch`, which import them by name."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist

import xraydet
from tests.helpers import (
    DENSE_MODEL_OVERRIDES,
    FORMAT_1_CHECKPOINT,
    SOLVER_OVERRIDES,
    build_dataset,
    build_seeded_model,
    load_train_config,
    make_synthetic_batch,
)
from xraydet.acceleration.runtime import Runtime
from xraydet.data.hard_negatives import HardNegativePool
from xraydet.distributed import all_gather_object, get_rank
from xraydet.engine.mining import mine_hard_negatives
from xraydet.engine.training_engine import build_training_engine
from xraydet.solver import SCHEDULERS
from xraydet.structures import Batch, Targets

FINE_TUNING_OVERRIDES = ("solver.freeze=backbone", "+solver.lr_multipliers.neck=0.1")


def hide_process_group():
    return patch.object(dist, "is_initialized", lambda: False)


def make_batch(box_counts, image_indices):
    """Return the images at `image_indices` of a batch of four, whose images have `box_counts` boxes."""
    boxes = [
        np.array([[4 + 5 * k, 6 + 3 * n, 30 + 6 * k, 40 + 2 * n] for k in range(box_counts[n])]).reshape(-1, 4)
        for n in image_indices
    ]
    labels = [np.arange(box_counts[index]) for index in image_indices]
    return Batch(make_synthetic_batch(64, 4).images[image_indices], Targets.collate(boxes, labels))


def run_one_step(family, batch, solver_overrides):
    """Return the flattened gradients of one step, and the weights after it."""
    model_overrides = ["model.head.denoising=0"] if family == "detr" else []
    model = build_seeded_model(*DENSE_MODEL_OVERRIDES[family], *model_overrides)
    with torch.no_grad():  # BatchNorm statistics that give activations a typical magnitude
        torch.optim.swa_utils.update_bn([make_synthetic_batch(64, 4).images], model)
    config = load_train_config(
        "data=synthetic", *SOLVER_OVERRIDES[family], "solver.batch_norm=frozen", *solver_overrides
    )
    engine = build_training_engine(model, config.solver, Runtime.from_options("cpu"), steps_per_epoch=1, seed=0)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = []

    def record_gradients(_optimizer):
        gradients.extend(parameter.grad.flatten().clone() for parameter in parameters)

    with patch.object(engine.scaler, "unscale_", record_gradients):
        engine.run_step(batch, 0)
    return torch.cat(gradients), torch.cat([parameter.detach().flatten() for parameter in parameters])


def assert_gradients_match_single_process(cases):
    """Check each case of box counts and solver overrides in two ranks, and return this rank's index."""
    for family in DENSE_MODEL_OVERRIDES:
        for box_counts, solver_overrides in cases:
            rank_batch = make_batch(box_counts, [get_rank(), get_rank() + 2])
            gradients, weights = run_one_step(family, rank_batch, solver_overrides)
            with hide_process_group():
                expected, _ = run_one_step(family, make_batch(box_counts, [0, 1, 2, 3]), solver_overrides)
            assert expected.norm() > 0
            relative_error = (gradients - expected).norm() / expected.norm()
            assert relative_error < 1e-4, (family, box_counts, relative_error)
            assert torch.equal(*all_gather_object(weights))
    return get_rank()


def resolve_schedulers(*names):
    for name in names:
        SCHEDULERS.resolve_spec(name)


def assert_hard_negatives_match_single_process():
    split = build_dataset("synthetic", f"bags{get_rank()}", train=24, val=1, test=0).get_split("train")
    unannotated_split = replace(split, annotation_offsets=0 * split.annotation_offsets)
    image_indices = np.flatnonzero(split.has_threat)[::-1]
    predictor = xraydet.load(FORMAT_1_CHECKPOINT, device="cpu")
    run_mining = partial(mine_hard_negatives, predictor, unannotated_split, image_indices, HardNegativePool())
    pool = run_mining()
    with hide_process_group():
        expected_pool = run_mining()
    assert set(image_indices[:2]) <= set(expected_pool.image_indices)
    np.testing.assert_allclose(pool.table, expected_pool.table, atol=1e-3)
