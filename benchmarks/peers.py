"""The peers' models, and the conversion of xraydet's weights and targets to them.

The functions need the environment of `make peers`. Importing the module puts the peers in offline mode.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from benchmarks.models import NUM_CLASSES
from xraydet.ops.boxes import box_cxcywh_to_xyxy, box_xyxy_to_cxcywh, scale_boxes
from xraydet.pretrained.transformers_rtdetr import convert_rtdetr, find_architecture
from xraydet.pretrained.ultralytics_models import convert_ultralytics_model
from xraydet.pretrained.weights import PretrainedWeights, StateDict
from xraydet.structures import Targets

os.environ.update(
    YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", HF_HUB_OFFLINE="1", ORT_DISABLE_TELEMETRY="1"
)
sys.modules["openvino_telemetry"] = None  # its import then fails, and OpenVINO falls back to a stub


def build_ultralytics_model(name: str, num_classes: int = NUM_CLASSES) -> Any:
    """Build the untrained model that Ultralytics describes in `name`.yaml."""
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel, RTDETRDetectionModel

    model_class = RTDETRDetectionModel if name.startswith("rtdetr") else DetectionModel
    model = model_class(f"{name}.yaml", nc=num_classes, verbose=False)
    model.args = get_cfg()
    return model


def build_torchvision_faster_rcnn(**options: Any) -> Any:
    """Build the untrained Faster R-CNN R50-FPN. `options` are those of torchvision's `FasterRCNN`."""
    from torchvision.models.detection import fasterrcnn_resnet50_fpn

    return fasterrcnn_resnet50_fpn(weights_backbone=None, num_classes=1 + NUM_CLASSES, **options)


def build_transformers_rtdetr(depth: int, *, freeze_norm: bool = False) -> Any:
    """Build the untrained RT-DETR with a ResNet of `depth` 18, 34 or 50."""
    from transformers import RTDetrConfig, RTDetrForObjectDetection, RTDetrResNetConfig

    hidden_sizes = [channels * (4 if depth == 50 else 1) for channels in (64, 128, 256, 512)]
    backbone_config = RTDetrResNetConfig(
        depths=[2, 2, 2, 2] if depth == 18 else [3, 4, 6, 3],
        hidden_sizes=hidden_sizes,
        layer_type="bottleneck" if depth == 50 else "basic",
        out_indices=[2, 3, 4],
    )
    config = RTDetrConfig(
        backbone_config=backbone_config,
        freeze_backbone_batch_norms=freeze_norm,
        encoder_in_channels=hidden_sizes[1:],
        hidden_expansion=1.0 if depth == 50 else 0.5,
        decoder_layers={18: 3, 34: 4, 50: 6}[depth],
        num_labels=NUM_CLASSES,
    )
    return RTDetrForObjectDetection(config)


def build_transformers_rtdetr_r18() -> Any:
    """Build RT-DETR-R18 with trainable BatchNorm layers that have xraydet's `eps` and `momentum`."""
    model = build_transformers_rtdetr(18)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eps = 1e-3
            module.momentum = 0.03
    return model


def predict_yolo_candidates(peer_model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return an Ultralytics YOLO's xyxy boxes [B, N, 4] and scores [B, N, K] at all anchors, for `images` in [0, 1]."""
    head = peer_model.model[-1]
    if hasattr(head, "one2one_cv2"):  # YOLOv10
        head.end2end = True
        with patch.object(head, "postprocess", lambda outputs: outputs):
            outputs = peer_model(images)[0]
        return outputs[..., :4], outputs[..., 4:]
    outputs = peer_model(images)[0].mT
    return box_cxcywh_to_xyxy(outputs[..., :4]), outputs[..., 4:]


def convert_to_ultralytics_batch(images: Tensor, targets: Targets) -> dict[str, Tensor]:
    """Return the argument of Ultralytics' loss for uint8 `images` [B, 3, H, W] and their `targets`."""
    image_indices, target_indices = torch.where(targets.valid)
    return {
        "img": images / 255,
        "batch_idx": image_indices.float(),
        "cls": targets.labels[image_indices, target_indices, None].float(),
        "bboxes": _get_normalized_cxcywh(images, targets)[image_indices, target_indices],
    }


def convert_to_transformers_labels(images: Tensor, targets: Targets) -> list[dict[str, Tensor]]:
    """Return the `labels` argument of transformers' RT-DETR for `images` [B, 3, H, W] and their `targets`."""
    rows = zip(_get_normalized_cxcywh(images, targets), targets.labels, targets.valid, strict=True)
    return [{"boxes": boxes[valid], "class_labels": labels[valid]} for boxes, labels, valid in rows]


def _get_normalized_cxcywh(images: Tensor, targets: Targets) -> Tensor:
    height, width = images.shape[-2:]
    return box_xyxy_to_cxcywh(scale_boxes(targets.boxes, 1 / width, 1 / height))


def copy_weights_to_ultralytics(model: Any, peer_model: Any) -> None:
    """Copy the parameters and buffers of an xraydet model into the same model of Ultralytics."""
    _copy_weights(model, peer_model, convert_ultralytics_model)


def copy_weights_to_transformers(model: Any, peer_model: Any) -> None:
    """Copy the parameters and buffers of xraydet's RT-DETR into transformers' RT-DETR."""
    config = peer_model.config.to_dict()
    _copy_weights(model, peer_model, partial(convert_rtdetr, config=config, architecture=find_architecture(config, {})))


def _copy_weights(model: nn.Module, peer_model: nn.Module, convert: Callable[[StateDict], PretrainedWeights]) -> None:
    """Invert the importer `convert`, by converting a state dict in which each element is its own index."""
    peer_tensors = {key: tensor for key, tensor in peer_model.state_dict().items() if tensor.is_floating_point()}
    values = torch.cat([tensor.flatten() for tensor in peer_tensors.values()])
    sizes = [tensor.numel() for tensor in peer_tensors.values()]
    index_chunks = torch.arange(len(values)).split(sizes)
    indices = {key: chunk.view(peer_tensors[key].shape) for key, chunk in zip(peer_tensors, index_chunks, strict=True)}
    converted_indices = convert(indices).state
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            values[converted_indices[key]] = tensor
    for tensor, chunk in zip(peer_tensors.values(), values.split(sizes), strict=True):
        tensor.copy_(chunk.view(tensor.shape))
