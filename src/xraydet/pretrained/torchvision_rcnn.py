"""Faster R-CNN with a ResNet and an FPN, in torchvision's format."""

from dataclasses import replace
from typing import Any

from xraydet.modeling.backbones.resnet import BasicBlock, Bottleneck
from xraydet.modeling.meta_arch import FasterRCNN
from xraydet.pretrained.conversion import (
    BATCH_COUNTER_SUFFIX,
    Aliases,
    AliasRules,
    Candidate,
    convert_state_dict,
    locate_resnet_blocks,
    rename_keys,
)
from xraydet.pretrained.weights import Architecture, PretrainedWeights, StateDict

R50_STAGES: dict[str, dict[str, Any]] = {
    "backbone": {"name": "resnet", "depth": 50, "variant": "plain", "min_level": 2},
    "encoder": {"name": "identity"},
    "neck": {"name": "fpn", "width": 256},
    "head": {"name": "roi", "width": 1024},
}
BATCH_NORM_EPS = 1e-5
CLASSIFIER_PATH = "roi_heads.box_predictor.cls_score"
REGRESSOR_PATH = "roi_heads.box_predictor.bbox_pred"
KEY_REPLACEMENTS = {  # The current names become those of the published file.
    r"^(backbone\.fpn\.\w+\.\d)\.0\.": r"\1.",
    r"^rpn\.head\.conv\.0\.0\.": "rpn.head.conv.",
}


def _name_model_modules(model: FasterRCNN) -> Aliases:
    return {
        "backbone.sections.0.0.conv": "backbone.body.conv1",
        "backbone.sections.0.0.norm": "backbone.body.bn1",
        **{
            path: f"backbone.body.layer{level + 1}.{index}"
            for path, (level, index) in locate_resnet_blocks(model).items()
        },
        "neck.lateral": "backbone.fpn.inner_blocks",
        "neck.output": "backbone.fpn.layer_blocks",
        "rpn.hidden.0": "rpn.head.conv",
        "rpn.objectness": "rpn.head.cls_logits",
        "rpn.deltas": "rpn.head.bbox_pred",
        "head.hidden.0": "roi_heads.box_head.fc6",
        "head.hidden.2": "roi_heads.box_head.fc7",
        "head.classifier": CLASSIFIER_PATH,
        "head.regressor": REGRESSOR_PATH,
    }


BLOCK_ALIASES = {
    **{f"body.{index}.conv": f"conv{index + 1}" for index in range(3)},
    **{f"body.{index}.norm": f"bn{index + 1}" for index in range(3)},
    "short_cut.0.conv": "downsample.0",
    "short_cut.0.norm": "downsample.1",
}
RULES: AliasRules = {FasterRCNN: _name_model_modules, BasicBlock: BLOCK_ALIASES, Bottleneck: BLOCK_ALIASES}


def is_faster_rcnn(state: StateDict) -> bool:
    return f"{CLASSIFIER_PATH}.weight" in state


def convert_faster_rcnn(source: StateDict) -> PretrainedWeights:
    """Convert the state dict of a `FasterRCNN`. One with COCO's number of classes counts as the published model."""
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

    state = rename_keys(source, KEY_REPLACEMENTS)
    label_count, head_width = state[f"{CLASSIFIER_PATH}.weight"].shape
    for path in (CLASSIFIER_PATH, REGRESSOR_PATH):
        for kind in ("weight", "bias"):
            rows = state[f"{path}.{kind}"].unflatten(0, (label_count, -1))
            state[f"{path}.background_{kind}"] = rows[:1]
            state[f"{path}.{kind}"] = rows[1:]

    coco_names = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    is_coco = label_count == len(coco_names)
    is_frozen = not any(key.endswith(BATCH_COUNTER_SUFFIX) for key in state)
    if is_coco and is_frozen:
        _compensate_zero_eps(state)
    options = {"neck.width": len(state["backbone.fpn.inner_blocks.0.weight"]), "head.width": head_width}
    candidates = [
        Candidate(
            Architecture(
                "faster_rcnn_r50", R50_STAGES, {"backbone.depth": depth, **options}, settings={"name": "faster_rcnn"}
            ),
            RULES,
        )
        for depth in (50, 18, 34)
    ]
    weights = convert_state_dict(state, candidates, label_count - 1, coco_names[1:] if is_coco else None)
    backbone = (weights.spec.backbone or {}) | {"freeze_norm": is_frozen}
    return replace(weights, spec=weights.spec.model_copy(update={"backbone": backbone}))


def _compensate_zero_eps(state: StateDict) -> None:
    """Rescale each frozen BatchNorm's weight, since torchvision runs its COCO weights with an epsilon of 0."""
    for key in [key for key in state if key.endswith(".running_var")]:
        weight_key = key.replace(".running_var", ".weight")
        variance = state[key].double()
        # A variance that underflowed in float16 belongs to a constant channel, whose weight has no effect.
        factor = (1 + BATCH_NORM_EPS / variance).sqrt().where(variance > 0, 1)
        state[weight_key] = (state[weight_key] * factor).float()
