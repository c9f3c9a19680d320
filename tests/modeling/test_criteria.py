"""The padded, vectorized assigners and criteria against reference implementations with loops."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchvision import ops

from tests.helpers import MODEL_OVERRIDES, build_seeded_model, make_synthetic_batch
from tests.modeling.random_boxes import make_random_boxes, make_random_targets
from xraydet.modeling.assigners import UNMATCHED, HungarianMatcher, TaskAlignedAssigner, task_aligned
from xraydet.modeling.box_losses import GIoULoss
from xraydet.modeling.criteria.rtdetr import QueryPredictions, RTDETRCriterion
from xraydet.modeling.denoising import build_denoising_queries
from xraydet.ops.boxes import box_cxcywh_to_xyxy, box_xyxy_to_cxcywh, compute_ciou, compute_giou
from xraydet.ops.postprocess import select_detections
from xraydet.structures import Targets


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_pairwise_giou_and_ciou_equal_torchvision():
    boxes1 = make_random_boxes(7)
    boxes2 = make_random_boxes(9)
    torch.testing.assert_close(compute_giou(boxes1[:, None], boxes2), ops.generalized_box_iou(boxes1, boxes2))
    torch.testing.assert_close(compute_ciou(boxes1[:, None], boxes2), ops.complete_box_iou(boxes1, boxes2))


@pytest.mark.parametrize(
    ("box_counts", "top_k", "alpha", "beta"), [((3, 0, 6), 10, 0.5, 6), ((1,), 13, 1, 4), ((20, 2), 10, 0.5, 6)]
)
@pytest.mark.parametrize("is_sparse", [False, True])
def test_task_aligned_assigner_equals_reference(box_counts, top_k, alpha, beta, is_sparse, monkeypatch):
    monkeypatch.setattr(task_aligned, "SPARSE_DEVICE_TYPES", ("cpu",) if is_sparse else ())
    targets = make_random_targets(box_counts, scale=96)
    points = torch.cartesian_prod(*[torch.arange(4.0, 96, 8)] * 2)
    logits = torch.randn(len(box_counts), len(points), 3)
    distances = 20 * torch.rand(len(box_counts), len(points), 4)
    boxes = torch.cat([points - distances[..., :2], points + distances[..., 2:]], -1)
    assigner = TaskAlignedAssigner(top_k=top_k, alpha=alpha, beta=beta)
    anchor_indices, target_indices, weights = assigner(logits, boxes, points, torch.full((len(points), 1), 8), targets)
    for image, count in enumerate(box_counts):
        target_boxes = targets.boxes[image, :count]
        is_inside = ((points > target_boxes[:, None, :2]) & (points < target_boxes[:, None, 2:])).all(-1)
        overlaps = ops.complete_box_iou(target_boxes, boxes[image]).clamp(min=0) * is_inside
        alignments = logits[image].sigmoid().T[targets.labels[image, :count]] ** alpha * overlaps**beta
        is_assigned = torch.zeros_like(is_inside).scatter(1, alignments.topk(top_k).indices, True) & (alignments > 0)
        for anchor in torch.where(is_assigned.sum(0) > 1)[0]:
            is_assigned[:, anchor] = torch.arange(count) == overlaps[:, anchor].argmax()
        alignments = alignments * is_assigned
        max_overlaps = (overlaps * is_assigned).amax(1, keepdim=True)
        expected = alignments * max_overlaps / (alignments.amax(1, keepdim=True) + 1e-9)
        actual = torch.zeros(targets.valid.shape[1], len(points))
        actual.index_put_((target_indices[image], anchor_indices[image]), weights[image], accumulate=True)
        torch.testing.assert_close(actual[:count], expected, atol=1e-5, rtol=1e-3)
        assert not actual[count:].any()


def test_hungarian_matcher_minimizes_total_cost():
    targets = make_random_targets((3, 0))
    matcher = HungarianMatcher()
    costs = matcher.compute_costs(torch.randn(2, 2, 5, 3), box_xyxy_to_cxcywh(make_random_boxes(2, 2, 5)), targets)
    matches = matcher(costs, targets.valid)
    for layer in range(2):
        best = min(itertools.permutations(range(5), 3), key=lambda queries: costs[layer, 0, range(3), queries].sum())
        assert matches[layer, 0].tolist() == [*best, UNMATCHED]
    assert (matches[:, 1] == UNMATCHED).all()


def test_rtdetr_criterion_equals_reference():
    targets = make_random_targets((2,))
    logits = torch.randn(1, 1, 4, 3)
    boxes = make_random_boxes(1, 1, 4)
    matches = torch.tensor([[[2, 0, UNMATCHED, UNMATCHED]]])
    actual = RTDETRCriterion(GIoULoss(), False)(QueryPredictions(logits, box_xyxy_to_cxcywh(boxes)), targets, matches)
    matched_boxes = boxes[0, 0, [2, 0]]
    target_boxes = targets.boxes[0, :2]
    soft_labels = torch.zeros(4, 3)
    weights = 0.75 * logits[0, 0].sigmoid() ** 2
    soft_labels[[2, 0], [0, 1]] = weights[[2, 0], [0, 1]] = ops.box_iou(matched_boxes, target_boxes).diag()
    expected = {
        "class": F.binary_cross_entropy_with_logits(logits[0, 0], soft_labels, weights, reduction="sum"),
        "l1": (box_xyxy_to_cxcywh(matched_boxes) - box_xyxy_to_cxcywh(target_boxes)).abs().sum(),
        "box": ops.generalized_box_iou_loss(matched_boxes, target_boxes, reduction="sum"),
    }
    torch.testing.assert_close({name: values[0] for name, values in actual.items()}, expected)


def test_loss_weights_scale_their_terms(family):
    doubled_weights = {
        "yolo": ["class_weight=1", "box_weight=15", "dfl_weight=3"],
        "detr": ["class_weight=2", "l1_weight=10", "box_weight=4"],
    }[family]
    images, targets, _ = make_synthetic_batch(64, 2)
    losses = build_seeded_model(*MODEL_OVERRIDES[family]).compute_losses(images, targets)
    model = build_seeded_model(*MODEL_OVERRIDES[family], *(f"model.head.{option}" for option in doubled_weights))
    assert all(value > 0 for value in losses.values())
    torch.testing.assert_close(model.compute_losses(images, targets), {name: 2 * x for name, x in losses.items()})


def test_denoising_groups_are_isolated_and_noise_is_bounded():
    queries = build_denoising_queries(
        make_random_targets((3, 1)), num_classes=3, budget=10, label_noise=0.25, box_noise=1.0
    )
    assert queries.group_count == 3
    assert queries.is_used.sum() == 18
    assert (queries.build_matches() != UNMATCHED).sum(1).tolist() == [9, 3]
    mask = queries.build_attention_mask(num_queries=4)
    assert mask[-4:, :-4].all()
    assert not mask[:, -4:].any()
    assert not mask[:6, :6].any()
    assert mask[:6, 6:-4].all()

    noisy_boxes = box_cxcywh_to_xyxy(queries.boxes)
    half_sizes = box_xyxy_to_cxcywh(queries.targets.boxes)[..., 2:].tile(2) / 2
    shifts = (noisy_boxes - queries.targets.boxes).abs() / half_sizes
    is_unclipped = queries.targets.valid[..., None] & (noisy_boxes > 1e-6) & (noisy_boxes < 1 - 1e-6)
    assert shifts[is_unclipped & queries.is_positive[:, None]].max() < 1
    assert 1 <= shifts[is_unclipped & ~queries.is_positive[:, None]].min() < shifts[is_unclipped].max() < 2


@pytest.mark.parametrize("min_score", [0.001, 0.9])
def test_select_detections_equals_classwise_torchvision_nms(min_score):
    boxes = make_random_boxes(2000, scale=300) - 100
    scores = torch.rand(2000, 3)
    indices, labels = select_detections(boxes.numpy(), scores.numpy(), min_score=min_score, nms_iou=0.5)
    survivors = [
        (float(scores[index, label]), int(index), label)
        for label in range(3)
        for index in ops.nms(boxes, scores[:, label], 0.5)
    ]
    expected = [[index, label] for score, index, label in sorted(survivors, reverse=True) if score >= min_score]
    assert np.c_[indices, labels].tolist() == expected[:300]


@pytest.mark.parametrize(("min_side", "expected_anchors"), [(0, set()), (16, {0, 1})])
def test_task_aligned_assigner_widens_box_between_anchors(min_side, expected_anchors):
    anchor_points = torch.tensor([[4.0, 4.0], [12.0, 4.0], [20.0, 4.0]])
    box = torch.tensor([6.0, 0.0, 10.0, 8.0])
    targets = Targets.collate([box[None].numpy()], [np.array([0])])
    assignment = TaskAlignedAssigner(min_side=min_side)(
        torch.zeros(1, 3, 1), box.expand(1, 3, 4), anchor_points, torch.full((3, 1), 8.0), targets
    )
    assert set(assignment.anchor_indices[assignment.weights > 0].tolist()) == expected_anchors
