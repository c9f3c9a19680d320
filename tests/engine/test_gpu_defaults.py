"""The automatic options of a GPU run. They are resolved for a mock GPU, and executed on the CPU."""

from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import xraydet
from tests.helpers import (
    FORMAT_1_CHECKPOINT,
    MODEL_OVERRIDES,
    SOLVER_OVERRIDES,
    generate_benign_scans,
    get_tiny_overrides,
    load_train_config,
    make_synthetic_batch,
    run_command,
)
from tests.solver.helpers import build_tiny_model
from xraydet.acceleration.runtime import Runtime
from xraydet.checkpoint import Calibration, Checkpoint
from xraydet.data.images import write_image
from xraydet.engine import auto_options
from xraydet.engine.training_engine import build_training_engine
from xraydet.modeling import ENCODERS, Stage, build_detector
from xraydet.registry import META_ARCHITECTURES

CPU = Runtime.from_options("cpu")
GPU = Runtime(torch.device("cuda"), "bf16", "auto")


@ENCODERS.register("test_undeclared")
@ENCODERS.register("test_not_capture_safe", capture_safe=False)
class IdentityEncoder(Stage):
    def __init__(self, input_shapes):
        super().__init__()
        self.shapes = input_shapes

    def forward(self, features):
        return features


def build_engine(family, *, compile):
    overrides = [*SOLVER_OVERRIDES[family], "solver.batch_size=2", "solver.warmup_steps=1"]
    solver = load_train_config("data=synthetic", *overrides).solver
    return build_training_engine(build_tiny_model(family), solver, CPU, steps_per_epoch=2, seed=0, compile=compile)


@pytest.mark.parametrize("name", ["yolo11_ors", "yolo11n", "rpr_detr", "rtdetr_r18"])
def test_builtin_model_is_declared_capture_safe(name):
    spec = load_train_config("data=synthetic", f"model={name}").model.to_spec()
    assert all(metadata.get("capture_safe") for metadata in META_ARCHITECTURES.collect_metadata(spec))


def test_cuda_graphs_auto_is_on_for_builtin_model_on_gpu_only():
    model = build_tiny_model()
    assert GPU.resolve_cuda_graphs(model).cuda_graphs is True
    assert Runtime.from_options("cpu", cuda_graphs="auto").resolve_cuda_graphs(model).cuda_graphs is False


@pytest.mark.parametrize(("encoder", "expected"), [("test_undeclared", True), ("test_not_capture_safe", False)])
def test_cuda_graphs_and_compile_auto_are_on_unless_component_opts_out(encoder, expected):
    config = load_train_config("data=synthetic", *MODEL_OVERRIDES["yolo"])
    model = build_detector(config.model.model_copy(update={"encoder": {"name": encoder}}), 5)
    assert GPU.resolve_cuda_graphs(model).cuda_graphs is expected
    assert GPU._replace(cuda_graphs=True).resolve_cuda_graphs(model).cuda_graphs is True
    with patch.object(auto_options, "_is_compiler_available", return_value=True):
        assert auto_options.should_compile(config, GPU, model, 40_000) is expected
        assert not auto_options.should_compile(config, GPU._replace(cuda_graphs=False), model, 40_000)


@pytest.mark.parametrize(("batch_norm", "expected"), [("local", True), ("sync", False)])
def test_compile_auto_with_two_ranks_is_on_without_sync_batch_norm(batch_norm, expected):
    config = load_train_config("data=synthetic", f"solver.batch_norm={batch_norm}")
    with (
        patch.object(auto_options, "_is_compiler_available", return_value=True),
        patch.multiple("torch.distributed", is_initialized=lambda: True, get_world_size=lambda: 2),
    ):
        assert auto_options.should_compile(config, GPU, build_tiny_model(), 40_000) is expected


@pytest.mark.parametrize(
    ("overrides", "runtime", "remaining_steps", "expected"),
    [
        ([], GPU, 40_000, True),
        ([], GPU, 4_000, False),
        ([], CPU, 40_000, False),
        (["solver.max_minutes=5"], GPU, 40_000, False),
        (["compile=false"], GPU, 40_000, False),
        (["compile=true"], CPU, 1, True),
    ],
)
def test_compile_auto_is_on_for_long_gpu_run_only(overrides, runtime, remaining_steps, expected):
    config = load_train_config("data=synthetic", *overrides)
    model = build_tiny_model()
    with patch.object(auto_options, "_is_compiler_available", return_value=True):
        assert auto_options.should_compile(config, runtime, model, remaining_steps) is expected


def test_compile_auto_is_off_without_compiler(caplog):
    config = load_train_config("data=synthetic")
    model = build_tiny_model()
    with patch("torch.compile", side_effect=RuntimeError("No C compiler\nand more")), caplog.at_level("INFO"):
        assert not auto_options.should_compile(config, GPU, model, 40_000)
    assert caplog.messages[-1].endswith("No C compiler")


def test_compiled_step_keeps_target_shape_and_losses_when_box_count_grows(family):
    target_shapes = []

    def record_target_shapes(function, **_):
        def call_function(images, targets):
            target_shapes.append(targets.valid.shape)
            return function(images, targets)

        return call_function

    with patch("torch.compile", record_target_shapes):
        compiled_engine = build_engine(family, compile=True)
        eager_engine = build_engine(family, compile=False)
    batch = make_synthetic_batch(64, 2)
    for step, length in enumerate((4, 8, 4)):
        padded_batch = batch._replace(targets=batch.targets.pad_to_length(length))
        actual = compiled_engine.run_step(padded_batch, step)
        torch.testing.assert_close(actual, eager_engine.run_step(batch, step), rtol=1e-3, atol=1e-4)
    assert target_shapes == [(2, 8)] * 3


def test_skip_air_is_off_on_gpu_unless_requested_or_calibrated():
    checkpoint = Checkpoint.load(FORMAT_1_CHECKPOINT)
    preprocess = checkpoint.preprocess.model_copy(update={"skip_air": True})
    calibration = Calibration(false_alarm_rate=0.1, confidence=0.9, bags=30, views=1)
    for name, value in (("plain.pt", None), ("calibrated.pt", calibration)):
        checkpoint.model_copy(update={"preprocess": preprocess, "calibration": value}).save(Path(name))
    assert xraydet.load("plain.pt", device="cpu").preprocess.skip_air
    with patch.object(Runtime, "is_cuda", True):
        assert not xraydet.load("plain.pt", device="cpu").preprocess.skip_air
        assert xraydet.load("plain.pt", device="cpu", skip_air=True).preprocess.skip_air
        assert xraydet.load("calibrated.pt", device="cpu").preprocess.skip_air


def test_calibrate_on_gpu_keeps_stored_preprocessing():
    run_command("train", *get_tiny_overrides(), "skip_air=true", "output_dir=run")
    for index, image in enumerate(generate_benign_scans(4, size=64, first_seed=1000)):
        write_image(Path(f"benign/{index}.png"), image)
    with patch.object(Runtime, "is_cuda", True):
        overrides = ["false_alarm_rate=0.9", "confidence=0.5", "device=cpu", "output_dir=out"]
        run_command("calibrate", "checkpoint=run/best.pt", "source=benign", *overrides)
    assert Checkpoint.load("out/calibrated.pt").preprocess.skip_air
