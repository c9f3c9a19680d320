"""The detectors of Ultralytics and its forks, which are not imported. Their keys start with `model.LAYER_INDEX`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from xraydet.errors import UserError
from xraydet.modeling import Detector
from xraydet.pretrained.conversion import Aliases, AliasRules, Candidate, convert_state_dict, rename_keys
from xraydet.pretrained.ultralytics_modules import RULES, YOLOV9_RULES, YOLOV10_RULES
from xraydet.pretrained.weights import Architecture, PretrainedWeights, StateDict

Layers = Mapping[str, int | str]


class Family(NamedTuple):
    """The models that share a list of layers.

    Attributes:
        architectures: One for each scale.
        layers: The index of the layer for each of our modules after the backbone, whose layers count from 0.
        marker: The start of a key that tells the family from others with the same number of layers.
        rules: The aliases within the layers.
    """

    architectures: Sequence[Architecture]
    layers: Layers
    marker: str = ""
    rules: AliasRules = RULES

    def list_candidates(self) -> list[Candidate]:
        rules: AliasRules = {**self.rules, Detector: partial(_name_layers, self.layers)}
        return [Candidate(architecture, rules) for architecture in self.architectures]


def _define_scales(name: str, scales: str, named_scales: str, head: str, **encoder: Any) -> list[Architecture]:
    """Return the YOLO `name` at each of `scales`. Those in `named_scales` are choices of the config group `model`."""
    architectures = []
    for scale in scales:
        named_scale = scale if scale in named_scales else named_scales[0]
        stages: dict[str, dict[str, Any]] = {
            "backbone": {"name": name, "scale": named_scale},
            "encoder": {"name": name, "scale": scale} if name == "yolo11" else {"name": "yolo", **encoder},
            "neck": {"name": name, "scale": scale},
            "head": {"name": head},
        }
        architectures.append(Architecture(name + named_scale, stages, {"backbone.scale": scale}, ("neck", "head")))
    return architectures


def _set_released_mlp_ratio(architecture: Architecture) -> Architecture:
    """At the scales l and x, the released YOLOv13 has wider feed-forward networks than our default."""
    if architecture.options["backbone.scale"] not in "lx":
        return architecture
    return replace(architecture, options=architecture.options | {"backbone.mlp_ratio": 1.5})


def _number_layers(prefix: str, **indices: int) -> dict[str, int]:
    return {f"{prefix}.{name}": index for name, index in indices.items()}


def _number_pan_layers(first_index: int) -> dict[str, int]:
    """Return the layers of a plain PAN whose first block has `first_index`, and of the head after it."""
    offsets = _number_layers("neck", mix_middle=0, mix3=3, down3=4, mix4=6, down4=7, mix5=9) | {"head": 10}
    return {path: first_index + offset for path, offset in offsets.items()}


YOLOV5_LAYERS = {
    "encoder.pyramid": 9,
    **_number_layers("neck", lateral5=10, mix_middle=13, lateral4=14, mix3=17, down3=18, mix4=20, down4=21, mix5=23),
    "head": 24,
}
YOLOV8_LAYERS = {"encoder.pyramid": 9, **_number_pan_layers(12)}
YOLO11_LAYERS = {"encoder.pyramid": 9, "encoder.attention": 10, **_number_pan_layers(13)}
YOLOV13_LAYERS: Layers = {
    **_number_layers("neck", context=9, mix_middle=17, mix3=21, down3=24, mix4=26, down4=28, mix5=30),
    "neck.coarse_context.1": "11.channel_adjust",
    "neck.input_gates.0": 13,
    "neck.input_gates.1": 12,
    "neck.input_gates.2": 14,
    "neck.top_down_gates.0.project": 22,
    "neck.top_down_gates.0": 23,
    "neck.top_down_gates.1": 18,
    "neck.bottom_up_gates.0": 27,
    "neck.bottom_up_gates.1": 31,
    "head": 32,
}
RTDETR_L_LAYERS = {
    "encoder.project": 10,
    "encoder": 11,
    "neck.reduce.0": 12,
    "neck.lateral.0": 14,
    "neck.mix_up.0": 16,
    "neck.reduce.1": 17,
    "neck.lateral.1": 19,
    "neck.mix_up.1": 21,
    "neck.down.0": 22,
    "neck.mix_down.0": 24,
    "neck.down.1": 25,
    "neck.mix_down.1": 27,
    "head": 28,
}
RTDETR_L_STAGES: dict[str, dict[str, Any]] = {
    "backbone": {"name": "hgnetv2", "scale": "l"},
    "encoder": {"name": "aifi"},
    "neck": {"name": "ccfm", "expansion": 1.0},
    "head": {"name": "rtdetr", "width": 256, "layers": 6},
}
FAMILIES = {
    "YOLOv5u": Family(_define_scales("yolov5", "nsmlx", "m", "yolov8"), YOLOV5_LAYERS),
    "YOLOv8": Family(_define_scales("yolov8", "nsmlx", "nm", "yolov8"), YOLOV8_LAYERS, "model.9.cv2."),
    "YOLOv9t and s": Family(_define_scales("yolov9", "ts", "t", "yolov8"), YOLOV8_LAYERS, "model.9.cv5.", YOLOV9_RULES),
    "YOLO11": Family(_define_scales("yolo11", "nsmlx", "nm", "yolo11"), YOLO11_LAYERS, "model.10.m."),
    "YOLOv10": Family(
        _define_scales("yolov10", "nsmlx", "n", "yolov10", attention="c2psa"),
        YOLO11_LAYERS,
        "model.10.attn.",
        YOLOV10_RULES,
    ),
    "YOLOv12 turbo": Family(_define_scales("yolov12", "nsmlx", "ml", "yolo11", pyramid=None), _number_pan_layers(11)),
    "YOLOv13": Family(
        list(map(_set_released_mlp_ratio, _define_scales("yolov13", "nslx", "l", "yolo11", pyramid=None))),
        YOLOV13_LAYERS,
    ),
    "RT-DETR-L": Family([Architecture("rtdetr_l", RTDETR_L_STAGES)], RTDETR_L_LAYERS),
}
KEY_REPLACEMENTS = {
    r"^model\.model\.": "model.",  # the state dict of the `YOLO` wrapper
}
CLASS_BIAS_PATTERN = re.compile(r"model\.(?P<layer>\d+)\.((one2one_)?cv3\.0\.2|enc_score_head)\.bias")


def is_ultralytics_model(state: StateDict) -> bool:
    return any(re.match(r"(model\.)+0\.", key) for key in state)


def convert_ultralytics_model(source: StateDict, names: Any = None) -> PretrainedWeights:
    """Convert the state dict of a detector. `names` is its attribute of that name, a dict by label or a list."""
    state = rename_keys(source, KEY_REPLACEMENTS)
    class_bias = next(filter(None, map(CLASS_BIAS_PATTERN.fullmatch, state)), None)
    head_index = int(class_bias["layer"]) if class_bias else None
    marked_families = (each for each in FAMILIES.values() if any(key.startswith(each.marker) for key in state))
    family = next((each for each in marked_families if each.layers["head"] == head_index), None)
    if class_bias is None or family is None:
        raise UserError(f"Its layers match no Ultralytics detector that xraydet has: {', '.join(FAMILIES)}.")
    num_classes = len(state[class_bias[0]])
    class_names = [str(names[label]) for label in range(num_classes)] if names else None
    if class_names == list(map(str, range(num_classes))):  # the placeholders of an untrained model
        class_names = None
    return convert_state_dict(state, family.list_candidates(), num_classes, class_names)


def _name_layers(layers: Layers, model: Any) -> Aliases:
    backbone_paths = [
        f"backbone.sections.{section_index}.{index}"
        for section_index, section in enumerate(model.backbone.sections)
        for index in range(len(section))
    ]
    backbone_layers = {path: index for index, path in enumerate(backbone_paths)}
    return {path: f"model.{index}" for path, index in {**backbone_layers, **layers}.items()}
