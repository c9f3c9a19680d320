"""Initializing a model from weights whose classes or stages may differ from its own."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import nn

from xraydet.config.model import ModelConfig
from xraydet.data.classes import normalize_class_name
from xraydet.errors import UserError
from xraydet.modeling import DetectionModel
from xraydet.pretrained.weights import Architecture, PretrainedWeights
from xraydet.registry import BACKBONES, META_ARCHITECTURES

RESNET_SHAPE_OPTIONS = ("depth", "variant", "width", "pool")

log = logging.getLogger(__name__)


def is_same_backbone(config: ModelConfig, other_config: ModelConfig) -> bool:
    """Return whether two models' backbones are one architecture, apart from the choice of its ImageNet weights."""
    identity = _identify_backbone(config.backbone)
    return identity is not None and identity == _identify_backbone(other_config.backbone)


def inherit_options(config: ModelConfig, source_config: ModelConfig) -> ModelConfig:
    """Return `config` with the options that weights from a model with `source_config` need to compute the same.

    These are a backbone's `pretrained`, which also turns on input normalization, and, unless `config` sets them,
    whether its BatchNorm is frozen and the BatchNorm epsilons.
    """
    spec = config.to_spec()
    source_spec = source_config.to_spec()
    backbone = config.backbone or {}
    source_backbone = source_config.backbone or {}
    if is_same_backbone(config, source_config) and backbone["name"] in ("resnet", "timm"):
        spec["backbone"]["pretrained"] = source_backbone.get("pretrained", False)
        if backbone["name"] == "timm":
            spec["backbone"]["model"] = source_backbone["model"]
        elif backbone.get("freeze_norm") is None:
            spec["backbone"]["freeze_norm"] = source_backbone.get("freeze_norm")
    inherited_eps = {
        stage_name: eps
        for stage_name, eps in (source_spec.get("batch_norm_eps") or {}).items()
        if stage_name != "backbone" or backbone.get("name") == source_backbone.get("name")
    }
    resolved_spec = META_ARCHITECTURES.resolve_spec(spec)
    if inherited_eps and "batch_norm_eps" in resolved_spec:
        spec["batch_norm_eps"] = inherited_eps | (resolved_spec["batch_norm_eps"] or {})
    return ModelConfig.model_validate(spec)


def transfer_weights(source: PretrainedWeights, model: DetectionModel, class_names: Sequence[str]) -> None:
    """Copy each tensor of `source` whose name and shape match into `model`, and log what was copied.

    Of another library's weights only whole layers are copied, and only where both models have the same structure.

    Args:
        source: The weights to fine-tune from.
        model: The model to initialize, in place.
        class_names: The classes of `model`. The rows of per-class tensors are matched by class name, or by position if
            `source` has equally many classes without names.

    Raises:
        UserError: If no weights match, or another library's weights are of another family or scale.
    """
    state = model.state_dict()
    class_parameter_names = set(model.get_class_parameter_names())
    matching_names = {
        name
        for name in state.keys() & source.state.keys()
        if state[name].shape[name in class_parameter_names :]
        == source.state[name].shape[name in class_parameter_names :]
    }
    if source.architecture and source.meta_model:
        stage_names = _select_stages(source.architecture, source.meta_model, model)
        matching_names = set(_iterate_equivalent_tensors(source.meta_model, model, stage_names, matching_names))

    copied_names: list[str] = []
    partly_copied_names: list[str] = []
    source_labels: dict[int, int] = {}
    for name in filter(matching_names.__contains__, state):
        source_tensor = source.state[name].to(state[name])
        if name not in class_parameter_names:
            state[name].copy_(source_tensor)
            copied_names.append(name)
        elif source_labels := _match_classes(class_names, source.class_names, len(source_tensor)):
            state[name][list(source_labels)] = source_tensor[list(source_labels.values())]
            (copied_names if len(source_labels) == len(class_names) else partly_copied_names).append(name)
    scalar_count = sum(tensor.dim() == 0 for tensor in state.values())  # BatchNorm's counters match at any width
    if len(copied_names) <= scalar_count:
        raise UserError("No weights of that checkpoint fit this model. Choose the experiment that it was trained with.")

    stage_counts = ", ".join(_format_stage_counts(model, copied_names))
    log.info("Took %d of %d tensors from the checkpoint: %s", len(copied_names), len(state), stage_counts)
    if partly_copied_names:
        shared_class_names = ", ".join(class_names[label] for label in source_labels)
        log.info("Took the rows for %s of: %s", shared_class_names, ", ".join(partly_copied_names))
    elif source_labels and source.class_names is None:
        log.info("The checkpoint has no class names, so its classes were matched by position.")
    taken_names = {*copied_names, *partly_copied_names}
    if missing_names := state.keys() - taken_names:
        log.info("Not initialized from the checkpoint: %s", _format_module_names(missing_names, taken_names))
        _suggest_class_channels(source, model)
    if unused_names := source.state.keys() - state.keys():
        log.info("Not used from the checkpoint: %s", _format_module_names(unused_names, source.state.keys() & state))


def _identify_backbone(spec: dict[str, Any] | None) -> tuple[Any, ...] | None:
    if not spec:
        return None
    if spec.get("name") == "resnet":
        return "resnet", *map(BACKBONES.resolve_spec(spec).get, RESNET_SHAPE_OPTIONS)
    return spec.get("name"), str(spec.get("model")).partition(".")[0]  # the rest of a timm name only selects weights


def _select_stages(architecture: Architecture, source_model: DetectionModel, model: DetectionModel) -> list[str]:
    """Return the top-level modules of `model` that may take weights of `source_model`, which has `architecture`."""
    spec = model.spec.to_spec()

    def has_source_stage(stage_name: str) -> bool:
        options = architecture.get_stage_spec(stage_name)
        return all((spec.get(stage_name) or {}).get(key) == options[key] for key in options.keys() - {"min_level"})

    has_backbone = has_source_stage("backbone")
    has_other_scale = (spec.get("backbone") or {}).get("name") == architecture.stages["backbone"]["name"]
    if not has_backbone and (has_other_scale or not all(map(has_source_stage, architecture.family_stages))):
        raise UserError(
            "weights= is of another family or scale than this model. "
            f"Use {architecture.format_overrides()}, or choose other weights."
        )
    stage_names = ["backbone"] if has_backbone else []
    # The later stages index their modules by level.
    if _list_strides(model) == _list_strides(source_model):
        stage_names += [name for name, _ in model.named_children() if name != "backbone"]
    return stage_names


def _list_strides(model: DetectionModel) -> list[int]:
    return [shape.stride for shape in getattr(getattr(model, "neck", None), "shapes", ())]


def _iterate_equivalent_tensors(
    source_model: nn.Module, model: nn.Module, stage_names: Sequence[str], matching_names: set[str]
) -> Iterator[str]:
    """Yield the `matching_names` of layers that match in full, and whose parents' classes agree in both models.

    The classes of the stages themselves may differ, as those of AIFI and Pola-CGLU do.
    """
    source_modules = dict(source_model.named_modules())

    def iterate_layers(module: nn.Module, path: str) -> Iterator[str]:
        if path not in stage_names and type(module) is not type(source_modules.get(path)):
            return
        names = {f"{path}.{name}" for name in module.state_dict()}
        is_layer = any(isinstance(child, nn.BatchNorm2d) for child in module.children())
        if not is_layer:
            names = {name for name in names if "." not in name.removeprefix(f"{path}.")}
            for child_name, child in module.named_children():
                yield from iterate_layers(child, f"{path}.{child_name}")
        if names <= matching_names:
            yield from names

    for stage_name in stage_names:
        yield from iterate_layers(model.get_submodule(stage_name), stage_name)


def _suggest_class_channels(source: PretrainedWeights, model: DetectionModel) -> None:
    """Log how to keep the class branches of a YOLO head that were widened to the source's number of classes."""
    if "class_channels" not in (model.spec.head or {}):
        return
    name = model.get_class_parameter_names()[0]
    if name in source.state:
        num_classes, channels = source.state[name].shape[:2]
        if model.get_parameter(name).shape[1] < channels <= num_classes:
            log.info("To take the class branches too, widen them with model.head.class_channels=%d", channels)


def _match_classes(class_names: Sequence[str], source_names: list[str] | None, source_count: int) -> dict[int, int]:
    """Map labels of `class_names` to the source's labels."""
    if source_names is None:
        return {label: label for label in range(source_count)} if source_count == len(class_names) else {}
    source_index = {normalize_class_name(name): label for label, name in enumerate(source_names)}
    normalized_names = map(normalize_class_name, class_names)
    return {label: source_index[name] for label, name in enumerate(normalized_names) if name in source_index}


def _format_stage_counts(model: DetectionModel, copied_names: Sequence[str]) -> list[str]:
    """Return "NAME COPIED/TOTAL" for each top-level module that has tensors."""
    descriptions = []
    for stage_name, stage in model.named_children():
        copied_count = sum(name.startswith(f"{stage_name}.") for name in copied_names)
        if tensor_count := len(stage.state_dict()):
            descriptions.append(f"{stage_name} {copied_count}/{tensor_count}")
    return descriptions


def _format_module_names(tensor_names: Iterable[str], other_names: Iterable[str]) -> str:
    """List the outermost modules that hold some of `tensor_names` and none of `other_names`, or else the tensors."""
    other_paths = {path for name in other_names for path in _list_paths(name)}
    paths = {next(path for path in _list_paths(name) if path not in other_paths) for name in tensor_names}
    return ", ".join(sorted(paths))


def _list_paths(tensor_name: str) -> list[str]:
    """Return "a", "a.b" and "a.b.c" for "a.b.c"."""
    parts = tensor_name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
