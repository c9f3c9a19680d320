"""Each inference optimization against the plain model."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import xraydet
from tests.helpers import (
    FORMAT_1_CHECKPOINT,
    MODEL_OVERRIDES,
    build_seeded_model,
    make_synthetic_batch,
    randomize_batch_norm,
)
from xraydet.acceleration.foreground import CropRegion
from xraydet.acceleration.inference_model import InferenceModel
from xraydet.acceleration.onednn import PrepackedConv, prepack_weights
from xraydet.acceleration.runtime import Runtime
from xraydet.acceleration.sparse_boxes import SparseBoxBranch
from xraydet.modeling import fuse_model


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def build_fused_model(*overrides):
    return Runtime.from_options("cpu").move_to_device(fuse_model(randomize_batch_norm(build_seeded_model(*overrides))))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(
    "overrides", ["model=yolo11_ors", "model=rpr_detr", "model=yolo11n model/backbone=efficientvit"]
)
def test_prepack_weights_keeps_outputs(overrides):
    model = build_fused_model(*overrides.split())
    prepacked_model = InferenceModel(model)
    prepack_weights(prepacked_model)
    images = make_synthetic_batch(96, 2).images[..., :64]
    assert any(isinstance(module, PrepackedConv) for module in prepacked_model.modules())
    for actual, expected in zip(prepacked_model(images), model.predict_boxes(images), strict=True):
        tolerance = 1e-4 * float(expected.max())
        torch.testing.assert_close(actual.sort(1).values, expected.sort(1).values, rtol=2e-3, atol=tolerance)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_prepacked_conv_shares_weights_between_input_shapes():
    conv = torch.nn.Conv2d(64, 64, 3, padding=1)
    prepacked = PrepackedConv(conv, "none")
    for width in range(4, 24):
        x = torch.randn(1, 8, width, 64).permute(0, 3, 1, 2)
        torch.testing.assert_close(prepacked(x), conv(x), atol=1e-4, rtol=0)
    assert len({id(weight) for weight in prepacked.weights_by_input.values()}) <= 5


def test_crop_region_pads_and_crops_feature_map():
    x = torch.randn(2, 3, 2, 3)
    region = CropRegion((40, 48), torch.tensor([[8, 16], [24, 0]]))
    padded = region.pad_with_edges(x, 8)
    assert torch.equal(padded[:1], F.pad(x[:1], (1, 2, 2, 1), mode="replicate"))
    assert torch.equal(region.pad_with_zeros(x, 8)[1:], F.pad(x[1:], (3, 0, 0, 3)))
    assert torch.equal(region.crop_feature_map(padded, 8, (16, 24)), x)


def test_crop_of_whole_canvas_equals_plain_model_with_attention_and_p2(family):
    attention = "+model.attention={backbone:se,encoder:eca,neck:cbam}"
    model = build_fused_model(*MODEL_OVERRIDES[family], attention, "model.backbone.min_level=2")
    images = make_synthetic_batch(96, 1).images
    actual = InferenceModel(model)(images, CropRegion((96, 96), torch.zeros(1, 2, dtype=torch.int64)))
    expected = model.predict_boxes(images)
    torch.testing.assert_close(actual.scores.sort(1).values, expected.scores.sort(1).values, atol=1e-5, rtol=2e-3)


@pytest.mark.parametrize("passing_count", [0, 1, 3, 11, 400])
def test_sparse_boxes_equal_dense_boxes_above_min_score(passing_count):
    model = build_fused_model(*MODEL_OVERRIDES["yolo"])
    images = make_synthetic_batch(320, 2).images[..., :288]
    inference_model = InferenceModel(model)
    dense = inference_model(images)
    torch.testing.assert_close(dense, model.predict_boxes(images), atol=0.01, rtol=1e-3)
    max_scores = dense.scores.amax(-1)
    min_score = float(max_scores.flatten().topk(passing_count).values[-1]) if passing_count else 1.0
    sparse = inference_model(images, min_score=min_score)
    passes = max_scores >= min_score
    torch.testing.assert_close(sparse.scores, dense.scores, atol=0, rtol=1e-6)
    torch.testing.assert_close(sparse.boxes[passes], dense.boxes[passes], atol=0.01, rtol=0)
    assert not torch.equal(sparse.boxes, dense.boxes)


def test_sparse_box_branch_equals_dense_at_feature_map_border():
    branch = SparseBoxBranch(build_fused_model(*MODEL_OVERRIDES["yolo"]).head.box[0])
    x = torch.randn(2, 32, 20, 30)
    indices = torch.tensor([[0, 31, 29, 570, 599, 1], [0, 315, 29, 570, 599, 30]])
    actual = branch.compute_at_locations(x.permute(0, 2, 3, 1), torch.stack([indices % 30, indices // 30], -1))
    expected = branch(x).flatten(2).mT.take_along_dim(indices[..., None], 1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_predict_stream_keeps_torch_thread_count():
    original_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        detector = xraydet.load(FORMAT_1_CHECKPOINT, device="cpu")
        paths = [FORMAT_1_CHECKPOINT.with_suffix(".png")] * 40
        predictions = detector.predict_stream(paths, 0.5, lambda *_: torch.get_num_threads())
        assert {prediction.callback_result for prediction in predictions} == {1}
        assert torch.get_num_threads() == ThreadPoolExecutor().submit(torch.get_num_threads).result() == 2
    finally:
        torch.set_num_threads(original_count)
