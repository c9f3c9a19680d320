"""Running a detector on the foreground crop of an image, and not on the air around it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xraydet.modeling import Detector
from xraydet.modeling.stages import LastLevelEncoder
from xraydet.ops.grids import feature_map_to_tokens, get_spatial_size
from xraydet.structures import FeatureShape


class CropRegion(NamedTuple):
    """The position of a batch of crops on their canvases, in pixels. All values are multiples of every stride."""

    canvas_size: tuple[int, int]  # height and width
    corners: Tensor  # [B, 2] x and y of each crop's top left corner

    def pad_with_edges(self, feature_map: Tensor, stride: int) -> Tensor:
        """Pad a crop's feature map to the canvas by replicating its border, whose features are those of air."""
        return _slice_with_clamping(feature_map, -self.corners // stride, _divide_size(self.canvas_size, stride))

    def pad_with_zeros(self, feature_map: Tensor, stride: int) -> Tensor:
        """Pad a crop's feature map to the canvas with zeros."""
        bordered = F.pad(feature_map, (1, 1, 1, 1))
        return _slice_with_clamping(bordered, 1 - self.corners // stride, _divide_size(self.canvas_size, stride))

    def crop_feature_map(self, feature_map: Tensor, stride: int, crop_size: tuple[int, int]) -> Tensor:
        """Cut the crops, whose height and width are `crop_size` pixels, out of a feature map of the canvas."""
        return _slice_with_clamping(feature_map, self.corners // stride, _divide_size(crop_size, stride))

    def translate_boxes(self, boxes: Tensor) -> Tensor:
        """Convert xyxy `boxes` [B, N, 4] from the crops' coordinates to the canvases'."""
        return boxes + self.corners.tile(2)[:, None]


def extract_crop_features(model: Detector, crops: Tensor, region: CropRegion) -> list[Tensor]:
    """Return the head's input for `crops` [B, 3, H, W], at the size of the crops.

    The backbone and the neck run on the crops. The encoder and the attention blocks pool over the whole image, so they
    get feature maps that are padded to the canvas, as in training. If the backbone or the neck is not fully
    convolutional either, the crops themselves are padded, with the model's `pad_value`.
    """
    crop_size = get_spatial_size(crops)
    if not (model.backbone.is_fully_convolutional and model.neck.is_fully_convolutional):
        canvases = region.pad_with_zeros(crops.float() - model.pad_value, 1) + model.pad_value
        levels = zip(model.extract_features(canvases), model.neck.shapes, strict=True)
        return [region.crop_feature_map(x, shape.stride, crop_size) for x, shape in levels]

    def run_on_canvas(
        function: Callable[[list[Tensor]], list[Tensor]],
        features: list[Tensor],
        input_shapes: Sequence[FeatureShape],
        output_shapes: Sequence[FeatureShape],
        first_level: int = 0,
    ) -> list[Tensor]:
        features = list(features)
        for level in range(first_level, len(features)):
            features[level] = region.pad_with_edges(features[level], input_shapes[level].stride)
        features = list(function(features))
        for level in range(first_level, len(features)):
            features[level] = region.crop_feature_map(features[level], output_shapes[level].stride, crop_size)
        return features

    features = model.backbone(crops / 255)
    for name, stage in model.get_stages().items():
        if name == "encoder":
            first_level = len(features) - 1 if isinstance(stage, LastLevelEncoder) else 0
            features = run_on_canvas(stage, features, model.backbone.shapes, stage.shapes, first_level)
        elif name == "neck":
            features = stage(features)
        if model.has_attention(name):
            features = run_on_canvas(partial(model.apply_attention, name), features, stage.shapes, stage.shapes)
    return features


def _divide_size(size: tuple[int, int], stride: int) -> tuple[int, int]:
    return size[0] // stride, size[1] // stride


def _slice_with_clamping(feature_map: Tensor, origins: Tensor, size: tuple[int, int]) -> Tensor:
    """Return windows of `size` whose x and y start at `origins` [B, 2]. Indices outside the feature map are clamped."""
    batch_size, _, height, width = feature_map.shape
    device = feature_map.device
    rows = (origins[:, 1:] + torch.arange(size[0], device=device)).clamp(0, height - 1)
    columns = (origins[:, :1] + torch.arange(size[1], device=device)).clamp(0, width - 1)
    image_indices = torch.arange(batch_size, device=device)[:, None, None]
    token_indices = (image_indices * height + rows[:, :, None]) * width + columns[:, None]
    tokens = feature_map_to_tokens(feature_map).flatten(0, 1).index_select(0, token_indices.flatten())
    return tokens.unflatten(0, token_indices.shape).permute(0, 3, 1, 2)
