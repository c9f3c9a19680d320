"""The DETR head's auxiliary dense head."""

import pytest
import torch

from tests.helpers import MODEL_OVERRIDES, build_seeded_model, make_synthetic_batch
from xraydet.evaluation.complexity import count_parameters
from xraydet.modeling import fuse_model

DENSE_TERMS = {"dense_box", "dense_class", "dense_dfl"}


def build_detr(dense_weight, num_classes=5):
    overrides = [*MODEL_OVERRIDES["detr"], f"model.head.dense_weight={dense_weight}"]
    return build_seeded_model(*overrides, num_classes=num_classes)


def compute_losses(model, image_indices=(0, 1)):
    images, targets, _ = make_synthetic_batch(64, 2)
    indices = list(image_indices)
    torch.manual_seed(0)
    return model.compute_losses(images[indices], type(targets)(*(tensor[indices] for tensor in targets)))


def test_dense_weight_adds_scaled_terms_and_keeps_the_others():
    plain_losses, unit_losses, half_losses = (compute_losses(build_detr(weight)) for weight in (0, 1, 0.5))
    assert unit_losses.keys() - plain_losses.keys() == DENSE_TERMS
    torch.testing.assert_close({name: unit_losses[name] for name in plain_losses}, plain_losses)
    for name in DENSE_TERMS:
        assert unit_losses[name] > 0
        torch.testing.assert_close(half_losses[name], unit_losses[name] / 2)


def test_dense_terms_do_not_grow_with_batch_size():
    model = build_detr(1)
    losses = compute_losses(model, [0, 1] * 2)
    repeated_losses = compute_losses(model, [0, 1] * 4)
    for name in DENSE_TERMS:
        assert repeated_losses[name].item() == pytest.approx(losses[name].item(), rel=1e-3)


def test_dense_terms_train_the_backbone_but_not_the_decoder():
    model = build_detr(1)
    losses = compute_losses(model)
    sum(losses[name] for name in DENSE_TERMS).backward()
    assert next(model.backbone.parameters()).grad.any()
    assert all(parameter.grad is None for parameter in model.head.layers.parameters())


@torch.no_grad()
def test_fused_model_equals_that_without_dense_head():
    model = build_detr(1)
    fused_model = fuse_model(model)
    expected_model = fuse_model(build_detr(0))
    assert model.head.dense_head is not None
    assert count_parameters(fused_model) == count_parameters(expected_model)
    images = make_synthetic_batch(64, 2).images
    torch.testing.assert_close(fused_model.predict_boxes(images), expected_model.predict_boxes(images))


def test_class_parameter_names_are_the_tensors_that_depend_on_the_class_count():
    model = build_detr(1)
    other_state = build_detr(1, num_classes=3).state_dict()
    expected_names = [name for name, tensor in model.state_dict().items() if tensor.shape != other_state[name].shape]
    assert sorted(model.get_class_parameter_names()) == sorted(expected_names)
