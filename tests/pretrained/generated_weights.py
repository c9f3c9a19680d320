"""State dicts in other libraries' formats, in which each tensor is a function of its key and shape.

`benchmarks.record_peer_outputs` gives the same tensors to those libraries' own models, and records their outputs. A
wrong alias changes the tensor that a layer gets, so the recorded outputs test the importers without the libraries.
"""

import json
import re
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from xraydet.pretrained import transformers_rtdetr, ultralytics_models
from xraydet.pretrained.conversion import map_keys, rename_keys

RECORDED_OUTPUTS_PATH = Path(__file__).parents[1] / "fixtures" / "peer_outputs.json"
IMAGE_WIDTH = 96
IMAGE_HEIGHT = 64
RTDETR_CONFIG = {
    "model_type": "rt_detr",
    "backbone_config": {
        "model_type": "rt_detr_resnet",
        "layer_type": "basic",
        "depths": [2, 2, 2, 2],
        "embedding_size": 8,
        "hidden_sizes": [8, 16, 32, 64],
        "out_indices": [2, 3, 4],
    },
    "encoder_hidden_dim": 32,
    "encoder_ffn_dim": 128,
    "hidden_expansion": 0.5,
    "decoder_in_channels": [32, 32, 32],
    "d_model": 32,
    "decoder_ffn_dim": 128,
    "decoder_layers": 3,
    "num_queries": 126,  # all locations, so that no near tie affects the selection
    "id2label": {"0": "person", "1": "knife", "2": "scissors"},
}
RTDETR_OVERRIDES = ["model.backbone.width=8", *(f"model.{stage}.width=32" for stage in ("encoder", "neck", "head"))]
RTDETR_FILE_NAMES = {
    r"^": "model.",
    r"(backbone\..*)\.conv\.": r"\1.convolution.",
    r"(backbone\..*)\.norm\.": r"\1.normalization.",
    r"(encoder_input_proj\.\d)\.conv": r"\1.0",
    r"(encoder_input_proj\.\d)\.norm": r"\1.1",
}


@cache
def _generate_noise():
    return torch.from_numpy(np.random.RandomState(0).uniform(-1, 1, 2**22).astype(np.float32))


def generate_tensor(key, shape):
    """Return values that keep activations near 1. BatchNorm's variances are small, so that its epsilon matters."""
    count = int(np.prod(shape))
    start = zlib.crc32(key.encode()) % (len(_generate_noise()) - count)
    noise = _generate_noise()[start : start + count].view(shape)
    if key.endswith("dfl.conv.weight"):
        return torch.arange(16.0).view(shape)
    if key.endswith("running_var"):
        return 0.01 + 0.005 * noise
    if key.endswith(("bias", "running_mean")):
        return 0.1 * noise
    if len(shape) < 2:
        return 0.75 + 0.25 * noise
    is_conv_before_norm = len(shape) == 4 and not re.search(r"cv[23]\.\d\.2\.weight", key)
    return noise * ((0.25 if is_conv_before_norm else 1) * (count / shape[0]) ** -0.5)


def generate_images():
    return torch.from_numpy(np.random.RandomState(0).randint(256, size=(1, 3, IMAGE_HEIGHT, IMAGE_WIDTH))).byte()


def summarize_outputs(boxes, scores):
    """Return means and deviations over the candidates, of normalized xyxy `boxes` [1, N, 4] and `scores` [1, N, K]."""
    outputs = torch.cat([boxes, scores], -1)[0]
    return torch.cat([outputs.mean(0), outputs.std(0)]).tolist()


def generate_ultralytics_state(overrides, num_classes=3):
    """Return the state dict of the Ultralytics model that `overrides` select in xraydet."""
    candidates = (each for family in ultralytics_models.FAMILIES.values() for each in family.list_candidates())
    architecture, rules = next(each for each in candidates if each.architecture.format_overrides() == overrides)
    shapes = _get_source_shapes(architecture, rules, num_classes)
    return {key: generate_tensor(key, shape) for key, shape in shapes.items()}


def write_transformers_directory(directory, **config_changes):
    """Write a tiny RT-DETR with three classes, as `save_pretrained` does."""
    architecture = transformers_rtdetr.find_architecture(RTDETR_CONFIG, {})
    shapes = {}
    for key, shape in _get_source_shapes(architecture, transformers_rtdetr.RULES, 3).items():
        if ".in_proj_" in key:
            shapes |= {key.replace("in_proj_", f"{part}_proj."): (shape[0] // 3, *shape[1:]) for part in "qkv"}
        else:
            shapes[key] = (shape[0] + (key == transformers_rtdetr.LABEL_TABLE_KEY), *shape[1:])
    state = {key: generate_tensor(key, shape) for key, shape in rename_keys(shapes, RTDETR_FILE_NAMES).items()}
    Path(directory).mkdir()
    Path(directory, "config.json").write_text(json.dumps(RTDETR_CONFIG | config_changes))
    save_file(state, Path(directory, "model.safetensors"))
    return state


def _get_source_shapes(architecture, rules, num_classes):
    model = architecture.build_meta_model(num_classes)
    state = model.state_dict()
    return {source_key: tuple(state[key].shape) for key, source_key in map_keys(model, rules).items()}
