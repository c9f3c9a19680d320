"""The ResNet backbones compute timm's features from its weights."""

import pytest
import timm
import torch
from torch import nn

from xraydet.errors import UserError
from xraydet.modeling import BACKBONES, fuse_model


@pytest.mark.parametrize(("depth", "variant"), [(18, "d"), (18, "plain"), (50, "plain")])
@torch.no_grad()
def test_pretrained_resnet_gives_timm_features(monkeypatch, depth, variant):
    backbone = BACKBONES.build({"name": "resnet", "depth": depth, "variant": variant, "pretrained": True})
    reference = timm.create_model(backbone.timm_name, features_only=True, out_indices=(2, 3, 4)).eval()
    for module in reference.modules():
        if isinstance(module, nn.BatchNorm2d):  # small variances, at which epsilon matters
            module.running_var.uniform_(1e-3, 2e-3)
            module.running_mean.normal_(std=0.1)
            module.weight.uniform_(0.02, 0.03)
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: reference)
    backbone.load_pretrained_weights()
    images = torch.rand(1, 3, 64, 64)
    mean, std = (torch.tensor(reference.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    torch.testing.assert_close(backbone.eval()(images), reference((images - mean) / std))


@pytest.mark.parametrize("freeze_norm", [True, None])
def test_freeze_norm_keeps_statistics_and_parameters(freeze_norm):
    backbone = BACKBONES.build({"name": "resnet", "depth": 50, "width": 8, "freeze_norm": freeze_norm})
    backbone.eval().train()(torch.rand(2, 3, 64, 64))[-1].sum().backward()
    norms = [module for module in backbone.modules() if isinstance(module, nn.BatchNorm2d)]
    assert {not norm.running_mean.any() for norm in norms} == {bool(freeze_norm)}
    assert {norm.weight.grad is None for norm in norms} == {bool(freeze_norm)}
    assert not fuse_model(backbone).training


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pool": "haar"}, "No ImageNet weights fit a ResNet with pool=haar"),
        ({"timm_tag": "ra4_e3600_r224_in1k"}, "do not expect ImageNet's input normalization"),
        ({"timm_tag": "unknown"}, "cannot provide the weights of resnet18d.unknown"),
    ],
)
def test_unsuitable_pretrained_weights_raise_user_error(options, message):
    with pytest.raises(UserError, match=message):
        BACKBONES.build({"name": "resnet", "pretrained": True} | options).load_pretrained_weights()
