"""Faster R-CNN has the size, the losses and the detections of torchvision's."""

import signal

import numpy as np
import pytest
import torch
from torchvision.models import detection, resnet
from torchvision.models.detection.backbone_utils import BackboneWithFPN

import xraydet
from tests.engine.test_training import train_until_signal
from tests.helpers import (
    DATA_OVERRIDES,
    FORMAT_1_IMAGE,
    SHORT_RUN_OVERRIDES,
    assert_same_weights,
    build_seeded_model,
    make_synthetic_batch,
    run_command,
)
from xraydet.errors import UserError
from xraydet.evaluation.complexity import count_gflops, count_parameters
from xraydet.export.exported_model import InputSignature
from xraydet.export.onnx_graph import convert_to_onnx
from xraydet.modeling import fuse_model
from xraydet.modeling.rcnn.sampling import BoxSampler
from xraydet.ops.postprocess import select_detections
from xraydet.structures import Batch, Targets

MODEL = "model=faster_rcnn_r50"
TINY_MODEL = [
    *(MODEL, "model.backbone.depth=18", "model.backbone.width=8", "model.neck.width=8", "model.head.width=16"),
    *("model.rpn.train_proposals=60", "model.rpn.test_proposals=30", "model.head.samples=16"),
]
UNLIMITED_SAMPLES = 100_000  # every eligible box is drawn, so that the losses do not depend on the RNG


class PatchBackbone(torch.nn.Module):
    """One convolution for each level, which is traced much faster than a ResNet."""

    def __init__(self, shapes):
        super().__init__()
        self.shapes = shapes
        self.convs = torch.nn.ModuleList(torch.nn.Conv2d(3, channels, stride, stride) for channels, stride in shapes)

    def forward(self, images):
        return [conv(images) for conv in self.convs]


@pytest.fixture(scope="module")
def model_pair():
    """Return our model and torchvision's with equal weights. Both have a ResNet-18 and a narrow pyramid."""
    overrides = ["model.backbone.width=64", "model.head.width=1024", "model.head.canonical_side=56"]
    samples = [f"model.{stage}.samples={UNLIMITED_SAMPLES}" for stage in ("rpn", "head")]
    model = build_seeded_model(*TINY_MODEL, *overrides, *samples)
    return_layers = {f"layer{index + 1}": str(index) for index in range(4)}
    reference = detection.FasterRCNN(
        BackboneWithFPN(resnet.resnet18(), return_layers, [64, 128, 256, 512], 8),
        num_classes=6,
        _skip_resize=True,
        rpn_batch_size_per_image=UNLIMITED_SAMPLES,
        box_batch_size_per_image=UNLIMITED_SAMPLES,
        **{f"rpn_{phase}_nms_top_n_train": 60 for phase in ("pre", "post")},
        **{f"rpn_{phase}_nms_top_n_test": 30 for phase in ("pre", "post")},
    )
    reference.roi_heads.box_roi_pool.canonical_scale = 56  # so that a small image uses several levels
    reference.transform.resize = lambda image, target: (image, target)
    with torch.no_grad():
        for parameter in reference.rpn.parameters():
            parameter *= 5  # the default initialization hardly moves an anchor
        for parameter, source in zip(get_parameters_in_reference_order(model), reference.parameters(), strict=True):
            for part, source_part in split_like(source, parameter):
                part.copy_(source_part)
    return model, reference


def get_parameters_in_reference_order(model):
    """Return, for each of torchvision's parameters, the list of ours whose concatenation it is."""
    parameters = dict(model.named_parameters())
    names = [name for name in parameters if not name.startswith(("head.classifier", "head.regressor"))]
    backbone_names = [name for name in names if name.startswith("backbone")]
    names[: len(backbone_names)] = sorted(backbone_names, key=lambda name: (name.split(".")[2:4], "short_cut" in name))
    predictors = [
        [parameters[f"head.{layer}.background_{kind}"], parameters[f"head.{layer}.{kind}"]]
        for layer in ("classifier", "regressor")
        for kind in ("weight", "bias")
    ]
    return [[parameters[name]] for name in names] + predictors


def split_like(source, parts):
    chunks = source.flatten().split([part.numel() for part in parts])
    return [(part, chunk.view_as(part)) for part, chunk in zip(parts, chunks, strict=True)]


def make_batch_with_benign_image():
    """Return two images whose height is no multiple of the extra level's stride. Only the first has boxes."""
    images = make_synthetic_batch(128, 2).images[:, :, :96]
    boxes = np.array([[10, 12, 44, 40], [30, 5, 120, 90], [70, 60, 80, 90]], np.float32)
    return images, Targets.collate([boxes, boxes[:0]], [np.array([0, 4, 2]), np.zeros(0)])


def test_faster_rcnn_r50_has_expected_size():
    model = build_seeded_model(MODEL)
    counts = count_parameters(model)
    assert (counts["backbone"], counts["encoder"], counts["neck"]) == (23_508_032, 0, 3_344_384)
    assert counts["rpn"] + counts["head"] == 14_520_365
    assert counts["total"] == 41_372_781
    fused_model = fuse_model(model)
    assert count_parameters(fused_model)["total"] == 41_346_221
    assert count_gflops(fused_model, (640, 640))["total"] == pytest.approx(181.46, abs=0.01)


def test_losses_and_gradients_equal_torchvision(model_pair):
    model, reference = model_pair
    images, targets = make_batch_with_benign_image()
    losses = model.train().compute_losses(images, targets)
    annotations = [
        {"boxes": boxes[valid], "labels": labels[valid] + 1} for boxes, labels, valid in zip(*targets, strict=True)
    ]
    expected = reference.train()(list(images / 255), annotations)
    assert list(losses) == ["class", "box", "rpn_class", "rpn_box"]
    assert all(loss > 0 for loss in expected.values())
    torch.testing.assert_close(list(losses.values()), list(expected.values()), rtol=1e-4, atol=0)

    sum(losses.values()).backward()
    sum(expected.values()).backward()
    for parts, source in zip(get_parameters_in_reference_order(model), reference.parameters(), strict=True):
        gradient = torch.cat([part.grad.flatten() for part in parts])
        assert (gradient - source.grad.flatten()).norm() <= 0.01 * source.grad.norm()


@torch.no_grad()
def test_detections_equal_torchvision(model_pair):
    model, reference = model_pair
    images, _ = make_batch_with_benign_image()
    candidates = fuse_model(model).predict_boxes(images)
    for boxes, scores, expected in zip(*candidates, reference.eval()(list(images / 255)), strict=True):
        rows, labels = select_detections(boxes.numpy(), scores.numpy(), min_score=0.05, nms_iou=model.nms_iou)
        rows, labels = rows[:100], labels[:100]
        assert len(rows) > 10
        assert (labels + 1).tolist() == expected["labels"].tolist()
        torch.testing.assert_close(scores[rows, labels], expected["scores"], atol=1e-4, rtol=0)
        torch.testing.assert_close(boxes[rows], expected["boxes"], atol=1e-2, rtol=0)


def test_sampler_limits_positives_and_skips_ignored_boxes():
    overlapping = {"positive": [0, 0, 10, 10], "ignored": [0, 0, 10, 5], "negative": [20, 20, 30, 30]}
    boxes = torch.tensor(list(overlapping.values()), dtype=torch.float32).repeat_interleave(20, 0)[None]
    targets = Targets.collate([np.array([[0, 0, 10, 10]])] * 2 + [np.zeros((0, 4))], [[1], [1], []])
    valid = torch.ones(3, 60, dtype=torch.bool)
    valid[1, 43:] = False  # three negatives remain
    sampler = BoxSampler(16, 0.25, positive_iou=0.7, negative_iou=0.3)
    samples = sampler.draw_samples(boxes, targets, valid)
    assert samples.is_positive.sum(1).tolist() == [4, 4, 0]
    assert samples.valid.sum(1).tolist() == [16, 7, 16]
    assert (samples.indices[samples.is_positive] < 20).all()
    assert (samples.indices[:2][samples.valid[:2] & ~samples.is_positive[:2]] >= 40).all()
    assert not torch.equal(samples.indices, sampler.draw_samples(boxes, targets, valid).indices)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("box_count", [0, 3])
def test_mixed_precision_gives_every_parameter_a_finite_gradient(box_count, device):
    model = build_seeded_model(*TINY_MODEL).to(device)
    images, targets, _ = Batch(*make_batch_with_benign_image()).to(torch.device(device))
    targets.valid[:, box_count:] = False
    with torch.autocast(device, torch.bfloat16):
        assert model.predict_boxes(images).boxes.dtype == torch.float32
    with torch.autocast(device, torch.bfloat16):
        losses = model.compute_losses(images, targets)
    assert all(loss.dtype == torch.float32 for loss in losses.values())
    assert [bool(loss > 0) for loss in losses.values()] == [True, box_count > 0, True, box_count > 0]
    sum(losses.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("name", ["neck.output.3", "rpn.objectness", "rpn.deltas", "head.classifier"])
@torch.no_grad()
def test_nan_in_any_stage_reaches_the_scores(name):
    model = build_seeded_model(*TINY_MODEL).eval()
    model.get_submodule(name).bias[0] = torch.nan
    assert model.predict_boxes(make_synthetic_batch(64, 1).images).scores.isnan().any()


def test_losses_are_normalized_by_the_samples_of_all_ranks(monkeypatch):
    model = build_seeded_model(*TINY_MODEL)
    batch = make_batch_with_benign_image()
    torch.manual_seed(0)
    local_losses = model.compute_losses(*batch)
    # The other of two ranks has three times as many samples, so the mean count is twice this rank's.
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda count: count.mul_(4))
    torch.manual_seed(0)
    torch.testing.assert_close(model.compute_losses(*batch), {name: loss / 2 for name, loss in local_losses.items()})


def test_plus_recipe_resumes_exactly_and_detects():
    overrides = ["experiment=rpr_detr_plus", *TINY_MODEL, *DATA_OVERRIDES, *SHORT_RUN_OVERRIDES, "device=cpu"]
    overrides.append("solver.epochs=1")
    run_command("train", *overrides, "output_dir=uninterrupted")
    train_until_signal(1, signal.SIGTERM, *overrides, "output_dir=resumed")
    run_command("train", "resume=resumed")
    assert_same_weights("resumed", "uninterrupted")
    assert len(xraydet.load("resumed/best.pt", threshold=0.01)(FORMAT_1_IMAGE)) > 0


@torch.no_grad()
def test_onnx_graph_has_dynamic_batch_and_image_size():
    onnx_format = pytest.importorskip("xraydet.export.formats.onnx")
    model = build_seeded_model(*TINY_MODEL, "model.backbone.min_level=4", "model.rpn.anchor_scale=2").eval()
    model.backbone = PatchBackbone(model.backbone.shapes)
    for parameter in model.rpn.parameters():
        parameter *= 10  # objectness must differ by more than the rounding errors
    graph = convert_to_onnx(model, "fp32", InputSignature(model.stride, has_crop_inputs=False, has_min_score=False))
    session = onnx_format.onnxruntime.InferenceSession(graph.SerializeToString())
    for shape in [(1, 32, 64, 3), (3, 96, 160, 3)]:  # the first has fewer anchors on a level than `test_proposals`
        images = torch.randint(256, shape, dtype=torch.uint8)
        boxes, scores = map(torch.from_numpy, session.run(None, {"images": images.numpy()}))
        expected = model.predict_boxes(images.permute(0, 3, 1, 2))
        is_valid = expected.scores.any(2)
        torch.testing.assert_close(scores, expected.scores, atol=1e-4, rtol=0)
        torch.testing.assert_close(boxes[is_valid], expected.boxes[is_valid], atol=0.01, rtol=0)


def test_paper_modules_fit_by_overrides():
    modules = ["model/encoder=yolo11_ors", "model.encoder.scale=t", "model/neck=rfpn", "model.neck.width=32"]
    model = build_seeded_model(*TINY_MODEL, *modules, "model.attention.neck=se")
    sum(model.compute_losses(*make_batch_with_benign_image()).values()).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.neck.name=yolo11", "channels .* must therefore be equal"),
        ("model.rpn.negative_iou=0.8", "negative_iou=0.8 must not exceed positive_iou=0.7"),
        ("model.head.name=yolo11", "Unknown RoI head 'yolo11'"),
    ],
)
def test_invalid_config_raises_user_error(overrides, message):
    tiny_overrides = [override for override in TINY_MODEL if not override.startswith(("model.neck", "model.head"))]
    with pytest.raises(UserError, match=message):
        build_seeded_model(*tiny_overrides, overrides)
