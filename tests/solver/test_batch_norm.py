"""The running statistics of BatchNorm in a short run."""

import pytest
import torch
from torch import nn

from tests.helpers import make_synthetic_batch
from tests.solver.helpers import assert_equal_state, build_tiny_model
from xraydet.checkpoint import Checkpoint
from xraydet.solver.batch_norm import find_stale_batch_norms, recompute_statistics


@pytest.mark.parametrize(
    ("momentum", "batch_count", "is_training", "is_stale"),
    [(0.03, 300, True, True), (0.03, 310, True, False), (0.1, 90, True, False), (0.03, 0, False, False)],
)
def test_statistics_are_stale_early_unless_frozen(momentum, batch_count, is_training, is_stale):
    model = nn.Sequential(nn.BatchNorm2d(1, momentum=momentum)).train(is_training)
    model[0].num_batches_tracked += batch_count
    assert find_stale_batch_norms(model) == (["0"] if is_stale else [])


def test_recomputed_statistics_are_the_mean_over_batches(family):
    expected_model = build_tiny_model(family).eval()
    model = build_tiny_model(family)
    name = find_stale_batch_norms(model.train())[0]
    layer = model.eval().get_submodule(name)
    inputs = []
    layer.register_forward_pre_hook(lambda module, arguments: inputs.append(arguments[0]))
    images = make_synthetic_batch(64, 4).images
    recompute_statistics(model, [name], images.split(2))

    variances, means = zip(*(torch.var_mean(values, (0, 2, 3)) for values in inputs), strict=True)
    torch.testing.assert_close(layer.running_mean, torch.stack(means).mean(0))
    torch.testing.assert_close(layer.running_var, torch.stack(variances).mean(0))
    assert (layer.training, layer.momentum) == (False, expected_model.get_submodule(name).momentum)
    layer.reset_running_stats()
    assert_equal_state(model, expected_model)


def test_short_run_stores_statistics_without_initial_variance(trained):
    def get_first_variance(weights):
        return next(tensor for name, tensor in weights.items() if name.endswith("running_var"))

    training_weights = Checkpoint.load(trained / "last.pt").training["learner"]["weights"]
    assert get_first_variance(training_weights).min() > 0.5
    assert get_first_variance(Checkpoint.load(trained / "best.pt").model).median() < 0.1
