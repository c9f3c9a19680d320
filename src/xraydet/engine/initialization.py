"""The model with which a new run starts."""

import torch
from torch import Tensor

from xraydet.config.schema import TrainConfig
from xraydet.modeling import DetectionModel, build_detector
from xraydet.pretrained import inherit_options, is_same_backbone, load_weights, transfer_weights


def build_initial_model(config: TrainConfig, class_names: list[str]) -> tuple[DetectionModel, Tensor | None]:
    """Return a seeded model with the tensors of `config.weights` that fit it, and their `seen` hashes."""
    weights = load_weights(config.weights) if config.weights else None
    model_config = inherit_options(config.model, weights.spec) if weights else config.model
    torch.manual_seed(config.seed)
    model = build_detector(model_config, len(class_names), pad_value=config.pad, image_size=config.image_size)
    if weights is None or not is_same_backbone(model.spec, weights.spec):
        model.load_pretrained_weights()
    if weights is None:
        return model, torch.zeros(0, dtype=torch.int64)
    transfer_weights(weights, model, class_names)
    return model, weights.seen
