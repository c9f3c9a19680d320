"""What graph capture on a GPU requires of a model, checked on the CPU."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from tests.acceleration.emulated_graphs import is_synchronizing
from tests.helpers import (
    DENSE_MODEL_OVERRIDES,
    SOLVER_OVERRIDES,
    build_seeded_model,
    load_train_config,
    make_synthetic_batch,
)
from xraydet.acceleration.runtime import Runtime
from xraydet.engine.training_engine import build_training_engine
from xraydet.inference.backend import TorchBackend
from xraydet.modeling import BOX_LOSSES, box_losses, fuse_model
from xraydet.modeling.assigners import task_aligned
from xraydet.structures import Batch, Targets

CPU = Runtime.from_options("cpu")


def build_engine(family, runtime=CPU, **options):
    overrides = ["data=synthetic", *SOLVER_OVERRIDES[family], "solver.batch_size=2", "solver.warmup_steps=1"]
    model = build_seeded_model(*DENSE_MODEL_OVERRIDES[family])
    solver_config = load_train_config(*overrides).solver
    return build_training_engine(model, solver_config, runtime, steps_per_epoch=2, seed=0, **options)


def make_batches():
    """Return two batches with different numbers of boxes, and one without boxes."""
    images, targets, _ = make_synthetic_batch(64, 4)
    return [
        Batch(images[:2], Targets(*(tensor[:2] for tensor in targets))),
        Batch(images[2:], Targets(*(tensor[2:] for tensor in targets))),
        Batch(images[:2], Targets(*(torch.zeros_like(tensor[:2]) for tensor in targets))),
    ]


class SynchronizationRecorder(TorchDispatchMode):
    """Records the operators that would synchronize a GPU with its host."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if is_synchronizing(function, args):
            self.operators.append(function.__name__.partition(".")[0])
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@patch.object(task_aligned, "SPARSE_DEVICE_TYPES", ())  # as on a GPU
def test_training_step_synchronizes_only_for_matcher(family, precision):
    engine = build_engine(family, CPU._replace(precision=precision))
    batch = make_batches()[0]
    copy_to_cpu = torch.Tensor.cpu

    def record_copy(tensor):
        recorder.operators.append("cpu")
        return copy_to_cpu(tensor)

    with SynchronizationRecorder() as recorder, patch.object(torch.Tensor, "cpu", record_copy):
        engine.run_step(batch, 1)
        assert recorder.operators == {"yolo": [], "detr": ["cpu"]}[family]
        float(batch.targets.boxes[batch.targets.valid].sum())
    assert recorder.operators[-2:] == ["index", "_local_scalar_dense"]


def test_box_losses_do_not_synchronize():
    boxes = make_batches()[0].targets.boxes
    names = [name for name in BOX_LOSSES.get_names() if BOX_LOSSES.metadata[name].get("capture_safe")]
    losses = [BOX_LOSSES.build(name) for name in names]
    with SynchronizationRecorder() as recorder:
        for box_loss in losses:
            box_losses.compute_masked_box_loss(box_loss, boxes + 1, boxes, boxes[..., 2] > 0)
    assert len(losses) >= 8
    assert recorder.operators == []


def test_compiled_training_step_has_fewest_graphs_and_same_losses(family):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    with patch("torch.compile", partial(torch.compile, backend=counter)):
        compiled_engine = build_engine(family, compile=True)
    eager_engine = build_engine(family)
    for step, batch in enumerate(make_batches()):
        expected = eager_engine.run_step(batch, step)
        torch.testing.assert_close(compiled_engine.run_step(batch, step), expected, rtol=1e-3, atol=1e-4)
    # The graph that only leaves an autocast region after the matcher has no inputs.
    graphs_with_inputs = [graph for graph in counter.graphs if graph.graph.find_nodes(op="placeholder")]
    assert len(graphs_with_inputs) == {"yolo": 1, "detr": 2}[family]


def test_inference_compiles_to_one_graph(family):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    model = fuse_model(build_seeded_model(*DENSE_MODEL_OVERRIDES[family]))
    with patch("torch.compile", partial(torch.compile, backend=counter, fullgraph=True)):
        backend = TorchBackend(model, CPU, compile=True)
    for batch in make_batches():
        expected = model.predict_boxes(batch.images).scores.sum()
        torch.testing.assert_close(backend.infer(batch.images).scores.sum(), expected)
    assert counter.frame_count == 1
