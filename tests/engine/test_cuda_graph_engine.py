"""Training with graphs against eager training: on emulated graphs, and on real ones where there is a GPU."""

import multiprocessing
from copy import deepcopy
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.acceleration.emulated_graphs import DEVICE_TYPES, use_graph_device
from tests.helpers import MODEL_OVERRIDES, build_seeded_model, make_synthetic_batch
from tests.solver.helpers import build_tiny_model, make_solver_config
from xraydet.acceleration import cuda_graphs
from xraydet.acceleration.runtime import Runtime
from xraydet.distributed import all_gather_object, compute_loss_normalizer, get_rank
from xraydet.engine.training_engine import build_training_engine
from xraydet.modeling import DetectionModel
from xraydet.registry import ATTENTION_BLOCKS, OPTIMIZERS
from xraydet.structures import Batch, Targets


class CountingModel(DetectionModel):
    """Regresses the number of boxes. It has the features of a detector that matter to graphs, at a far lower cost."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Dropout(0.25))
        self.head = nn.Conv2d(8, 8, 3)
        self.unused = nn.Parameter(torch.ones(3))
        self.synchronizes = False

    def compute_losses(self, images, targets):
        counts = targets.valid.sum(1)
        if self.synchronizes:
            counts.sum().item()
        errors = self.head(self.stem(images / 255)).float().mean((1, 2, 3)) - counts
        return {"count": errors.square().sum() / compute_loss_normalizer(counts.sum())}

    def predict_boxes(self, images):
        raise NotImplementedError


class RebindingSGD(torch.optim.Optimizer):
    """Replaces the storage of parameters and gradients, as some third-party optimizers do."""

    def __init__(self, param_groups, solver_config):
        super().__init__(param_groups, {})

    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = group["lr"] * parameter.grad
                parameter.data = parameter.data - parameter.grad


class GateBlock(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gate = nn.Sequential(nn.Conv2d(channels, channels, 1), nn.Dropout2d(0.1), nn.Sigmoid())

    def forward(self, x):
        return x * self.gate(x)


@pytest.fixture(autouse=True)
def _register_components(monkeypatch):
    for registry, name, factory in [(OPTIMIZERS, "rebinding", RebindingSGD), (ATTENTION_BLOCKS, "gate", GateBlock)]:
        monkeypatch.setitem(registry._factories, name, factory)
        monkeypatch.setitem(registry.metadata, name, {})


@pytest.fixture(params=DEVICE_TYPES)
def device(request):
    with use_graph_device(request.param) as device:
        yield device


def build_engine_pair(device, model=None, *, precision="fp32", compile=False, **solver_options):
    """Return an eager engine and one with graphs, for copies of `model`."""
    torch.manual_seed(get_rank())
    model = model or CountingModel()
    config = make_solver_config(**{"ema_ramp": 2, "epochs": 1, "hold": 0.1, "warmup_steps": 3} | solver_options)
    eager_engine, graph_engine = (
        build_training_engine(
            deepcopy(model),
            config,
            Runtime(device, precision, use_graphs),
            steps_per_epoch=100,
            seed=0,
            compile=compile and use_graphs,
        )
        for use_graphs in (False, True)
    )
    eager_engine._needs_static_shapes = True  # the same padding of targets, and so the same rounding
    return eager_engine, graph_engine


def make_random_batch(step, length=4):
    generator = torch.Generator().manual_seed(100 * get_rank() + step)
    images = torch.randint(256, (2, 3, 8, 8), generator=generator, dtype=torch.uint8)
    valid = torch.rand(2, length, generator=generator) < 0.5
    return Batch(images, Targets(torch.zeros(2, length, 4), valid.long(), valid))


def make_scan_batches():
    images, targets, _ = make_synthetic_batch(64, 6)
    return [Batch(images[rows], Targets(*(tensor[rows] for tensor in targets))) for rows in ([0, 1], [2, 3], [4, 5])]


def assert_steps_match(engines, steps, make_batch=make_random_batch, tolerance=1e-4):
    eager_engine, graph_engine = engines
    options = {"rtol": tolerance, "atol": tolerance}
    for step in steps:
        batch = make_batch(step)
        torch.testing.assert_close(graph_engine.run_step(batch, step), eager_engine.run_step(batch, step), **options)
    torch.testing.assert_close(graph_engine.model.state_dict(), eager_engine.model.state_dict(), **options)
    torch.testing.assert_close(graph_engine.ema.model.state_dict(), eager_engine.ema.model.state_dict(), **options)
    assert [group["lr"] for group in graph_engine.param_groups] == [group["lr"] for group in eager_engine.param_groups]


def count_replays(runner):
    assert runner.fallback_cause is None
    return sum(capture.replay_count for capture in runner._captures.values())


@pytest.mark.parametrize(("optimizer", "update_replay_count"), [("sgd", 3), ("adamw", 6), ("muon", 5)])
def test_graph_engine_matches_eager_engine_under_schedule(device, optimizer, update_replay_count):
    engines = build_engine_pair(device, optimizer=optimizer, lr_multipliers={"head": 0.1})
    assert_steps_match(engines, range(8))
    assert count_replays(engines[1]._backward_runner) == 4
    assert count_replays(engines[1]._update_runner) == update_replay_count


def test_graph_engine_keeps_graphs_with_optimizer_that_rebinds_tensors(device):
    engines = build_engine_pair(device, optimizer="rebinding")
    assert_steps_match(engines, range(8))
    assert count_replays(engines[1]._backward_runner) == 4
    assert engines[1]._update_runner is None


def test_graph_engine_verification_preserves_accumulated_gradients(device, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "RECHECK_INTERVALS", (3,))
    engines = build_engine_pair(device, nominal_batch_size=6, warmup_steps=0)
    assert_steps_match(engines, range(12))
    assert count_replays(engines[1]._backward_runner) == 3


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_graph_engine_skips_fp16_updates_after_overflow(device, optimizer):
    engines = build_engine_pair(device, precision="fp16", optimizer=optimizer, warmup_steps=0)
    for engine in engines:
        engine.scaler = torch.amp.GradScaler(device.type, init_scale=2.0**23)
    assert_steps_match(engines, range(14), tolerance=1e-2)
    assert engines[1].scaler.get_scale() == engines[0].scaler.get_scale()
    assert 2.0**9 < engines[1].scaler.get_scale() < 2.0**19  # replays have both skipped and applied updates
    assert count_replays(engines[1]._backward_runner)
    assert count_replays(engines[1]._update_runner)


def test_graph_engine_follows_module_that_is_frozen_later(device):
    engines = build_engine_pair(device, optimizer="muon")
    assert_steps_match(engines, range(7))
    frozen_state = deepcopy(engines[1].model.head.state_dict())
    for engine in engines:
        engine.model.head.requires_grad_(False)
    assert_steps_match(engines, range(7, 14))
    torch.testing.assert_close(engines[1].model.head.state_dict(), frozen_state, rtol=0, atol=0)
    assert count_replays(engines[1]._backward_runner) == 3


def test_graph_engine_averages_buffer_that_is_replaced_later(device):
    engines = build_engine_pair(device, ema_decay=0, warmup_steps=0)
    assert_steps_match(engines, range(7))
    for engine in engines:
        engine.model.stem[1].running_mean = torch.full((8,), 100.0, device=device)
    assert_steps_match(engines, [7])
    assert engines[1].ema.model.stem[1].running_mean.min() > 80


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_graph_engine_resumes_from_state_of_graph_engine(device, optimizer):
    eager_engine, graph_engine = build_engine_pair(device, optimizer=optimizer)
    assert_steps_match((eager_engine, graph_engine), range(7))
    torch.save(graph_engine.state_dict(), "state.pt")
    _, resumed_engine = build_engine_pair(
        device, deepcopy(graph_engine.ema.model).requires_grad_(), optimizer=optimizer
    )
    resumed_engine.load_state_dict(torch.load("state.pt", map_location="cpu"))
    assert_steps_match((eager_engine, resumed_engine), range(7, 14))
    assert count_replays(resumed_engine._update_runner)


def test_graph_engine_trains_detector_with_plugin_block(device, family, caplog):
    model = build_seeded_model(*MODEL_OVERRIDES[family], "+model.attention.neck=gate")
    engines = build_engine_pair(device, model, lr=1e-6, warmup_steps=100, optimizer="rebinding")
    batches = make_scan_batches()
    assert_steps_match(engines, range(6), lambda step: batches[step % 3], tolerance=1e-2 if device.index == 0 else 0)
    assert caplog.messages == []
    assert count_replays(engines[1]._backward_runner) == 2


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "optimizer"), [("fp32", "sgd"), ("bf16", "muon"), ("fp16", "adamw")])
@pytest.mark.parametrize("verify", [False, True])
def test_graph_engine_trains_builtin_detector(family, precision, optimizer, verify):
    model = build_tiny_model(family)
    model.is_capture_safe = not verify
    batches = make_scan_batches()
    with use_graph_device("cuda") as device:
        # Backward kernels are not deterministic, so the rate is too low for their differences to grow.
        engines = build_engine_pair(device, model, precision=precision, optimizer=optimizer, lr=1e-12, warmup_steps=0)
        assert_steps_match(engines, range(8), lambda step: batches[step % 3], tolerance=0.05)
    assert count_replays(engines[1]._backward_runner)
    assert count_replays(engines[1]._update_runner)


@pytest.mark.gpu
def test_graph_engine_captures_collectives_and_compiled_step_in_nccl_group(caplog):
    model = CountingModel()
    model.stem[2].p = 0  # compiled dropout draws other numbers
    dist.init_process_group("cpu:gloo,cuda:nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with use_graph_device("cuda") as device:
            engines = build_engine_pair(device, model, compile=True)
            assert_steps_match(engines, range(8), tolerance=1e-3)
    finally:
        dist.destroy_process_group()
    assert not [message for message in caplog.messages if "without" in message]
    assert count_replays(engines[1]._backward_runner) == 4


def run_diverging_rank(rank, store_path):
    """Rank 0 meets a new shape at step 7. Rank 1 begins to synchronize at step 9, and falls back."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store_path.as_uri(), timedelta(seconds=60), world_size=2, rank=rank)

    def make_batch(step):
        engines[1].model.synchronizes = rank == 1 and step >= 9
        return make_random_batch(step, 16 if rank == 0 and step >= 7 else 4)

    with use_graph_device("cpu") as device:
        engines = build_engine_pair(device, nominal_batch_size=4)
        assert_steps_match(engines, range(14), make_batch)
    weights = torch.cat([parameter.detach().flatten() for parameter in engines[1].model.parameters()])
    assert torch.equal(*all_gather_object(weights))
    runner = engines[1]._backward_runner
    assert count_replays(runner) == 6 if rank == 0 else "synchronizes" in runner.fallback_cause


def test_two_ranks_stay_equal_if_they_capture_and_fall_back_at_different_steps():
    context = multiprocessing.get_context("spawn")  # autograd's threads do not survive a fork
    processes = [context.Process(target=run_diverging_rank, args=(rank, Path("store").resolve())) for rank in (0, 1)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(timeout=120)
        process.kill()
    assert [process.exitcode for process in processes] == [0, 0]


def test_graph_engine_falls_back_for_direct_collective():
    def sum_across_ranks(module, inputs, output):
        dist.all_reduce(output.detach().sum())

    model = CountingModel()
    model.head.register_forward_hook(sum_across_ranks)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with use_graph_device("cpu") as device:
            engines = build_engine_pair(device, model)
            assert_steps_match(engines, range(3))
    finally:
        dist.destroy_process_group()
    assert "communicates with other ranks" in engines[1]._backward_runner.fallback_cause
