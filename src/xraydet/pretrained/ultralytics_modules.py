"""The names that Ultralytics and its forks give to the parts of each of our modules."""

from typing import Any

from torch import nn

from xraydet.layers.conv import ConvNorm, RepConv
from xraydet.layers.csp import CSP, RELAN, C2f, Residual
from xraydet.layers.decoder import DecoderLayer
from xraydet.layers.hypergraph import FullPADGate, HyperACE, HypergraphConv
from xraydet.layers.psa import C2PSA, AreaAttention, AttentionBlock, SpatialAttention
from xraydet.layers.pyramid import SPPF
from xraydet.modeling.backbones.hgnetv2 import HGBlock, HGStem
from xraydet.modeling.encoders.aifi import AIFI
from xraydet.modeling.heads.rtdetr import RTDETRHead
from xraydet.modeling.heads.yolo import YOLO11Head, YOLOv8Head, YOLOv10Head
from xraydet.modeling.necks.ccfm import CSPRepLayer
from xraydet.pretrained.conversion import RTDETR_RULES, Aliases, AliasRules, number_aliases

SEQUENCE_ALIASES: dict[tuple[type, ...], Aliases] = {
    (ConvNorm, ConvNorm): {"0": "cv1", "1": "cv2"},  # a bottleneck without a residual connection, or SCDown
    (nn.AvgPool2d, ConvNorm): {"1": "cv1"},  # AConv
    (nn.Conv2d, ConvNorm): {"0": "dw", "1.conv": "pw", "1.norm": "bn"},  # DSConv
}
"""For blocks that are a plain `nn.Sequential`, by the classes of their layers."""


def _name_csp_modules(block: Any) -> Aliases:
    units = number_aliases("deep.{}", "m.{}", len(block.deep) - 1, offset=1)
    if isinstance(block.deep[-1], HypergraphConv):
        units = {"deep.1": "m.hgnn"}
    return {"deep.0": "cv1", "short_cut": "cv2", "merge": "cv3", **units}


def _name_attention_block_modules(block: AttentionBlock) -> Aliases:
    feedforward_name = "mlp" if isinstance(block.attention, AreaAttention) else "ffn"
    return {"attention": "attn", **number_aliases("refine.{}", feedforward_name + ".{}", 2)}


def _name_separable_head_modules(head: YOLO11Head) -> Aliases:
    aliases = {"box": "cv2", "bins": "dfl.conv.weight"}
    for index, name in enumerate(("0.0", "0.1", "1.0", "1.1", "2")):
        aliases |= number_aliases(f"classify.{{}}.{index}", f"cv3.{{}}.{name}", len(head.classify))
    return aliases


def _name_dual_head_modules(head: YOLOv10Head) -> Aliases:
    aliases = {}
    for path, alias in _name_separable_head_modules(head.one_to_many).items():
        aliases[f"one_to_many.{path}"] = alias
        aliases[f"one_to_one.{path}"] = alias if path == "bins" else f"one2one_{alias}"
    return aliases


def _name_hg_block_modules(block: HGBlock) -> Aliases:
    return {
        "chain": "m",
        **number_aliases("chain.{}.0", "m.{}.conv1", len(block.chain)),  # the layers of a depthwise unit
        **number_aliases("chain.{}.1", "m.{}.conv2", len(block.chain)),
        "merge.0": "sc",
        "merge.1": "ec",
    }


def _name_rtdetr_head_modules(head: RTDETRHead) -> Aliases:
    return {
        "project": "input_proj",
        "prepare": "enc_output.0",
        "prepare_norm": "enc_output.1",
        "selection.classify": "enc_score_head",
        "selection.box": "enc_bbox_head",
        "position": "query_pos_head",
        "layers": "decoder.layers",
        **number_aliases("readouts.{}.classify", "dec_score_head.{}", len(head.layers)),
        **number_aliases("readouts.{}.box", "dec_bbox_head.{}", len(head.layers)),
        "label_table": "denoising_class_embed",
    }


NORM_ALIASES = {f"norms.{index}": f"norm{index + 1}" for index in range(3)}
RULES: AliasRules = {
    nn.Sequential: lambda sequence: SEQUENCE_ALIASES.get(tuple(map(type, sequence)), {}),
    ConvNorm: {"norm": "bn"},
    RepConv: {"wide": "conv1", "point": "conv2"},
    Residual: lambda unit: {"body.0": "cv1", "body.1": "cv2"} if len(unit.body) == 2 else {"body": "cv1"},
    CSP: _name_csp_modules,
    C2f: {"split": "cv1", "merge": "cv2", "chain": "m"},
    RELAN: {"reduce": "cv1", "merge": "cv2", "chain": "m", "gain": "gamma"},
    SPPF: {"reduce": "cv1", "merge": "cv2"},
    C2PSA: {"split": "cv1", "merge": "cv2", "blocks": "m"},
    AttentionBlock: _name_attention_block_modules,
    SpatialAttention: {"project": "qkv", "output": "proj", "local": "pe"},
    AreaAttention: {"query_key": "qk", "value": "v", "output": "proj", "local": "pe"},
    HyperACE: {
        "fuse": "fuse.conv_out",
        "split": "cv1",
        "merge": "cv2",
        "chain": "m",
        "global_branches.0": "branch1",
        "global_branches.1": "branch2",
    },
    HypergraphConv: {
        "prototypes": "edge_generator.prototype_base",
        "prototype_offsets": "edge_generator.context_net",
        "query": "edge_generator.pre_head_proj",
        "edge_projection": "edge_proj.0",
        "node_projection": "node_proj.0",
    },
    FullPADGate: {"gain": "gate"},
    YOLOv8Head: {"box": "cv2", "classify": "cv3", "bins": "dfl.conv.weight"},
    YOLO11Head: _name_separable_head_modules,
    YOLOv10Head: _name_dual_head_modules,
    **RTDETR_RULES,
    HGStem: {"first": "stem1", "deep.0": "stem2a", "deep.1": "stem2b", "merge.0": "stem3", "merge.1": "stem4"},
    HGBlock: _name_hg_block_modules,
    AIFI: {"attention": "ma", "feedforward.0": "fc1", "feedforward.2": "fc2", **NORM_ALIASES},
    CSPRepLayer: _name_csp_modules,
    DecoderLayer: {
        "self_attention": "self_attn",
        "cross_attention": "cross_attn",
        "feedforward.0": "linear1",
        "feedforward.2": "linear2",
        **NORM_ALIASES,
    },
    RTDETRHead: _name_rtdetr_head_modules,
}
YOLOV9_RULES: AliasRules = {
    **RULES,
    C2f: {"split": "cv1", "chain.0": "cv2", "chain.1": "cv3", "merge": "cv4"},
    SPPF: {"reduce": "cv1", "merge": "cv5"},
}
YOLOV10_RULES: AliasRules = {
    **RULES,
    RepConv: {"wide": "conv", "point": "conv1"},
    C2PSA: {
        "split": "cv1",
        "merge": "cv2",
        "blocks.0.attention": "attn",
        **number_aliases("blocks.0.refine.{}", "ffn.{}", 2),
    },
}
