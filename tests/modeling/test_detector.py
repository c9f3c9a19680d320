import numpy as np
import pytest
import torch
from torch import nn

import xraydet
from tests.helpers import (
    MODEL_OVERRIDES,
    build_seeded_model,
    get_tiny_overrides,
    load_train_config,
    make_synthetic_batch,
    run_command,
    write_file,
)
from xraydet.errors import UserError
from xraydet.modeling import (
    ATTENTION_BLOCKS,
    BACKBONES,
    ENCODERS,
    HEADS,
    META_ARCHITECTURES,
    NECKS,
    Candidates,
    DetectionModel,
    FeatureShape,
    Stage,
    build_detector,
)
from xraydet.structures import Targets

TINY_NECKS = [
    *({"name": name, "width": 32} for name in ("carafe", "ccfm", "fpn", "hwd", "rfpn", "wavelet_pool")),
    *({"name": name, "scale": "t"} for name in ("yolo11", "yolov5", "yolov9")),
]


@ENCODERS.register("misdeclared")
class MisdeclaredEncoder(Stage):
    def __init__(self, input_shapes, *, extra_channels: int = 0, stride_factor: int = 1):
        super().__init__()
        self.shapes = [FeatureShape(x.channels + extra_channels, x.stride * stride_factor) for x in input_shapes]

    def forward(self, features):
        return features


@ATTENTION_BLOCKS.register("pooling")
def build_pooling_block(channels):
    return nn.MaxPool2d(2)


@META_ARCHITECTURES.register("one_box")
class OneBoxModel(DetectionModel):
    def __init__(self, num_classes, *, box_side: float = 20.0):
        super().__init__()
        self.classifier = nn.Conv2d(3, num_classes, 1)
        self.box_side = box_side

    def compute_losses(self, images, targets):
        return {"class": (1 - self.predict_boxes(images).scores).mean()}

    def predict_boxes(self, images):
        scores = self.classifier(images / 255).mean((2, 3)).sigmoid()[:, None]
        return Candidates(torch.tensor([0, 0, self.box_side, self.box_side]).expand(images.shape[0], 1, 4), scores)


def build_checked_model(*overrides):
    config = load_train_config("data=synthetic", *overrides)
    return build_detector(config.model, 5, image_size=(64, 64))


def assert_all_parameters_get_gradients(module, losses):
    sum(losses.values()).backward()
    for name, parameter in module.named_parameters():
        assert not parameter.requires_grad or parameter.grad.isfinite().all(), name


def test_predict_boxes_accepts_any_image_size(family):
    model = build_seeded_model(*MODEL_OVERRIDES[family]).eval()
    for size in [(64, 64), (96, 224), (70, 131), (33, 40)]:
        boxes, scores = model.predict_boxes(torch.zeros(2, 3, *size, dtype=torch.uint8))
        assert boxes.shape == (2, scores.shape[1], 4)
        assert scores.shape[2] == 5
        assert boxes.isfinite().all()


def test_batch_without_boxes_gives_every_parameter_a_gradient(family):
    model = build_seeded_model(*MODEL_OVERRIDES[family])
    no_targets = Targets.collate([np.zeros((0, 4))] * 2, [np.zeros(0)] * 2)
    losses = model.compute_losses(make_synthetic_batch(64, 2).images, no_targets)
    assert losses["class"] > 0
    assert_all_parameters_get_gradients(model, losses)


@pytest.mark.parametrize("overrides", ["model=yolo11n model/backbone=resnet18", "model=rpr_detr model/neck=yolo11"])
def test_stages_of_both_families_can_be_combined(overrides):
    images, targets, _ = make_synthetic_batch(64, 2)
    assert sum(build_seeded_model(*overrides.split()).compute_losses(images, targets).values()).isfinite()


@pytest.mark.parametrize("level_count", [1, 2, 4, 5])
@pytest.mark.parametrize("neck_spec", TINY_NECKS, ids=lambda spec: spec["name"])
def test_neck_takes_any_number_of_levels(neck_spec, level_count):
    shapes = [FeatureShape(16 * (level + 1), 4 * 2**level) for level in range(level_count)]
    neck = NECKS.build(neck_spec, shapes)
    features = neck(
        [torch.randn(2, channels, 64 // stride, 64 // stride, requires_grad=True) for channels, stride in shapes]
    )
    assert [(x.shape[1], 64 // x.shape[2]) for x in features] == list(neck.shapes)
    assert_all_parameters_get_gradients(neck, {index: x.sum() for index, x in enumerate(features)})


@pytest.mark.parametrize("level_count", [1, 2, 4, 5])
@pytest.mark.parametrize(
    "spec", ["yolo11", {"name": "rtdetr", "width": 32, "layers": 1, "queries": 10, "denoising": 4}]
)
def test_head_takes_any_number_of_levels(spec, level_count):
    shapes = [FeatureShape(16 * (level + 1), 4 * 2**level) for level in range(level_count)]
    features = [torch.randn(2, channels, 64 // stride, 64 // stride) for channels, stride in shapes]
    targets = make_synthetic_batch(64, 2).targets
    head = HEADS.build(spec, shapes, 5)
    assert_all_parameters_get_gradients(head, head.loss(head(features, targets), targets))


@pytest.mark.parametrize(
    "spec", [{"name": "resnet"}, {"name": "rgcspelan"}, {"name": "yolo11"}, {"name": "timm", "model": "resnet10t"}]
)
@torch.no_grad()
def test_backbone_min_level_changes_only_returned_levels(spec):
    images = torch.rand(1, 3, 64, 64)
    default_backbone = BACKBONES.build(spec).eval()
    for min_level in (2, 4):
        backbone = BACKBONES.build(spec | {"min_level": min_level}).eval()
        backbone.load_state_dict(default_backbone.state_dict())
        features = backbone(images)
        assert [shape.stride for shape in backbone.shapes] == [2**level for level in range(min_level, 6)]
        assert [(x.shape[1], 64 // x.shape[2]) for x in features] == list(backbone.shapes)
        torch.testing.assert_close(features[-2:], default_backbone(images)[-2:])


@pytest.mark.parametrize("name", ["cbam", "eca", "gce", "se", "seam"])
def test_attention_block_trains_after_every_stage(name):
    attention = f"+model.attention={{backbone:[null,{name},null],encoder:{name},neck:{name}}}"
    model = build_checked_model(*MODEL_OVERRIDES["yolo"], attention)
    assert [isinstance(block, nn.Identity) for block in model.attention["backbone"].blocks] == [True, False, True]
    images, targets, _ = make_synthetic_batch(64, 2)
    assert_all_parameters_get_gradients(model, model.compute_losses(images, targets))


def test_shape_check_keeps_statistics_mode_and_random_state():
    config = load_train_config("data=synthetic", *MODEL_OVERRIDES["yolo"]).model
    states = []
    for image_size in (None, (64, 64)):
        torch.manual_seed(0)
        model = build_detector(config, 5, image_size=image_size)
        assert all(module.training for module in model.modules())
        states.append((model.state_dict(), torch.rand(1)))
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_model_is_capture_safe_only_if_all_nested_components_declare_it(family):
    assert build_seeded_model(*MODEL_OVERRIDES[family], "+model.attention.neck=se").is_capture_safe
    ATTENTION_BLOCKS.register("undeclared")(lambda channels: nn.Identity())
    assert not build_seeded_model(*MODEL_OVERRIDES[family], "+model.attention.neck=undeclared").is_capture_safe


def test_custom_meta_architecture_trains_and_loads():
    write_file("conf/model/one_box.yaml", "name: one_box\nbox_side: 30\n")
    overrides = [override for override in get_tiny_overrides() if not override.startswith("model")]
    run_command("train", "--config-dir", "conf", *overrides, "model=one_box", "skip_air=true", "output_dir=run")
    image = make_synthetic_batch(64, 1).images[0].permute(1, 2, 0).numpy()
    detections = xraydet.load("run/best.pt", threshold=0.01, skip_air=False)(image)
    assert detections.boxes.tolist() == [[0, 0, 30, 30]]


@pytest.mark.parametrize("gain", [1e-3, 1e5])
def test_detr_losses_stay_finite_when_activations_exceed_fp16_range(gain):
    model = build_seeded_model(*MODEL_OVERRIDES["detr"])
    images, targets, _ = make_synthetic_batch(64, 2)
    with torch.no_grad():
        model.head.layers[0].feedforward[0].weight *= gain
        model.encoder.attention.project.weight *= min(gain, 1e3)
    with torch.autocast("cpu", torch.float16):
        losses = model.compute_losses(images, targets)
    assert all(value.isfinite() and value.dtype == torch.float32 for value in losses.values())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("+model.head.nms=0.5", "no option 'nms'"),
        ("model.backbone.scale=q", "cannot take scale='q'"),
        ("model.neck.name=bifpn", "Unknown neck 'bifpn'"),
        ("model/neck=yolov13 model.backbone.min_level=4", "fuses three levels, but gets 2"),
        ("model.head.box_loss=siuo", "Unknown box loss 'siuo'. Did you mean 'siou'"),
        ("model.head.criterion=rtdetr", "criterion 'rtdetr' must take 1 positional"),
        ("+model.attention.head=se", "cannot take attention="),
        ("+model.attention.neck=[se,se]", "2 blocks for a stage with 3 levels"),
        ("+model.attention.neck=pooling", "attention after the neck returns feature maps"),
        ("~model/encoder +model.encoder={name:misdeclared,extra_channels:8}", "encoder MisdeclaredEncoder returns"),
        ("~model/encoder +model.encoder={name:misdeclared,stride_factor:2}", "encoder MisdeclaredEncoder returns"),
        ("model/backbone=timm model.backbone.model=resnet", "timm has no model"),
        ("model/backbone=timm model.backbone.model='hf-hub:timm/resnet18'", "timm has no model"),
    ],
)
def test_invalid_model_config_raises_user_error(overrides, message):
    with pytest.raises(UserError, match=message):
        build_checked_model(*overrides.split())
