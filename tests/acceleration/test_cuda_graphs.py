"""The graph runner, on emulated graphs, and on real ones where there is a GPU."""

import itertools
import os
import random
import re
from functools import lru_cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn

from tests.acceleration.emulated_graphs import DEVICE_TYPES, use_graph_device
from tests.helpers import MODEL_OVERRIDES, build_seeded_model, make_synthetic_batch
from xraydet.acceleration import cuda_graphs
from xraydet.acceleration.cuda_graphs import CUDAGraphRunner
from xraydet.acceleration.graph_capture import CapturedCall
from xraydet.acceleration.runtime import Runtime
from xraydet.host_calls import run_on_host
from xraydet.inference.backend import TorchBackend

CAPTURE_CALL_COUNT = cuda_graphs.VERIFICATION_CALL_COUNT + cuda_graphs.WARMUP_CALL_COUNT
global_count = 0


class Block(nn.Module):
    """A block with buffers and device randomness, followed by `transform(self, x)`."""

    def __init__(self, transform):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.25))
        self.transform = transform
        self.count = 0
        self.options = SimpleNamespace(gain=1.0)
        self.rng = random.Random(0)
        self.counter = None

    def forward(self, x):
        return self.transform(self, self.layers(x))


@pytest.fixture(params=DEVICE_TYPES)
def device(request):
    with use_graph_device(request.param) as device:
        yield device


@pytest.fixture
def replay_spy():
    with patch.object(CapturedCall, "replay", autospec=True, side_effect=CapturedCall.replay) as spy:
        yield spy


def run_calls(device, transform, *, use_graphs, batch_sizes=(8,) * 9, before_call=None, **options):
    """Return the outputs, the state dict and the next random numbers after some calls of a block, and the runner."""
    global global_count
    global_count = 0
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    block = Block(transform).to(device).requires_grad_(False)
    function = CUDAGraphRunner(block, device, model=block, **options) if use_graphs else block
    outputs = []
    for index, batch_size in enumerate(batch_sizes):
        if before_call:
            before_call(block, index)
        outputs.append(function(torch.randn(batch_size, 4, device=device)))
    return (outputs, block.state_dict(), torch.rand(3, device=device)), function


def assert_matches_eager_calls(device, transform, **options):
    expected, _ = run_calls(device, transform, use_graphs=False, **options)
    actual, runner = run_calls(device, transform, use_graphs=True, **options)
    torch.testing.assert_close(actual, expected)
    return runner


def scale_by_gain(block, x):
    return x * block.options.gain


def count_in_attribute(block, x):
    block.count += 1
    return x * (2 if block.count > 7 else 1)


def count_in_global(block, x):
    global global_count
    global_count += 1
    return x * (2 if global_count > 7 else 1)


def count_in_iterator(block, x):
    block.counter = block.counter or itertools.count()
    return x * (2 if next(block.counter) > 7 else 1)


def cache_last_ramp(block, x):
    if block.count != len(x):
        block.count = len(x)
        block.ramp = torch.arange(len(x), device=x.device)[:, None]
    return x + block.ramp


@lru_cache
def get_ramp(length, device):
    return torch.arange(length, device=device)[:, None]


@pytest.mark.parametrize("verify", [True, False])
def test_runner_replays_each_shape_with_eager_results(device, verify, replay_spy, caplog):
    def transform(block, x):
        return x + get_ramp(len(x), x.device) + run_on_host(lambda y: y.cpu().sum().to(y.device), 2 * x)

    runner = assert_matches_eager_calls(device, transform, batch_sizes=(8, 6) * 8, verify=verify)
    assert runner.fallback_cause is None
    assert caplog.messages == []
    assert replay_spy.call_count == (2 * (1 + 3) if verify else 2 * 6)  # verification replays each graph once


def test_runner_without_verification_misses_step_counter(device):
    with pytest.raises(AssertionError, match="not close"):
        assert_matches_eager_calls(device, count_in_attribute, verify=False)


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda block, x: x * x.max().item(), r"reads a tensor's values.*test_cuda_graphs.py:\d+"),
        (lambda block, x: x if x.sum() > 0 else -x, "reads a tensor's values"),
        (lambda block, x: x[x > 0].sum(), "indexes with a mask"),
        (lambda block, x: x * torch.tensor([1.0, 2, 3, 4], device=x.device), "Python values|copies a tensor"),
        (lambda block, x: x * (random.random() < 0.999), "random numbers on the host, from `random`"),
        (lambda block, x: x * (np.random.rand() < 0.999), "from `numpy.random`"),
        (lambda block, x: x * (block.rng.random() < 0.999), "changes `model.rng`"),
        (count_in_attribute, "changes `model.count`"),
        (count_in_global, "changes `.*global_count`"),
        (count_in_iterator, "`model.counter`"),
    ],
)
def test_runner_falls_back_and_names_cause(device, transform, cause, caplog):
    runner = assert_matches_eager_calls(device, transform)
    (message,) = caplog.messages
    assert runner.fallback_cause in message
    assert re.search(cause, message), message


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda block, x: x * (torch.rand(()).item() < 0.999), "random numbers on the host"),
        (lambda block, x: x + torch.arange(4).to(x.device), "copies a tensor"),
        (lambda block, x: x * len(x.tolist()), "copies a tensor"),
    ],
)
def test_runner_falls_back_for_host_tensors(transform, cause):
    with use_graph_device("cuda") as device:
        assert cause in assert_matches_eager_calls(device, transform).fallback_cause


def test_runner_falls_back_if_another_shape_replaces_cached_tensor(device):
    runner = assert_matches_eager_calls(device, cache_last_ramp, batch_sizes=(8,) * 7 + (6, 8, 8))
    assert "its Python code changes" in runner.fallback_cause


@pytest.mark.parametrize("verify", [True, False])
def test_runner_captures_again_after_external_change(device, verify, replay_spy):
    def modify_block(block, index):
        if index == 6:
            block.options.gain = 3.0
        elif index == 13:
            block.layers[1].eval()
            replay_spy.reset_mock()

    runner = assert_matches_eager_calls(
        device, scale_by_gain, batch_sizes=(8,) * 20, before_call=modify_block, verify=verify
    )
    assert runner.fallback_cause is None
    assert replay_spy.call_count >= 2


def test_runner_falls_back_if_attribute_is_scheduled_at_every_call(device):
    runner = assert_matches_eager_calls(
        device, scale_by_gain, before_call=lambda block, index: setattr(block.options, "gain", index)
    )
    assert runner.fallback_cause == "`model.options.gain` changes every few calls"


def test_runner_recheck_finds_change_outside_of_watched_state(device, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "RECHECK_INTERVALS", (2,))
    runner = assert_matches_eager_calls(
        device,
        lambda block, x: x * float(os.environ["GAIN"]),
        batch_sizes=(8,) * 12,
        before_call=lambda block, index: monkeypatch.setenv("GAIN", "1.5" if index < 10 else "2.5"),
    )
    assert re.search(r"operators differ.*1\.5.*2\.5", runner.fallback_cause)


@pytest.mark.parametrize("cause", ["outputs differ", "buffers differ"])
def test_runner_falls_back_if_graph_omits_kernel(device, cause):
    def transform(block, x):
        if not torch.cuda.is_current_stream_capturing():  # like an extension that launches on another stream
            (x if cause == "outputs differ" else block.layers[1].running_var).add_(5)
        return x

    assert cause in assert_matches_eager_calls(device, transform).fallback_cause


@pytest.mark.parametrize("fail", [lambda x: x.sum().item(), lambda x: 1 / 0], ids=["invalidated", "exception"])
def test_failed_capture_leaves_device_usable(device, fail, replay_spy):
    def transform(block, x):
        if torch.cuda.is_current_stream_capturing():
            fail(x)
        return x

    assert "the capture failed with" in assert_matches_eager_calls(device, transform).fallback_cause
    torch.cuda.empty_cache()
    assert assert_matches_eager_calls(device, scale_by_gain).fallback_cause is None
    assert replay_spy.called


def test_failed_compilation_repeats_call_but_not_its_host_calls(device, caplog, replay_spy):
    host_inputs = []

    def sum_on_host(x):
        host_inputs.append(x)
        return x.sum()

    def run_block(x):
        return block(x) + run_on_host(sum_on_host, x + 1)

    def fail_after_host_call(x):
        run_block(x)
        raise RuntimeError("No compiler\nand more")

    block = Block(scale_by_gain).to(device).requires_grad_(False)
    runner = CUDAGraphRunner(run_block, device, compiled_function=fail_after_host_call, model=block)
    for _ in range(7):
        runner(torch.randn(8, 4))
    assert caplog.messages == ["Continuing without torch.compile: it failed with RuntimeError: No compiler."]
    assert len(host_inputs) == block.layers[1].num_batches_tracked == 7
    assert replay_spy.call_count == 3


def test_runner_releases_graphs_only_if_memory_is_low(device, replay_spy):
    runner = CUDAGraphRunner(torch.neg, device, verify=False)
    for free_bytes, expected_replay_count in [(1e15, 0), (1e15, 0), (1e15, 1), (0, 1), (1e15, 2)]:
        with patch("torch.cuda.mem_get_info", return_value=(free_bytes, 1e15)):
            runner.release_memory()
            assert runner(torch.ones(1)).item() == -1
        assert replay_spy.call_count == expected_replay_count


def test_backend_replays_undeclared_model_with_eager_results(device, family, replay_spy, caplog):
    model = build_seeded_model(*MODEL_OVERRIDES[family])
    model.is_capture_safe = False
    backend = TorchBackend(model, Runtime(device, "fp32", cuda_graphs=True))
    images = make_synthetic_batch(64, 2).images.to(device)
    with torch.no_grad():
        expected = backend.model.predict_boxes(images[1:])
        for _ in range(CAPTURE_CALL_COUNT):
            backend.infer(images[:1])
        actual = backend.infer(images[1:])
    assert caplog.messages == []
    assert replay_spy.call_count == 2
    torch.testing.assert_close(actual.scores.sum(), expected.scores.sum(), rtol=1e-3, atol=0)


def test_backend_falls_back_for_model_that_counts_calls(device):
    def count_calls(module, inputs):
        module.call_count += 1

    model = build_seeded_model(*MODEL_OVERRIDES["yolo"])
    model.is_capture_safe = False
    model.neck.call_count = 0
    model.neck.register_forward_pre_hook(count_calls)
    backend = TorchBackend(model, Runtime(device, "fp32", cuda_graphs=True))
    for _ in range(2):
        backend.infer(torch.zeros(1, 3, 32, 32, dtype=torch.uint8))
    assert "neck.call_count" in backend.infer.fallback_cause
