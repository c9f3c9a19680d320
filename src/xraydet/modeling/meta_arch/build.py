"""Building a model from its config."""

import torch

from xraydet.config.base import DEFAULT_PAD_VALUE
from xraydet.config.model import ModelConfig
from xraydet.errors import UserError
from xraydet.modeling.meta_arch.base import DetectionModel
from xraydet.registry import META_ARCHITECTURES


def build_detector(
    config: ModelConfig,
    num_classes: int,
    *,
    pad_value: int = DEFAULT_PAD_VALUE,
    image_size: tuple[int, int] | None = None,
) -> DetectionModel:
    """Return a randomly initialized model in training mode.

    Args:
        config: The meta-architecture and its options.
        num_classes: The number of foreground classes.
        pad_value: The gray level with which images are padded to a multiple of the stride.
        image_size: The height and width of the training images. If given, a trial run checks the declared shapes.

    Raises:
        UserError: If a component or an option is unknown, or an output has the wrong shape.
    """
    spec = META_ARCHITECTURES.resolve_spec(config.to_spec())
    model = META_ARCHITECTURES.build(spec, num_classes)
    if not isinstance(model, DetectionModel):
        raise UserError(f"The meta-architecture '{config.name}' must be a subclass of xraydet.modeling.DetectionModel.")
    model.spec = ModelConfig.model_validate(spec)
    model.pad_value = pad_value
    model.is_capture_safe = all(metadata.get("capture_safe") for metadata in META_ARCHITECTURES.collect_metadata(spec))
    if image_size is not None:
        try:
            _check_output_shapes(model, num_classes, (2 * model.stride, 3 * model.stride))
        except (RuntimeError, AssertionError):  # a small input is faster, but a component may take only `image_size`
            _check_output_shapes(model, num_classes, image_size)
    return model


@torch.no_grad()
def _check_output_shapes(model: DetectionModel, num_classes: int, image_size: tuple[int, int]) -> None:
    """Run `model` on a blank image, without changing its statistics, its mode or the random state."""
    images = torch.zeros(1, 3, *image_size, dtype=torch.uint8)
    training_flags = {module: module.training for module in model.modules()}
    try:
        with torch.random.fork_rng(devices=[]):
            model.eval().check_shapes(images)
            boxes, scores = model.predict_boxes(images)
    finally:
        for module, is_training in training_flags.items():
            module.training = is_training
    if boxes.dim() != 3 or boxes.shape[2] != 4 or scores.shape != (1, boxes.shape[1], num_classes):
        raise UserError(
            f"For one image the model must predict boxes [1, N, 4] and scores [1, N, {num_classes}], but they are "
            f"{list(boxes.shape)} and {list(scores.shape)}."
        )
