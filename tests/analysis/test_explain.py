import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import xraydet
from tests.helpers import FORMAT_1_CHECKPOINT, get_error_message, randomize_batch_norm, run_command
from tests.modeling.test_model_zoo import build_tiny_model
from xraydet.analysis.heat_maps import compute_feature_responses, compute_grad_cam
from xraydet.checkpoint import Checkpoint
from xraydet.data.images import read_image
from xraydet.errors import UserError
from xraydet.modeling import fuse_model

IMAGE_PATH = FORMAT_1_CHECKPOINT.with_suffix(".png")


class PoolingPyramid(nn.Module):
    def forward(self, images):
        return [nn.functional.avg_pool2d(images / 255, stride) for stride in (4, 8, 16, 32)]


class PyramidOnlyModel(nn.Module):
    """A meta-architecture with four levels, and without `neck` or `head`. It predicts one box."""

    def __init__(self):
        super().__init__()
        self.pyramid = PoolingPyramid()
        self.unused = nn.Identity()

    def forward(self, images):
        return self.pyramid(images)

    def predict_boxes(self, images):
        score = torch.stack([feature.mean() for feature in self(images)]).mean()
        return torch.tensor([[[10.0, 10, 50, 50]]]), score.expand(1, 1, 3)


@pytest.fixture
def custom_predictor():
    predictor = xraydet.load(FORMAT_1_CHECKPOINT, device="cpu")
    predictor.backend.model = PyramidOnlyModel()
    return predictor


def crop_box(values, box):
    x1, y1, x2, y2 = box
    return values[y1:y2, x1:x2]


def test_grad_cam_peaks_inside_each_detection():
    image = np.pad(read_image(IMAGE_PATH), ((0, 0), (70, 0), (0, 0)), constant_values=252)  # so the canvas is padded
    predictor = xraydet.load(FORMAT_1_CHECKPOINT, device="cpu")
    detections = predictor(image)
    heat_maps = compute_grad_cam(predictor, image, max_detections=2)
    assert len(set(detections.labels[:2])) == len(heat_maps) == 2
    boxes = detections.boxes[:2].astype(int)
    for heat_map, box, other_box in zip(heat_maps, boxes, boxes[::-1], strict=True):
        assert heat_map.values.shape == image.shape[:2]
        row, column = np.unravel_index(heat_map.values.argmax(), heat_map.values.shape)
        assert box[0] <= column <= box[2]
        assert box[1] <= row <= box[3]
        assert crop_box(heat_map.values, other_box).mean() < crop_box(heat_map.values, box).mean()
    (pooled_map,) = compute_grad_cam(predictor, image, max_detections=1, pooled=True)
    assert (pooled_map.values > 0.1).sum() > (heat_maps[0].values > 0.1).sum()
    assert np.array_equal(predictor(image).boxes, detections.boxes)


def test_grad_cam_explains_best_candidate_without_detections(trained):
    checkpoint = Checkpoint.load(trained / "best.pt")
    for name, tensor in checkpoint.model.items():
        if name.endswith("running_var"):
            tensor.clamp_(min=1)  # otherwise a nearly untrained model may give an unfamiliar scan a score of 1
    checkpoint.save(Path("model.pt"))
    predictor = xraydet.load("model.pt", device="cpu", threshold=1)
    image = read_image(IMAGE_PATH)
    assert len(predictor(image)) == 0
    for layers in (["neck"], ["backbone.sections.1", "encoder"]):
        (heat_map,) = compute_grad_cam(predictor, image, class_names=["gun"], layers=layers)
        assert heat_map.caption.startswith("Gun")
        assert "below the threshold" in heat_map.caption
        assert heat_map.values.max() == 1
    captions = [heat_map.caption for heat_map in compute_feature_responses(predictor, image)]
    assert captions == [f"neck, stride {stride}" for stride in (8, 16, 32)]


@pytest.mark.parametrize("name", ["faster_rcnn_r50", "rtdetr_l", "yolov10n", "yolov13l"])
def test_grad_cam_of_baseline_reaches_every_stage(custom_predictor, name):
    custom_predictor.backend.model = fuse_model(randomize_batch_norm(build_tiny_model(f"model={name}")))
    custom_predictor.classes = list("abcde")
    custom_predictor.thresholds = [1.0] * 5
    image = read_image(IMAGE_PATH)
    for layer in ("backbone", "encoder", "neck"):
        (heat_map,) = compute_grad_cam(custom_predictor, image, layers=[layer])
        assert heat_map.values.max() == 1
    if name == "faster_rcnn_r50":  # its head sees only the neck's features within a proposal
        box_values = crop_box(heat_map.values, heat_map.detection.boxes[0].astype(int))
        assert box_values.sum() > 0.5 * heat_map.values.sum()


def test_heat_maps_support_custom_model_with_four_levels(custom_predictor):
    image = read_image(IMAGE_PATH)
    responses = compute_feature_responses(custom_predictor, image, layers=["pyramid"])
    assert [heat_map.caption for heat_map in responses] == [f"pyramid, stride {stride}" for stride in (4, 8, 16, 32)]
    (heat_map,) = compute_grad_cam(custom_predictor, image, layers=["pyramid"], max_detections=1)
    assert heat_map.values.max() == 1


@pytest.mark.parametrize(
    ("layer", "message"), [("neck", "no layer 'neck'.*pyramid"), ("unused", "'unused' does not output.*pyramid")]
)
def test_grad_cam_rejects_missing_or_uncalled_layer(custom_predictor, layer, message):
    with pytest.raises(UserError, match=message):
        compute_grad_cam(custom_predictor, read_image(IMAGE_PATH), layers=[layer])


@pytest.mark.parametrize(("layer", "message"), [("nek", "Did you mean 'neck'"), ("head", "does not output feature")])
def test_explain_rejects_invalid_layer(layer, message):
    options = [f"checkpoint={FORMAT_1_CHECKPOINT}", f"source={IMAGE_PATH}", f"layers=[{layer}]"]
    assert message in get_error_message("explain", *options)


def test_explain_draws_one_row_per_checkpoint(trained):
    # The first two paths differ only before their last three components.
    paths = [Path(sweep, "main", "0", "best.pt") for sweep in "ab"]
    for path in paths:
        path.parent.mkdir(parents=True)
        shutil.copy(FORMAT_1_CHECKPOINT, path)
    checkpoints = f"checkpoint=[{paths[0]},{paths[1]},{trained}/best.pt]"
    run_command("explain", f"checkpoint={paths[0]}", f"source={IMAGE_PATH}", "output_dir=one")
    run_command("explain", checkpoints, f"source={IMAGE_PATH}", "output_dir=three")
    single_row = read_image(Path("one/images", IMAGE_PATH.name))
    grid = read_image(Path("three/images", IMAGE_PATH.name))
    assert len(grid) == 3 * len(single_row)
    first_row, second_row, _ = np.split(grid, 3)
    assert not np.array_equal(first_row, second_row)  # the captions differ
