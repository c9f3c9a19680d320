"""Heat maps of a detector: Grad-CAM for each detection, and the mean activation of feature maps."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xraydet.data.classes import build_class_index, normalize_class_name
from xraydet.errors import UserError, format_suggestions
from xraydet.fonts import format_class_names
from xraydet.inference.backend import TorchBackend
from xraydet.inference.predictor import Predictor
from xraydet.inference.tiling import tile_image
from xraydet.ops.postprocess import MIN_SCORE, select_detections
from xraydet.structures import Detections, ResizePadTransform, stack_images


class HeatMap(NamedTuple):
    """One heat map of an image.

    Attributes:
        values: float32 [H, W] from 0 to 1, at the size of the original image.
        detection: The detection that it explains. Empty for a feature response.
        caption: The class and score of the detection, or the layer and stride of the feature map.
    """

    values: np.ndarray
    detection: Detections
    caption: str


def compute_grad_cam(
    predictor: Predictor,
    image: np.ndarray,
    *,
    layers: Sequence[str] = ("neck",),
    class_names: Sequence[str] | None = None,
    max_detections: int = 3,
    pooled: bool = False,
) -> list[HeatMap]:
    """Compute Grad-CAM for the highest-scoring detections, or for the best candidate if none reaches its threshold.

    Args:
        predictor: A predictor that was loaded from a checkpoint.
        image: uint8 RGB [H, W, 3].
        layers: Names from `model.named_modules()`. The heat is summed over all feature maps that they output.
        class_names: The classes to explain. By default, all.
        max_detections: The maximum number of heat maps.
        pooled: If false, each activation is weighted by its own gradient, so a heat map shows what one detection
            depends on. If true, each channel is weighted by its mean gradient, as in the original method for
            classifiers, which also highlights similar objects.
    """
    backend = _require_torch_backend(predictor)
    class_mask = _build_class_mask(predictor.classes, class_names)
    canvas, transform = _select_canvas(predictor, image)
    display_names = format_class_names(predictor.classes)
    with torch.inference_mode(False), torch.enable_grad():
        with _capture_activations(backend.model, layers) as features:
            batch_boxes, batch_scores = backend.model.predict_boxes(stack_images([canvas]).to(backend.runtime.device))
        scores = batch_scores[0]
        if not scores.requires_grad:
            raise UserError(
                f"The model's scores have no gradient with respect to layers=[{','.join(layers)}]. "
                "Choose other layers, or set method=features."
            )

        boxes = batch_boxes[0].numpy(force=True)
        masked_scores = scores.numpy(force=True) * class_mask
        rows, labels = select_detections(boxes, masked_scores, min_score=1e-30, nms_iou=backend.nms_iou)
        detections = Detections(transform.invert_boxes(boxes[rows]), masked_scores[rows, labels], labels)
        alarm_indices = np.flatnonzero(detections.scores >= np.array(predictor.thresholds)[labels])
        if len(alarm_indices):
            explained_indices = alarm_indices[:max_detections]
            caption_suffix = ""
        else:
            explained_indices = np.arange(len(detections))[:1]
            caption_suffix = ", below the threshold"

        heat_maps = []
        for index in explained_indices:
            activation_maps = _weight_by_gradients(features, scores[rows[index], labels[index]], pooled=pooled)
            values = _project_onto_image(activation_maps, canvas.shape[:2], transform)
            caption = f"{display_names[labels[index]]} {detections.scores[index]:.2f}{caption_suffix}"
            heat_maps.append(HeatMap(values, detections.select(slice(index, index + 1)), caption))
    return heat_maps


@torch.no_grad()
def compute_feature_responses(
    predictor: Predictor, image: np.ndarray, *, layers: Sequence[str] = ("neck",)
) -> list[HeatMap]:
    """Compute the mean absolute activation over the channels, for each feature map that `layers` output.

    The arguments are those of `compute_grad_cam`.
    """
    backend = _require_torch_backend(predictor)
    canvas, transform = _select_canvas(predictor, image)
    heat_maps = []
    for layer in layers:
        with _capture_activations(backend.model, [layer]) as features:
            backend.model(stack_images([canvas]).to(backend.runtime.device))
        for feature in features:
            response = feature.abs().mean(1, keepdim=True)
            values = _project_onto_image([response - response.min()], canvas.shape[:2], transform)
            stride = canvas.shape[1] // feature.shape[-1]
            heat_maps.append(HeatMap(values, Detections.create_empty(), f"{layer}, stride {stride}"))
    return heat_maps


def overlay_heat_map(image: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Blend `values` [H, W], colored from blue (0) to red (1), over the uint8 RGB `image` [H, W, 3].

    The image is converted to grayscale, since its own colors could be mistaken for heat.
    """
    heat = cv2.cvtColor(cv2.applyColorMap((255 * values).astype(np.uint8), cv2.COLORMAP_JET), cv2.COLOR_BGR2RGB)
    gray = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    return cv2.addWeighted(gray, 0.55, heat, 0.45, 0)


@contextmanager
def _capture_activations(model: nn.Module, layers: Sequence[str]) -> Iterator[list[Tensor]]:
    """Yield a list to which a forward pass in the block appends the feature maps [B, C, H, W] that `layers` output."""
    # Containers are never called, so their hooks would not run.
    modules = {
        name: module
        for name, module in model.named_modules()
        if name and not isinstance(module, nn.ModuleList | nn.ModuleDict)
    }
    features: list[Tensor] = []
    called_layers: set[str] = set()

    def format_layer_suggestions(layer: str) -> str:
        return format_suggestions(layer, (name for name in modules if name.count(".") < 2 and name != layer))

    def build_output_error(layer: str) -> UserError:
        stages = ", ".join(name for name in modules if "." not in name and name != layer)
        return UserError(
            f"The layer '{layer}' does not output feature maps [B, C, H, W]. "
            f"Set layers to other modules, such as {stages or 'its children'}."
        )

    def capture_output(layer: str, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        is_sequence = isinstance(output, list | tuple)
        tensors = output if is_sequence else [output]
        if not all(isinstance(tensor, Tensor) and tensor.dim() == 4 for tensor in tensors):
            raise build_output_error(layer)
        called_layers.add(layer)
        # The first copy receives only the gradient from later layers. The second protects it from in-place operations.
        captured = [tensor.clone().requires_grad_() for tensor in tensors]
        features.extend(captured)
        forwarded = [tensor.clone() for tensor in captured]
        return forwarded if is_sequence else forwarded[0]

    with ExitStack() as hooks:
        for layer in layers:
            if layer not in modules:
                raise UserError(f"The model has no layer '{layer}' (option layers). {format_layer_suggestions(layer)}")
            hooks.enter_context(modules[layer].register_forward_hook(partial(capture_output, layer)))
        yield features
    for layer in layers:
        if layer not in called_layers:
            raise build_output_error(layer)


def _weight_by_gradients(features: Sequence[Tensor], score: Tensor, *, pooled: bool) -> list[Tensor]:
    """Return the class activation map [1, 1, h, w] of each feature map [1, C, h, w] for the scalar `score`."""
    gradients = torch.autograd.grad(score, features, retain_graph=True, materialize_grads=True)
    activation_maps = []
    for feature, gradient in zip(features, gradients, strict=True):
        weights = gradient.mean((2, 3), keepdim=True) if pooled else gradient
        activation_maps.append((weights * feature.detach()).sum(1, keepdim=True).relu())
    return activation_maps


def _require_torch_backend(predictor: Predictor) -> TorchBackend:
    if not isinstance(predictor.backend, TorchBackend):
        raise UserError("Heat maps need a checkpoint (.pt), since an exported file does not expose its feature maps.")
    return predictor.backend


def _select_canvas(predictor: Predictor, image: np.ndarray) -> tuple[np.ndarray, ResizePadTransform]:
    """Return the uncropped network input and its transform. For a tiled image, that is the highest-scoring tile."""
    preprocess = predictor.preprocess.model_copy(update={"skip_air": False})
    tiles = tile_image(image, preprocess, predictor.backend.stride).tiles
    tile = tiles[0]
    if len(tiles) > 1:
        scores = [detections.scores[0] if detections else 0 for detections in predictor.detect_tiles(tiles, MIN_SCORE)]
        tile = tiles[int(np.argmax(scores))]
    return tile.preprocessed.pixels, tile.preprocessed.transform


def _build_class_mask(class_names: Sequence[str], selected_names: Sequence[str] | None) -> np.ndarray:
    """Return a bool mask over `class_names` that is true for `selected_names`, or everywhere if none is selected."""
    label_by_name = build_class_index(class_names)
    mask = np.zeros(len(class_names), bool)
    for name in selected_names or class_names:
        label = label_by_name.get(normalize_class_name(name))
        if label is None:
            raise UserError(f"The model has no class '{name}'. {format_suggestions(name, class_names)}")
        mask[label] = True
    return mask


def _project_onto_image(
    activation_maps: Sequence[Tensor], canvas_size: tuple[int, ...], transform: ResizePadTransform
) -> np.ndarray:
    """Sum maps [1, 1, h, w] at `canvas_size`, invert `transform`, and scale the result [H, W] to a maximum of 1."""
    upsampled = [F.interpolate(level, canvas_size, mode="bilinear")[0, 0] for level in activation_maps]
    canvas_values = torch.stack(upsampled).sum(0).numpy(force=True)
    scale_x, scale_y = transform.scale
    offset_x, offset_y = transform.offset
    # OpenCV's coordinates are those of pixel centers.
    image_to_canvas = np.array([[scale_x, 0, offset_x + scale_x / 2 - 0.5], [0, scale_y, offset_y + scale_y / 2 - 0.5]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    values = cv2.warpAffine(canvas_values, image_to_canvas, transform.original_size[::-1], flags=flags)
    return values / values.max() if values.max() > 0 else values
