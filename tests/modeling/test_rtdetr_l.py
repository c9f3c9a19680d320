"""RT-DETR-L has the size of Ultralytics' model, and takes the other models' stages."""

import pytest
import torch

from tests.helpers import build_seeded_model, load_train_config, make_synthetic_batch
from xraydet.evaluation.complexity import count_parameters
from xraydet.modeling import build_detector, fuse_model

TINY_OVERRIDES = ["model=rtdetr_l", "model.backbone.scale=t", "model.neck.width=32", "model.head.width=32"]


def test_rtdetr_l_has_expected_parameter_counts():
    config = load_train_config("data=synthetic", "model=rtdetr_l")
    with torch.device("meta"):
        model = build_detector(config.model, 5)
        fused_model = fuse_model(model)
    assert count_parameters(model) == {
        "backbone": 13_553_376,
        "encoder": 1_314_560,
        "neck": 10_636_288,
        "head": 7_312_127,
        "total": 32_816_351,
    }
    assert count_parameters(fused_model)["total"] == 31_994_015


@pytest.mark.parametrize(
    "overrides",
    [
        "model.encoder.width=32 model.backbone.min_level=2",
        "model/encoder=pola_cglu model.encoder.width=32 model/neck=rfpn",
        "model/encoder=yolo11_ors model/neck=wavelet_pool",
    ],
)
def test_rtdetr_l_with_other_stages_keeps_wide_neck_and_gives_gradients(overrides):
    model = build_seeded_model(*TINY_OVERRIDES, *overrides.split())
    assert model.spec.neck["expansion"] == 1
    assert len(model.head.layers) == 6
    batch = make_synthetic_batch(64, 2)
    sum(model.compute_losses(batch.images, batch.targets).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.backbone.parameters())
