"""Check that each baseline, with a peer's weights imported by `weights=`, has that peer's size and outputs.

make peers && .venv-peers/bin/python -m benchmarks.parity [CASE ...]

YOLO11n and RT-DETR-R18 are also compared in training. YOLOv12 and YOLOv13 exist only in forks of Ultralytics
(sunsmarterjie/yolov12 and iMoonLab/yolov13), so name their cases, with a checkout of that fork in PYTHONPATH.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from tabulate import tabulate
from torch import Tensor, nn

import xraydet
from benchmarks import peers
from benchmarks.models import NUM_CLASSES
from xraydet.acceleration.runtime import Runtime
from xraydet.data.synthetic_generator import generate_bag
from xraydet.engine.initialization import build_initial_model
from xraydet.modeling.denoising import DenoisingQueries
from xraydet.structures import Targets, stack_images

TOLERANCE = 1e-3
IMAGE_WIDTH = 320
IMAGE_HEIGHT = 288  # not square, so that swapped axes are detected
TRANSFORMERS_LOSS_NAMES = {"class": "loss_vfl", "l1": "loss_bbox", "giou": "loss_giou"}


class Comparison(NamedTuple):
    """One quantity, as computed by xraydet (`actual`) and by the peer (`expected`)."""

    quantity: str
    actual: Tensor
    expected: Tensor

    def compute_max_error(self) -> float:
        """Return the largest difference, which is relative where `expected` exceeds 1 and absolute elsewhere."""
        errors = (self.actual - self.expected).abs() / self.expected.abs().clamp(min=1)
        return float(errors.max().detach())


def make_parity_batch() -> tuple[Tensor, Targets]:
    """Return four synthetic bags, one of them benign. No box is under 16 pixels, which Ultralytics would enlarge."""
    bags = [generate_bag(np.random.default_rng(seed), IMAGE_WIDTH, 4, 0.3) for seed in range(4)]
    images = stack_images([bag.image for bag in bags])[:, :, :IMAGE_HEIGHT].contiguous()
    targets = Targets.collate([bag.boxes for bag in bags], [bag.labels for bag in bags])
    has_targets = targets.valid.any(dim=1)
    assert has_targets.any()
    assert not has_targets.all()
    return images, targets._replace(boxes=targets.boxes.clamp(max=IMAGE_HEIGHT))


@torch.no_grad()
def randomize_weights(peer_model: nn.Module, images: Tensor) -> None:
    """Make every tensor of `peer_model` affect its output, and leave it in eval mode.

    Noise is added to all trainable parameters, since some are initialized to zero. Each BatchNorm, frozen or not, gets
    random affine parameters, and statistics near those of `images`.
    """

    def set_statistics(norm: Any, inputs: tuple[Tensor]) -> None:
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
        norm.running_mean.copy_(mean + 0.1 * variance.sqrt() * torch.randn_like(mean))
        norm.running_var.copy_(variance * (1 + torch.rand_like(variance)))
        norm.weight.uniform_(0.5, 1)
        norm.bias.normal_(std=0.1)

    for parameter in peer_model.parameters():
        if parameter.requires_grad:
            parameter += (0.02 if parameter.dim() else 0.5) * torch.randn_like(parameter)  # YOLOv13's gates are scalars
    for embedding in _list_padded_embeddings(peer_model):
        embedding.weight[embedding.padding_idx] = 0  # as in a trained model, where it gets no gradient
    norms = [module for module in peer_model.modules() if hasattr(module, "running_var")]
    hooks = [norm.register_forward_pre_hook(set_statistics) for norm in norms]
    peer_model.eval()(images / 255)
    for hook in hooks:
        hook.remove()


def import_weights(peer_model: Any, overrides: str) -> Any:
    """Save `peer_model` in its library's format, and return the model with which `train` starts from that."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "weights")
        if hasattr(peer_model, "save_pretrained"):
            peer_model.save_pretrained(path)
        else:
            torch.save(peer_model.state_dict(), path)
        config = xraydet.load_config(["data=synthetic", "image_size=64", *overrides.split(), f"weights={path}"])
        model, _ = build_initial_model(config, [f"class {label}" for label in range(NUM_CLASSES)])
    return model.eval()


def count_peer_parameters(peer_model: nn.Module) -> int:
    """Count the affine buffers of frozen BatchNorm too, but not an embedding's row for padding."""
    frozen_tensors = [tensor for name, tensor in peer_model.named_buffers() if name.endswith((".weight", ".bias"))]
    count = sum(tensor.numel() for tensor in (*peer_model.parameters(), *frozen_tensors))
    return count - sum(embedding.embedding_dim for embedding in _list_padded_embeddings(peer_model))


def _list_padded_embeddings(peer_model: nn.Module) -> list[Any]:
    return [module for module in peer_model.modules() if getattr(module, "padding_idx", None) is not None]


def compare_yolo(model: Any, peer_model: Any, images: Tensor) -> Iterator[Comparison]:
    boxes, scores = model.predict_boxes(images)
    peer_boxes, peer_scores = peers.predict_yolo_candidates(peer_model, images / 255)
    yield Comparison("boxes", boxes / IMAGE_WIDTH, peer_boxes / IMAGE_WIDTH)
    yield Comparison("logits", scores.logit(), peer_scores.logit())


def compare_rtdetr(model: Any, peer_model: Any, images: Tensor) -> Iterator[Comparison]:
    predictions = model(images).predictions
    outputs = peer_model(images / 255)
    is_ultralytics = isinstance(outputs, tuple)
    peer_boxes = outputs[1][0][-1] if is_ultralytics else outputs.pred_boxes
    peer_logits = outputs[1][1][-1] if is_ultralytics else outputs.logits
    yield from _compare_unordered(predictions.boxes[-1], predictions.logits[-1], peer_boxes, peer_logits)


def compare_faster_rcnn(model: Any, peer_model: Any, images: Tensor) -> Iterator[Comparison]:
    """Compare each of torchvision's detections with the nearest candidate."""
    boxes, scores = model.predict_boxes(images)
    for index, detections in enumerate(peer_model(images / 255)):
        assert len(detections["labels"])
        peer_scores = nn.functional.one_hot(detections["labels"] - 1, NUM_CLASSES) * detections["scores"][:, None]
        peer_boxes = detections["boxes"] / IMAGE_WIDTH
        yield from _compare_unordered(boxes[index] / IMAGE_WIDTH, scores[index], peer_boxes, peer_scores, "scores")


def _compare_unordered(
    boxes: Tensor, scores: Tensor, peer_boxes: Tensor, peer_scores: Tensor, quantity: str = "logits"
) -> Iterator[Comparison]:
    """Pair each of the peer's predictions with the nearest of ours, since near ties can change their order."""
    distances = torch.cdist(torch.cat([peer_boxes, peer_scores], -1), torch.cat([boxes, scores], -1), p=1)
    indices = distances.argmin(-1, keepdim=True)
    yield Comparison("boxes", boxes.take_along_dim(indices, -2), peer_boxes)
    yield Comparison(quantity, scores.take_along_dim(indices, -2), peer_scores)


def compare_yolo_training(model: Any, peer_model: Any, images: Tensor, targets: Targets) -> Iterator[Comparison]:
    # The same memory format gives the same rounding. Otherwise a near tie in SPPF's max pooling can route a gradient
    # to a different location.
    runtime = Runtime.from_options("cpu")
    model = runtime.move_to_device(model)
    peer_model = runtime.move_to_device(peer_model)
    losses = model.train().compute_losses(images, targets)
    peer_losses = peer_model.train().loss(peers.convert_to_ultralytics_batch(images, targets))[0]
    for loss, peer_loss in zip(losses.values(), peer_losses, strict=True):
        yield Comparison("losses", loss, peer_loss)
    gradient = _compute_first_layer_gradient(model, sum(losses.values()))
    yield Comparison("first gradient", gradient, _compute_first_layer_gradient(peer_model, peer_losses.sum()))


def compare_rtdetr_training(model: Any, peer_model: Any, images: Tensor, targets: Targets) -> Iterator[Comparison]:
    outputs = model.train()(images, targets)
    losses = model.head.loss(outputs, targets)
    with _patch_denoising_queries(outputs.denoising_queries):
        peer_outputs = peer_model.train()(images / 255, labels=peers.convert_to_transformers_labels(images, targets))
    for name, loss in losses.items():
        yield Comparison("losses", loss, _sum_transformers_losses(peer_outputs.loss_dict, name))
    yield Comparison("losses", sum(losses.values()), peer_outputs.loss)


def _sum_transformers_losses(peer_losses: dict[str, Tensor], name: str) -> Tensor:
    """Return transformers' value of xraydet's loss term `name`. It reports `aux_*` and `dn_*` layer by layer."""
    group, _, term = name.rpartition("_")
    peer_name = TRANSFORMERS_LOSS_NAMES[term]
    if not group:
        return peer_losses[peer_name]
    return sum(loss for key, loss in peer_losses.items() if key.startswith(f"{peer_name}_{group}"))


def _patch_denoising_queries(queries: DenoisingQueries) -> AbstractContextManager[Any]:
    """Make transformers use xraydet's noised labels and boxes, with its own group layout and attention mask."""
    from transformers.models.rt_detr import modeling_rt_detr

    original_function = modeling_rt_detr.get_contrastive_denoising_training_group

    def build_denoising_group(**arguments: Any) -> Any:
        _, _, attention_mask, layout = original_function(**arguments)
        class_embedding = arguments["class_embed"]
        is_valid = queries.targets.valid[:, queries.is_used]
        labels = queries.labels[:, queries.is_used].masked_fill(~is_valid, class_embedding.padding_idx)
        box_logits = modeling_rt_detr.inverse_sigmoid(queries.boxes[:, queries.is_used])
        return class_embedding(labels), box_logits, attention_mask, layout

    return patch.object(modeling_rt_detr, "get_contrastive_denoising_training_group", build_denoising_group)


def _compute_first_layer_gradient(model: nn.Module, loss: Tensor) -> Tensor:
    """Return the gradient of `loss` with respect to the first parameter, scaled to a maximum magnitude of 1."""
    (gradient,) = torch.autograd.grad(loss, next(model.parameters()))
    return gradient / gradient.abs().max()


class Case(NamedTuple):
    """A peer's model, and the overrides that select the same model in xraydet."""

    library: str
    overrides: str
    build_peer_model: Callable[[], Any]
    compare_outputs: Callable[..., Iterator[Comparison]]
    compare_training: Callable[..., Iterator[Comparison]] | None = None


def _define_ultralytics_case(name: str, overrides: str, *comparisons: Any, library: str = "Ultralytics") -> Case:
    return Case(library, overrides, partial(peers.build_ultralytics_model, name), *(comparisons or [compare_yolo]))


def _define_transformers_case(depth: int, overrides: str, *comparisons: Any, freeze_norm: bool = False) -> Case:
    build_peer_model = partial(peers.build_transformers_rtdetr, depth, freeze_norm=freeze_norm)
    return Case("transformers", overrides, build_peer_model, compare_rtdetr, *comparisons)


CASES = {
    **{name: _define_ultralytics_case(name, f"model={name}") for name in ("yolov5m", "yolov8n", "yolov8m", "yolov9t")},
    "yolov10n": _define_ultralytics_case("yolov10n", "model=yolov10n"),
    "yolo11n": _define_ultralytics_case("yolo11n", "model=yolo11n", compare_yolo, compare_yolo_training),
    "yolo11m": _define_ultralytics_case("yolo11m", "model=yolo11m"),
    "rtdetr_l": _define_ultralytics_case("rtdetr-l", "model=rtdetr_l", compare_rtdetr),
    "rtdetr_r18": _define_transformers_case(18, "model=rtdetr_r18", compare_rtdetr_training),
    "rtdetr_r34": _define_transformers_case(34, "model=rtdetr_r18 model/backbone=resnet34"),
    "rtdetr_r50": _define_transformers_case(
        50, "model=rtdetr_l model/backbone=resnet18 model.backbone.depth=50", freeze_norm=True
    ),
    "faster_rcnn_r50": Case(
        "torchvision",
        "model=faster_rcnn_r50",
        partial(peers.build_torchvision_faster_rcnn, min_size=IMAGE_HEIGHT),
        compare_faster_rcnn,
    ),
}
FORK_CASES = {
    "yolov12m": _define_ultralytics_case("yolov12m", "model=yolov12m", library="yolov12"),
    "yolov12l": _define_ultralytics_case("yolov12l", "model=yolov12l", library="yolov12"),
    "yolov13l": _define_ultralytics_case("yolov13l", "model=yolov13l model.backbone.mlp_ratio=1.5", library="yolov13"),
}


def run_case(case: Case, images: Tensor, targets: Targets) -> tuple[int, int, dict[str, float]]:
    """Return the parameter counts of xraydet's model and of the peer's, and the largest error of each quantity."""
    torch.manual_seed(0)
    peer_model = case.build_peer_model()
    randomize_weights(peer_model, images[:2])
    model = import_weights(peer_model, case.overrides)
    with torch.no_grad():
        comparisons = list(case.compare_outputs(model, peer_model, images[:2]))
    if case.compare_training:
        comparisons += case.compare_training(model, peer_model, images, targets)
    errors: dict[str, list[float]] = {}
    for comparison in comparisons:
        errors.setdefault(comparison.quantity, []).append(comparison.compute_max_error())
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    max_errors = {quantity: float(np.max(values)) for quantity, values in errors.items()}  # NumPy's propagates NaN
    return parameter_count, count_peer_parameters(peer_model), max_errors


def main() -> None:
    cases = CASES | FORK_CASES
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=list(cases), help="by default, all that need no fork")
    images, targets = make_parity_batch()
    rows = []
    failed_names = []
    for name in parser.parse_args().cases or CASES:
        parameter_count, peer_count, errors = run_case(cases[name], images, targets)
        formatted_errors = ", ".join(f"{quantity} {error:.1e}" for quantity, error in errors.items())
        rows.append((name, cases[name].library, parameter_count, peer_count, formatted_errors))
        if parameter_count != peer_count or not all(error <= TOLERANCE for error in errors.values()):
            failed_names.append(name)
    headers = ["Case", "Peer", "Parameters", "Peer's", "Largest difference (relative above 1; boxes normalized)"]
    print(tabulate(rows, headers, intfmt=","))
    if failed_names:
        sys.exit(f"FAILED: {', '.join(failed_names)}. A parameter count differs, or a difference exceeds {TOLERANCE}.")


if __name__ == "__main__":
    main()
