"""The box losses against torchvision, and against their papers' formulas for one pair of boxes."""

import math

import pytest
import torch
from torchvision import ops

from tests.helpers import MODEL_OVERRIDES, build_seeded_model, make_synthetic_batch
from tests.modeling.random_boxes import make_random_boxes
from xraydet.errors import UserError
from xraydet.modeling import BOX_LOSSES
from xraydet.modeling.box_losses import compute_masked_box_loss

BUILT_IN_LOSSES = ["iou", "giou", "diou", "ciou", "eiou", "siou", "wiou", "inner_iou"]

# Sizes 4x2 and 6x4, centers (2, 1) and (4, 2), intersection 3x2, enclosing box 7x4.
PREDICTED_BOX = torch.tensor([0.0, 0, 4, 2])
TARGET_BOX = torch.tensor([1.0, 0, 7, 4])
IOU_LOSS = 1 - 6 / 26
DISTANCE_PENALTY = 5 / 65
WIOU_V1 = math.exp(DISTANCE_PENALTY) * IOU_LOSS


def compute_expected_siou_loss():
    angle_cost = 1 - 2 * math.sin(math.asin(1 / math.sqrt(5)) - math.pi / 4) ** 2
    distance_cost = sum(1 - math.exp(-(2 - angle_cost) * ratio**2) for ratio in (2 / 7, 1 / 4))
    shape_cost = sum((1 - math.exp(-ratio)) ** 4 for ratio in (2 / 6, 2 / 4))
    return IOU_LOSS + (distance_cost + shape_cost) / 2


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("name", "reference"),
    [("giou", ops.generalized_box_iou_loss), ("diou", ops.distance_box_iou_loss), ("ciou", ops.complete_box_iou_loss)],
)
def test_box_loss_and_gradient_equal_torchvision(name, reference):
    predicted = make_random_boxes(50, scale=100).requires_grad_()
    target = make_random_boxes(50, scale=100)
    results = []
    for box_loss in (BOX_LOSSES.build(name), reference):
        losses = box_loss(predicted, target)
        results.append((losses, torch.autograd.grad(losses.sum(), predicted)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("iou", IOU_LOSS),
        ("eiou", IOU_LOSS + DISTANCE_PENALTY + (2 / 7) ** 2 + (2 / 4) ** 2),
        ("siou", compute_expected_siou_loss()),
        ({"name": "wiou", "version": 1}, WIOU_V1),
        ({"name": "wiou", "version": 2}, IOU_LOSS**0.5 * WIOU_V1),
        ("wiou", IOU_LOSS / (3 * 1.9 ** (IOU_LOSS - 3)) * WIOU_V1),
        # At half the size the boxes are 2x1 and 3x2, and intersect in 0.5x0.5.
        ({"name": "inner_iou", "ratio": 0.5, "base_loss": "diou"}, 1 - 0.25 / 7.75 + DISTANCE_PENALTY),
    ],
)
@pytest.mark.parametrize("scale", [0.05, 50])
def test_box_loss_equals_formula_at_any_scale(spec, expected, scale):
    box_loss = BOX_LOSSES.build(spec).eval()
    assert float(box_loss(scale * PREDICTED_BOX, scale * TARGET_BOX)) == pytest.approx(expected, rel=1e-4)


def test_wiou_running_mean_ignores_padding():
    box_loss = BOX_LOSSES.build({"name": "wiou", "momentum": 0.5})
    predicted = PREDICTED_BOX.expand(3, 4)
    target = torch.stack([TARGET_BOX, torch.zeros(4), torch.zeros(4)])
    compute_masked_box_loss(box_loss, predicted, target, torch.tensor([True, False, False]))
    compute_masked_box_loss(box_loss, predicted, target, torch.zeros(3, dtype=torch.bool))
    assert float(box_loss.mean_iou_loss) == pytest.approx((1 + IOU_LOSS) / 2)


@pytest.mark.parametrize("name", BUILT_IN_LOSSES)
def test_box_loss_is_zero_for_equal_boxes_and_finite_for_empty_ones(name):
    predicted = torch.stack([TARGET_BOX, torch.ones(4), 100 + TARGET_BOX]).requires_grad_()
    losses = BOX_LOSSES.build(name)(predicted, TARGET_BOX.expand(3, 4))
    losses.sum().backward()
    assert float(losses[0].detach()) == pytest.approx(0, abs=1e-6)
    assert losses[1:].min() > 0.5
    assert predicted.grad.isfinite().all()


def test_custom_box_loss_that_is_nan_on_padding_trains_in_either_head(family):
    @BOX_LOSSES.register("area_ratio")
    class AreaRatioLoss(torch.nn.Module):
        def forward(self, predicted_boxes, target_boxes):
            predicted_area, target_area = ((x[..., 2:] - x[..., :2]).prod(-1) for x in (predicted_boxes, target_boxes))
            return (predicted_area / target_area - 1).abs().sqrt()

    images, targets, _ = make_synthetic_batch(64, 2)
    model = build_seeded_model(*MODEL_OVERRIDES[family], "model.head.box_loss=area_ratio")
    losses = model.compute_losses(images, targets)
    sum(losses.values()).backward()
    assert losses[{"yolo": "box", "detr": "area_ratio"}[family]] > 0
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.requires_grad)


def test_box_loss_that_reduces_raises_user_error():
    boxes = make_random_boxes(3)
    with pytest.raises(UserError, match="MSELoss must return one value for each pair"):
        compute_masked_box_loss(torch.nn.MSELoss(), boxes, boxes, torch.ones(3, dtype=torch.bool))
