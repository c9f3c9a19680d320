"""The name of a model in the papers' spelling, derived from its modules, such as `YOLO11n + BRSP`."""

from collections.abc import Mapping
from typing import NamedTuple

Options = dict[str, str]
"""A config as dotted keys with formatted values. The name of a spec is stored under the key of the spec itself."""

SPELLINGS = {
    **{name: name.upper() for name in ("aifi", "brsp", "c2psa", "carafe", "cbam", "ccfm", "eca", "fpn", "gce", "hwd")},
    **{name: name.upper() for name in ("osem", "rfpn", "rgcspelan", "se", "seam", "sppf")},
    "convnextv2_atto": "ConvNeXtV2",
    "efficientvit_m0": "EfficientViT",
    "mobilenetv4_conv_small": "MobileNetV4",
    "pola_cglu": "Pola-CGLU",
    "wavelet_pool": "WaveletPool",
    "rtdetr": "RT-DETR head",
    "identity": "no encoder",
}
"""By registered name. A component that is not listed keeps that name."""

YOLO_FAMILIES = {
    "yolo11": ("sppf", "c2psa", "yolo11"),
    "yolov5": ("sppf", "None", "yolov8"),
    "yolov8": ("sppf", "None", "yolov8"),
    "yolov9": ("sppf", "None", "yolov8"),
    "yolov10": ("sppf", "c2psa", "yolov10"),
    "yolov12": ("None", "None", "yolo11"),
    "yolov13": ("None", "None", "yolo11"),
}
"""By the name of a backbone and its neck, the `pyramid` and `attention` of the encoder, and the head."""
YOLO_SCALES = "ntsmlx"
YOLO_ENCODERS = ("yolo", "yolo11")

PROPOSED_MODELS = {
    ("RT-DETR-R18", "RGCSPELAN", "Pola-CGLU", "RFPN"): "RPR-DETR",
    ("YOLO11n", "BRSP", "OSEM"): "YOLO11-ORS",
}

STAGES = ("backbone", "encoder", "neck", "head")
MODULE_KEYS = frozenset(
    {"model", *(f"model.{stage}" for stage in STAGES), *(f"model.attention.{stage}" for stage in STAGES)}
    | {f"model.backbone.{option}" for option in ("scale", "depth", "model", "min_level")}
    | {f"model.encoder.{option}" for option in ("scale", "pyramid", "attention")}
    | {"model.neck.scale", "model.neck.resampling"}
)
"""The options that a model's name expresses."""


class ModelName(NamedTuple):
    """A model as the most similar baseline, and the modules by which it differs from that, in the network's order."""

    base: str
    modules: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        """The name that a paper gives this combination, or else its parts joined by plus signs."""
        parts = (self.base, *self.modules)
        return PROPOSED_MODELS.get(parts, " + ".join(parts))


def derive_model_name(options: Options) -> ModelName | None:
    """Return the name of the model in a run's `options`, or None if they describe none, as for imported predictions."""
    meta_architecture = options.get("model", "detector")
    baselines = {name: values for name, values in _build_baselines().items() if values["model"] == meta_architecture}
    if not baselines:  # a plugin's meta-architecture
        return ModelName(meta_architecture, tuple(_describe_modules(options).values()))
    if "model.backbone" not in options:
        return None

    def rank_baseline(name: str) -> tuple[int, int]:
        equal_count = sum(options.get(key) == value for key, value in baselines[name].items())
        return len(_list_differing_modules(options, baselines[name])), -equal_count

    base_name = min(baselines, key=rank_baseline)
    return ModelName(base_name, _list_differing_modules(options, baselines[base_name]))


def _build_baselines() -> dict[str, Options]:
    """Return the options that identify each baseline, by its name."""
    detr = {"encoder": "aifi", "neck": "ccfm", "head": "rtdetr"}
    resnet = {"backbone": "resnet"}
    specs: dict[str, Mapping[str, object]] = {
        "RT-DETR-R18": detr | resnet | {"backbone.depth": 18, "head.layers": 3},
        "RT-DETR-R34": detr | resnet | {"backbone.depth": 34, "head.layers": 4},
        "RT-DETR-L": detr | {"backbone": "hgnetv2", "backbone.scale": "l", "head.layers": 6},
        "Faster R-CNN": resnet
        | {"backbone.depth": 50, "backbone.min_level": 2, "encoder": "identity", "neck": "fpn", "head": "roi"},
    }
    for family, (pyramid, attention, head) in YOLO_FAMILIES.items():
        for scale in YOLO_SCALES:
            specs[_spell_yolo(family, scale)] = {
                "backbone": family,
                "backbone.scale": scale,
                "neck": family,
                "neck.scale": scale,
                "head": head,
                "encoder": "yolo",
                "encoder.pyramid": pyramid,
                "encoder.attention": attention,
            }
    return {
        name: {"model": "faster_rcnn" if spec["head"] == "roi" else "detector"}
        | {f"model.{key}": str(value) for key, value in spec.items()}
        for name, spec in specs.items()
    }


def _list_differing_modules(options: Options, baseline_options: Options) -> tuple[str, ...]:
    """Return the modules that the baseline lacks, and `no MODULE` for each that was removed from a shared stage."""
    modules = _describe_modules(options)
    baseline_modules = _describe_modules(baseline_options)
    differing_modules = [module for key, module in modules.items() if module != baseline_modules.get(key)]
    for key, module in baseline_modules.items():
        stage = key.partition(".")[0]
        if key not in modules and stage in modules and modules[stage] == baseline_modules.get(stage):
            differing_modules.append(f"no {module}")
    return tuple(differing_modules)


def _describe_modules(options: Options) -> dict[str, str]:
    """Return the spelling of each stage and of each optional module, by its key below `model`."""
    modules = {}
    for stage in STAGES:
        if f"model.{stage}" in options:
            modules[stage] = _spell_stage(options, stage)
        if (min_level := options.get(f"model.{stage}.min_level", "3")) != "3":
            modules[f"{stage}.min_level"] = "P2" if min_level == "2" else f"levels from P{min_level}"
        for key in (f"{stage}.pyramid", f"{stage}.attention", f"{stage}.resampling", f"attention.{stage}"):
            name = options.get(f"model.{key}", "None")
            if name not in ("None", "default"):
                position = f" after the {stage}" if key.startswith("attention.") else ""
                modules[key] = f"{SPELLINGS.get(name, name)}{position}"
    return modules


def _spell_stage(options: Options, stage: str) -> str:
    name = options[f"model.{stage}"]
    scale = options.get(f"model.{stage}.scale", "")
    if stage == "encoder" and name in YOLO_ENCODERS:
        return "YOLO encoder"
    if name in YOLO_FAMILIES:
        return f"{_spell_yolo(name, scale)} {stage}"
    if name == "resnet":
        return f"ResNet-{options.get('model.backbone.depth', 18)}"
    if name == "hgnetv2":
        return f"HGNetV2-{scale.upper()}"
    if name == "timm":
        name = options.get("model.backbone.model", name)
    return SPELLINGS.get(name, name)


def _spell_yolo(family: str, scale: str) -> str:
    return f"YOLO{family.removeprefix('yolo')}{scale}"
