"""The conversion of another library's state dict by tables of module names, and the rules that RT-DETRs share."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn

from xraydet.errors import UserError
from xraydet.layers.decoder import DeformableAttention
from xraydet.layers.mlp import MLP
from xraydet.modeling import DetectionModel
from xraydet.modeling.backbones.resnet import BLOCK_COUNTS, BasicBlock, Bottleneck
from xraydet.pretrained.weights import Architecture, PretrainedWeights, StateDict

Aliases = dict[str, str]
"""Maps paths within one of our modules to the paths within its counterpart. Unlisted children keep their names."""
AliasRules = Mapping[type[nn.Module], Aliases | Callable[[Any], Aliases]]
"""The aliases within each class of module, or a function that returns them for an instance."""

BATCH_COUNTER_SUFFIX = ".num_batches_tracked"
"""Frozen BatchNorm lacks this buffer, and it has no effect on a BatchNorm with a momentum."""
COCO_CLASS_COUNTS = (80, 90)  # torchvision counts the unused category ids

RTDETR_RULES: AliasRules = {
    MLP: lambda mlp: {str(2 * index): f"layers.{index}" for index in range(len(mlp.get_linear_layers()))},
    DeformableAttention: {
        "offsets": "sampling_offsets",
        "weights": "attention_weights",
        "value": "value_proj",
        "output": "output_proj",
    },
}


class Candidate(NamedTuple):
    """An architecture that a state dict may have, and the aliases of its modules."""

    architecture: Architecture
    rules: AliasRules


def convert_state_dict(
    source: StateDict, candidates: Iterable[Candidate], num_classes: int, class_names: list[str] | None
) -> PretrainedWeights:
    """Return `source` under the keys of the first candidate whose tensors correspond to its tensors one to one.

    Args:
        source: Another library's state dict.
        candidates: At least one.
        num_classes: The number of foreground classes in `source`.
        class_names: Their names, if they are known.

    Raises:
        UserError: If no candidate corresponds. The message names the closest, and a difference.
    """
    source_shapes = {key: _get_shape(tensor) for key, tensor in source.items() if not _is_batch_counter(key)}
    failures = []
    for architecture, rules in candidates:
        model = architecture.build_meta_model(num_classes)
        meta_state = model.state_dict()
        source_keys = map_keys(model, rules)
        expected_shapes = {source_keys[key]: _get_shape(meta_state[key]) for key in source_keys}
        if expected_shapes == source_shapes:
            state = {
                key: source[source_keys[key]].reshape(tensor.shape) if key in source_keys else torch.tensor(0)
                for key, tensor in meta_state.items()
            }
            seen = torch.zeros(0, dtype=torch.int64) if _is_coco(num_classes, class_names) else None
            return PretrainedWeights(model.spec, state, class_names, seen, architecture, model)
        failures.append((architecture, expected_shapes))
    architecture, expected_shapes = max(failures, key=lambda failure: len(failure[1].items() & source_shapes.items()))
    raise UserError(
        f"{_describe_difference(source_shapes, expected_shapes)} "
        f"The closest architecture is {architecture.format_overrides()}."
    )


def map_keys(model: nn.Module, rules: AliasRules) -> dict[str, str]:
    """Map each key in the state dict of `model`, except BatchNorm's counters, to the other library's key."""

    @cache
    def get_aliases(module: nn.Module) -> Aliases:
        rule = next((rules[base] for base in type(module).__mro__ if base in rules), {})
        return rule(module) if callable(rule) else rule

    def map_key(module: nn.Module, key: str) -> str:
        aliases = get_aliases(module)
        path = key
        while path not in aliases and "." in path:  # the longest alias applies
            path = path.rpartition(".")[0]
        alias = aliases.get(path, path)
        if path == key:
            return alias
        return f"{alias}.{map_key(module.get_submodule(path), key.removeprefix(f'{path}.'))}"

    return {key: map_key(model, key) for key in model.state_dict() if not _is_batch_counter(key)}


def rename_keys(state: StateDict, replacements: Mapping[str, str]) -> StateDict:
    """Return `state` with each regular expression in `replacements` substituted in its keys, in order."""
    for pattern, replacement in replacements.items():
        state = {re.sub(pattern, replacement, key): tensor for key, tensor in state.items()}
    return state


def number_aliases(template: str, source_template: str, count: int, *, offset: int = 0) -> Aliases:
    """Return `count` aliases, with each index in `source_template`, and that index plus `offset` in `template`."""
    return {template.format(index + offset): source_template.format(index) for index in range(count)}


def locate_resnet_blocks(model: DetectionModel) -> dict[str, tuple[int, int]]:
    """Map the path of each block of the ResNet in `model` to its level, from 0, and its index in that level."""
    assert model.spec.backbone is not None
    block_counts = BLOCK_COUNTS[model.spec.backbone["depth"]]
    paths = [path for path, module in model.named_modules() if isinstance(module, BasicBlock | Bottleneck)]
    positions = [(level, index) for level, count in enumerate(block_counts) for index in range(count)]
    return dict(zip(paths, positions, strict=True))


def _is_batch_counter(key: str) -> bool:
    return key.endswith(BATCH_COUNTER_SUFFIX)


def _get_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return the shape without axes of size 1, which do not affect the order of the elements."""
    return tuple(size for size in tensor.shape if size != 1)


def _is_coco(num_classes: int, class_names: list[str] | None) -> bool:
    return num_classes in COCO_CLASS_COUNTS and (class_names is None or "toothbrush" in class_names)


def _describe_difference(shapes: dict[str, tuple[int, ...]], expected_shapes: dict[str, tuple[int, ...]]) -> str:
    missing_keys = [key for key in expected_shapes if key not in shapes]
    if any(key.replace(".bn.running_var", ".conv.bias") in shapes for key in missing_keys):
        return "Its BatchNorm layers are fused into the convolutions, and cannot be trained. Save it before fuse()."
    if missing_keys:
        difference = f"it lacks the tensor {missing_keys[0]}"
    else:
        key = next(key for key, shape in shapes.items() if shape != expected_shapes.get(key))
        difference = f"it has the additional tensor {key}"
        if key in expected_shapes:
            difference = f"{key} has the shape {list(shapes[key])} instead of {list(expected_shapes[key])}"
    return f"xraydet has no model with exactly these tensors: {difference}."
