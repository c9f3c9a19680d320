"""RT-DETR in the format of `transformers`, which is not imported."""

import re
from typing import Any

import torch

from xraydet.config.model import STAGE_NAMES
from xraydet.errors import UserError
from xraydet.layers.conv import RepConv
from xraydet.layers.decoder import DecoderLayer
from xraydet.modeling import Detector
from xraydet.modeling.backbones.resnet import BasicBlock, Bottleneck
from xraydet.modeling.necks.ccfm import CSPRepLayer
from xraydet.pretrained.conversion import (
    RTDETR_RULES,
    Aliases,
    AliasRules,
    Candidate,
    convert_state_dict,
    locate_resnet_blocks,
    number_aliases,
    rename_keys,
)
from xraydet.pretrained.weights import Architecture, PretrainedWeights, StateDict

R18_STAGES: dict[str, dict[str, Any]] = {
    "backbone": {"name": "resnet", "depth": 18, "variant": "d", "width": 64},
    "encoder": {"name": "aifi", "width": 256},
    "neck": {"name": "ccfm", "width": 256, "expansion": 0.5},
    "head": {"name": "rtdetr", "width": 256, "layers": 3},
}
RESNET_DEPTHS = {("basic", 2, 2, 2, 2): 18, ("basic", 3, 4, 6, 3): 34, ("bottleneck", 3, 4, 6, 3): 50}
BATCH_NORM_EPS = 1e-5

# The options that xraydet lacks, at the only values that it computes. These are transformers' defaults too. Options
# that change the shape of a tensor need no entry.
FIXED_OPTIONS = {
    "model_type": "rt_detr",
    "layer_norm_eps": 1e-5,
    "batch_norm_eps": BATCH_NORM_EPS,
    "encode_proj_layers": [2],
    "encoder_attention_heads": 8,
    "encoder_activation_function": "gelu",
    "positional_encoding_temperature": 10_000,
    "eval_size": None,
    "normalize_before": False,
    "activation_function": "silu",
    "decoder_attention_heads": 8,
    "decoder_n_points": 4,
    "decoder_activation_function": "relu",
    "learn_initial_query": False,
    "with_box_refine": True,
    "use_focal_loss": True,  # otherwise the scores are a softmax
}
FIXED_BACKBONE_OPTIONS = {
    "model_type": "rt_detr_resnet",
    "hidden_act": "relu",
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}
FIXED_PREPROCESSOR_OPTIONS = {"do_normalize": False, "do_rescale": True, "rescale_factor": 1 / 255}

KEY_REPLACEMENTS = {
    # The names in the modules of transformers 5 become those in files.
    r"\.o_proj\.": ".out_proj.",
    r"\.mlp\.fc": ".fc",
    r"\.encoder\.aifi\.": ".encoder.encoder.",
    # The prediction heads are tied, and a file may have either name.
    r"^(class|bbox)_embed\.": r"model.decoder.\1_embed.",
    r"^model\.": "",
    r"\.convolution\.": ".conv.",
    r"\.normalization\.": ".norm.",
    r"^(encoder_input_proj\.\d)\.0\.": r"\1.conv.",
    r"^(encoder_input_proj\.\d)\.1\.": r"\1.norm.",
}
LABEL_TABLE_KEY = "denoising_class_embed.weight"
AIFI_PATH = "encoder.encoder.0.layers.0"


def _name_detector_modules(model: Any) -> Aliases:
    layer_count = len(model.head.layers)
    return {
        **number_aliases("backbone.sections.0.{}", "backbone.model.embedder.embedder.{}", 3),
        **{
            path: f"backbone.model.encoder.stages.{level}.layers.{index}"
            for path, (level, index) in locate_resnet_blocks(model).items()
        },
        "encoder.project": "encoder_input_proj.2",
        "encoder.attention": f"{AIFI_PATH}.self_attn",
        "encoder.feedforward.0": f"{AIFI_PATH}.fc1",
        "encoder.feedforward.2": f"{AIFI_PATH}.fc2",
        "encoder.norms.0": f"{AIFI_PATH}.self_attn_layer_norm",
        "encoder.norms.1": f"{AIFI_PATH}.final_layer_norm",
        "neck.lateral.0": "encoder_input_proj.1",
        "neck.lateral.1": "encoder_input_proj.0",
        "neck.reduce": "encoder.lateral_convs",
        "neck.mix_up": "encoder.fpn_blocks",
        "neck.down": "encoder.downsample_convs",
        "neck.mix_down": "encoder.pan_blocks",
        "head.project": "decoder_input_proj",
        "head.prepare": "enc_output.0",
        "head.prepare_norm": "enc_output.1",
        "head.selection.classify": "enc_score_head",
        "head.selection.box": "enc_bbox_head",
        "head.position": "decoder.query_pos_head",
        "head.layers": "decoder.layers",
        **number_aliases("head.readouts.{}.classify", "decoder.class_embed.{}", layer_count),
        **number_aliases("head.readouts.{}.box", "decoder.bbox_embed.{}", layer_count),
        "head.label_table": "denoising_class_embed",
    }


RESNET_BLOCK_ALIASES = {"body": "layer", "short_cut.0": "shortcut", "short_cut.1": "shortcut.1"}
RULES: AliasRules = {
    **RTDETR_RULES,
    Detector: _name_detector_modules,
    BasicBlock: RESNET_BLOCK_ALIASES,
    Bottleneck: RESNET_BLOCK_ALIASES,
    RepConv: {"wide": "conv1", "point": "conv2"},
    CSPRepLayer: {
        "deep.0": "conv1",
        **number_aliases("deep.{}", "bottlenecks.{}", 3, offset=1),
        "short_cut": "conv2",
        "merge": "conv3",
    },
    DecoderLayer: {
        "self_attention": "self_attn",
        "cross_attention": "encoder_attn",
        "feedforward.0": "fc1",
        "feedforward.2": "fc2",
        "norms.0": "self_attn_layer_norm",
        "norms.1": "encoder_attn_layer_norm",
        "norms.2": "final_layer_norm",
    },
}


def find_architecture(config: dict[str, Any], preprocessor_config: dict[str, Any]) -> Architecture:
    """Return the architecture that the contents of `config.json` and `preprocessor_config.json` describe.

    Raises:
        UserError: If an option has a value that xraydet does not compute.
    """
    backbone_config = config.get("backbone_config") or {}
    _require_options(config, FIXED_OPTIONS, "config.json")
    _require_options(backbone_config, FIXED_BACKBONE_OPTIONS, "The backbone_config in config.json")
    _require_options(preprocessor_config, FIXED_PREPROCESSOR_OPTIONS, "preprocessor_config.json")
    layer_type = backbone_config.get("layer_type", "bottleneck")
    block_counts = backbone_config.get("depths", [3, 4, 6, 3])
    if (layer_type, *block_counts) not in RESNET_DEPTHS:
        raise UserError(
            f"Its ResNet has layer_type={layer_type} and depths={block_counts}. xraydet has ResNet-18, 34 and 50."
        )
    options = {
        "backbone.depth": RESNET_DEPTHS[layer_type, *block_counts],
        "backbone.width": backbone_config.get("embedding_size", 64),
        "encoder.width": config.get("encoder_hidden_dim", 256),
        "neck.width": config.get("encoder_hidden_dim", 256),
        "neck.expansion": config.get("hidden_expansion", 1.0),
        "head.width": config.get("d_model", 256),
        "head.layers": config.get("decoder_layers", 6),
    }
    settings = {"batch_norm_eps": dict.fromkeys(STAGE_NAMES, BATCH_NORM_EPS)}
    return Architecture("rtdetr_r18", R18_STAGES, options, settings=settings)


def convert_rtdetr(source: StateDict, config: dict[str, Any], architecture: Architecture) -> PretrainedWeights:
    """Convert the state dict of an `RTDetrForObjectDetection`, whose `config.json` has the content `config`."""
    state = _concatenate_attention_projections(rename_keys(source, KEY_REPLACEMENTS))
    class_weight = state["enc_score_head.weight"]
    num_classes = len(class_weight)
    # The table's last row is for padding. A model without denoising has no table, which only training uses.
    state[LABEL_TABLE_KEY] = state.get(LABEL_TABLE_KEY, torch.zeros_like(class_weight))[:num_classes]
    names_by_label = config.get("id2label") or {}
    class_names = [str(names_by_label.get(str(label), f"LABEL_{label}")) for label in range(num_classes)]
    has_names = class_names[0] != "LABEL_0"
    return convert_state_dict(state, [Candidate(architecture, RULES)], num_classes, class_names if has_names else None)


def _require_options(config: dict[str, Any], expected_options: dict[str, Any], description: str) -> None:
    for key, expected in expected_options.items():
        if config.get(key, expected) != expected:
            raise UserError(
                f"{description} has {key}={config[key]!r}, but xraydet imports only RT-DETR with {key}={expected!r}."
            )


def _concatenate_attention_projections(state: StateDict) -> StateDict:
    """Join the query, key and value projections of each self-attention, as `nn.MultiheadAttention` stores them."""
    state = dict(state)
    for key in list(state):
        if match := re.fullmatch(r"(.+)\.q_proj\.(weight|bias)", key):
            path, kind = match.groups()
            state[f"{path}.in_proj_{kind}"] = torch.cat([state.pop(f"{path}.{part}_proj.{kind}") for part in "qkv"])
    return state
