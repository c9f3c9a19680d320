"""Every model in conf/model, at a tiny size."""

import pytest
import torch

from tests.acceleration.emulated_graphs import use_graph_device
from tests.engine.test_cuda_graph_engine import assert_steps_match, build_engine_pair, count_replays, make_scan_batches
from tests.helpers import (
    REPOSITORY_ROOT,
    load_train_config,
    make_synthetic_batch,
    randomize_batch_norm,
    shrink_model_spec,
)
from xraydet.acceleration.foreground import CropRegion
from xraydet.acceleration.inference_model import InferenceModel
from xraydet.config.model import ModelConfig
from xraydet.layers.channel_attention import SEAM
from xraydet.layers.hypergraph import FullPADGate
from xraydet.layers.pyramid import GCE
from xraydet.layers.resample import SNI, GSConvE
from xraydet.modeling import META_ARCHITECTURES, build_detector, fuse_model
from xraydet.ops.postprocess import select_detections

MODEL_NAMES = sorted(path.stem for path in (REPOSITORY_ROOT / "conf" / "model").glob("*.yaml"))
YOLO_FAMILIES = ["yolov5m", "yolov8n", "yolov9t", "yolov10n", "yolov12m", "yolov13l"]


def build_tiny_model(*overrides):
    config = load_train_config("data=synthetic", *overrides)
    spec = shrink_model_spec(META_ARCHITECTURES.resolve_spec(config.model.to_spec()))
    torch.manual_seed(0)
    model = build_detector(ModelConfig.model_validate(spec), 5)
    for module in model.modules():
        if isinstance(module, FullPADGate):
            torch.nn.init.ones_(module.gain)  # at 0, HyperACE has no effect
    return model


def assert_all_parameters_get_gradients(model):
    images, targets, _ = make_synthetic_batch(64, 2)
    losses = model.compute_losses(images, targets)
    assert all(value.isfinite() and value.dtype == torch.float32 for value in losses.values())
    sum(losses.values()).backward()
    for name, parameter in model.named_parameters():
        assert not parameter.requires_grad or parameter.grad.isfinite().all(), name


def assert_same_candidates(actual, expected, min_score=0.0):
    """Compare the candidates of one image in any order, since nearly tied queries and proposals may swap."""
    actual_rows, expected_rows = (
        torch.cat([boxes[0].flatten(1) / 100, scores[0] / expected.scores.max()], 1)
        for boxes, scores in (actual, expected)
    )
    assert actual_rows.shape == expected_rows.shape
    expected_rows = expected_rows[expected.scores[0].amax(1) >= min_score]
    assert torch.cdist(expected_rows, actual_rows, p=torch.inf).amin(1).max() < 1e-3


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_trains_and_keeps_outputs_when_optimized(name):
    model = build_tiny_model(f"model={name}")
    assert_all_parameters_get_gradients(model)
    state = model.state_dict()
    assert model.get_class_parameter_names()
    assert all(len(state[key]) >= 5 for key in model.get_class_parameter_names())

    randomize_batch_norm(model)
    images = make_synthetic_batch(96, 1).images[..., :64]
    with torch.no_grad():
        expected = model.predict_boxes(images)
        fused_model = fuse_model(model)
        assert_same_candidates(fused_model.predict_boxes(images), expected)
        inference_model = InferenceModel(fused_model)
        assert inference_model.has_sparse_boxes == name.startswith("yolo")
        min_score = float(expected.scores[0].amax(1).topk(3).values[-1])
        assert_same_candidates(inference_model(images, min_score=min_score), expected, min_score)


@pytest.mark.parametrize("name", YOLO_FAMILIES)
def test_yolo_trains_with_modules_of_both_papers_and_p2(name):
    overrides = ["model.encoder.pyramid=brsp", "model.encoder.attention=osem", "model.neck.resampling=rfpn"]
    model = build_tiny_model(f"model={name}", *overrides, "model.backbone.min_level=2")
    assert {GCE, SEAM, SNI, GSConvE} <= {type(module) for module in model.modules()}
    assert model.encoder.shapes == model.backbone.shapes
    assert [shape.stride for shape in model.neck.shapes] == [4, 8, 16, 32]
    assert_all_parameters_get_gradients(model)


@pytest.mark.parametrize("backbone", ["convnextv2", "efficientvit", "mobilenetv4"])
def test_timm_backbone_trains(backbone):
    assert_all_parameters_get_gradients(build_tiny_model("model=yolo11n", f"model/backbone={backbone}"))


@pytest.mark.parametrize("overrides", ["model=yolov12m", "model=yolov8n model/neck=yolov13"])
@torch.no_grad()
def test_model_with_global_attention_gets_whole_canvas_for_crop(overrides):
    model = fuse_model(randomize_batch_norm(build_tiny_model(*overrides.split())))
    crop = make_synthetic_batch(64, 1).images
    canvas = torch.nn.functional.pad(crop, (32, 0, 64, 32), value=model.pad_value)
    inference_model = InferenceModel(model)
    scores = inference_model(crop, CropRegion((160, 96), torch.tensor([[32, 64]]))).scores
    expected = model.predict_boxes(canvas).scores[0, : 20 * 12].unflatten(0, (20, 12))[8:16, 4:]
    # The head's two 3x3 convolutions see the crop's border.
    actual = scores[0, : 8 * 8].unflatten(0, (8, 8))
    torch.testing.assert_close(actual[2:-2, 2:-2], expected[2:-2, 2:-2], atol=0, rtol=1e-3)


def test_yolov10_heads_start_equal_and_only_one_to_many_head_trains_features():
    model = build_tiny_model("model=yolov10n")
    head = model.head
    torch.testing.assert_close(head.one_to_one.state_dict(), head.one_to_many.state_dict(), atol=0, rtol=0)
    assert (head.one_to_many.assigner.top_k, head.one_to_one.assigner.top_k) == (10, 1)
    images, targets, _ = make_synthetic_batch(64, 2)
    many_output, one_output = model(images, targets)
    many_loss = sum(head.one_to_many.loss(many_output, targets).values())
    one_loss = sum(head.one_to_one.loss(one_output, targets).values())
    torch.testing.assert_close(sum(head.loss((many_output, one_output), targets).values()), many_loss + one_loss)
    stem_weight = next(model.parameters())
    assert torch.autograd.grad(one_loss, stem_weight, allow_unused=True) == (None,)
    assert torch.autograd.grad(many_loss, stem_weight)[0].any()


@torch.no_grad()
def test_yolov10_reports_best_pairs_of_one_to_one_head_without_nms():
    model = randomize_batch_norm(build_tiny_model("model=yolov10n"))
    for parameter in model.head.one_to_many.classify.parameters():
        parameter.fill_(torch.nan)
    boxes, scores = fuse_model(model).predict_boxes(make_synthetic_batch(96, 1).images)
    rows, labels = select_detections(boxes[0].numpy(), scores[0].numpy(), min_score=0, nms_iou=model.nms_iou)
    assert scores[0, rows, labels].tolist() == scores.flatten().topk(300).values.tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("name", YOLO_FAMILIES)
def test_yolo_steps_under_cuda_graphs_match_eager_steps(name):
    batches = make_scan_batches()
    with use_graph_device("cuda") as device:
        # Backward kernels are not deterministic, so the rate is too low for their differences to grow.
        model = build_tiny_model(f"model={name}")
        engines = build_engine_pair(device, model, precision="bf16", optimizer="sgd", lr=1e-12, warmup_steps=0)
        assert_steps_match(engines, range(8), lambda step: batches[step % 3], tolerance=0.05)
    assert count_replays(engines[1]._backward_runner)
