import math
from itertools import pairwise

import pytest
import torch

from tests.solver.helpers import build_engine, make_solver_config, run_steps
from xraydet.acceleration.runtime import Runtime
from xraydet.errors import UserError


def test_engine_accumulates_gradients_and_updates_ema():
    config = make_solver_config(nominal_batch_size=4, warmup_steps=0, ema_ramp=2)
    engine = build_engine(config, steps_per_epoch=3)
    weight = next(engine.model.parameters())
    history = [weight.detach().clone()]
    for step in range(3):
        run_steps(engine, [step])
        history.append(weight.detach().clone())
    assert [torch.equal(before, after) for before, after in pairwise(history)] == [True, False, False]
    expected = history[0]
    for update_count, updated_weight in enumerate(history[2:], 1):
        expected = updated_weight.lerp(expected, 0.9999 * (1 - math.exp(-update_count / 2)))
    torch.testing.assert_close(next(engine.ema.model.parameters()), expected)


@pytest.mark.parametrize(("device", "message"), [("tpu", "Unknown device"), ("cuda:99", "PyTorch sees")])
def test_invalid_device_is_explained(device, message):
    with pytest.raises(UserError, match=message):
        Runtime.from_options(device)
