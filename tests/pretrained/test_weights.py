"""`weights=` imports other libraries' detectors exactly, or refuses them."""

import argparse
import os
import re
import shlex
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from pydantic import TypeAdapter
from safetensors.torch import save_file
from torchvision.models import detection, resnet
from torchvision.models.detection._utils import overwrite_eps
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import FrozenBatchNorm2d

from tests.helpers import build_seeded_model, load_json, load_train_config, write_file
from tests.pretrained.generated_weights import (
    IMAGE_WIDTH,
    RECORDED_OUTPUTS_PATH,
    RTDETR_OVERRIDES,
    generate_images,
    generate_tensor,
    generate_ultralytics_state,
    summarize_outputs,
    write_transformers_directory,
)
from xraydet.checkpoint import Checkpoint, read_torch_file
from xraydet.config.model import WeightsSource
from xraydet.config.schema import PreprocessConfig
from xraydet.engine.initialization import build_initial_model
from xraydet.errors import UserError
from xraydet.pretrained import inherit_options, is_same_backbone, load_weights, transfer_weights
from xraydet.pretrained.conversion import rename_keys
from xraydet.pretrained.ultralytics_models import FAMILIES, convert_ultralytics_model

RECORDED_OUTPUTS = load_json(RECORDED_OUTPUTS_PATH)
CLASS_NAMES = ["person", "knife", "scissors"]
TINY_RTDETR = ["model=rtdetr_r18", *RTDETR_OVERRIDES]


@torch.no_grad()
def assert_recorded_outputs(model, name):
    boxes, scores = model.predict_boxes(generate_images())
    assert summarize_outputs(boxes / IMAGE_WIDTH, scores) == pytest.approx(RECORDED_OUTPUTS[name], abs=2e-5)


def list_copied_modules(model, weights, paths):
    """Return those of `paths` whose tensors all equal the tensors of `weights`."""

    def is_copied(name, tensor):
        return name in weights.state and torch.equal(tensor, weights.state[name].to(tensor))

    state = model.state_dict()
    return [
        path for path in paths if all(is_copied(name, state[name]) for name in state if name.startswith(f"{path}."))
    ]


@pytest.fixture(scope="module")
def yolo11n_state():
    return generate_ultralytics_state("model=yolo11n")


@pytest.fixture(scope="module")
def rtdetr_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("transformers") / "rtdetr"
    write_transformers_directory(directory)
    return directory


@pytest.mark.parametrize("overrides", [name for name in RECORDED_OUTPUTS if name != "transformers"])
def test_ultralytics_import_gives_recorded_outputs(overrides):
    weights = convert_ultralytics_model(generate_ultralytics_state(overrides))
    assert weights.architecture.format_overrides() == overrides
    model = weights.meta_model
    model.load_state_dict(weights.state, assign=True)
    assert_recorded_outputs(model.eval(), overrides)


def test_transformers_import_gives_recorded_outputs_also_through_a_checkpoint(rtdetr_directory):
    """BatchNorm's epsilon differs from ours, and must reach a resumed run and a further fine-tuning."""
    config = load_train_config("data=synthetic", "image_size=64", *TINY_RTDETR, f"weights={rtdetr_directory}")
    model, seen_hashes = build_initial_model(config, CLASS_NAMES)
    assert_recorded_outputs(model.eval(), "transformers")
    assert seen_hashes is None  # other classes than COCO's, so the weights may have seen any scan
    metadata = {"classes": CLASS_NAMES, "preprocess": PreprocessConfig(size=64), "thresholds": [0.5] * 3}
    Checkpoint(spec=model.spec, model=model.state_dict(), **metadata).save(Path("best.pt"))
    assert_recorded_outputs(Checkpoint.load("best.pt").build_model(), "transformers")
    tuned_model, _ = build_initial_model(config.model_copy(update={"weights": "best.pt"}), CLASS_NAMES)
    assert_recorded_outputs(tuned_model.eval(), "transformers")


@pytest.mark.parametrize("is_published", [True, False])
@torch.no_grad()
def test_torchvision_import_gives_its_detections(is_published):
    """The published file has 91 labels, frozen BatchNorm with an epsilon of 0, and the old keys."""
    with torch.device("meta"):
        body = resnet.resnet18(norm_layer=FrozenBatchNorm2d if is_published else None)
    backbone = BackboneWithFPN(body, {f"layer{index + 1}": str(index) for index in range(4)}, [64, 128, 256, 512], 8)
    reference = detection.FasterRCNN(backbone, 91 if is_published else 4, min_size=64, box_score_thresh=0)
    state = {key: generate_tensor(key, tensor.shape) for key, tensor in reference.state_dict().items()}
    reference.load_state_dict(state, assign=True)
    if is_published:
        overwrite_eps(reference, 0.0)
        state = rename_keys(state, {r"(_blocks\.\d)\.0": r"\1", r"conv\.0\.0": "conv"})
    torch.save(state, "rcnn.pth")

    class_names = ["scissors", "gun", "Knife"]
    overrides = ["model=faster_rcnn_r50", "model.backbone.depth=18", "model.neck.width=8", "weights=rcnn.pth"]
    model, _ = build_initial_model(load_train_config("data=synthetic", "image_size=64", *overrides), class_names)
    model.eval()
    assert model.backbone.freeze_norm == is_published
    images = generate_images()
    features = list(reference.eval().backbone(reference.transform(images / 255)[0].tensors).values())
    torch.testing.assert_close(model.extract_features(images), features[:4], atol=1e-5, rtol=1e-5)
    if is_published:
        rows = state["roi_heads.box_predictor.bbox_pred.bias"].view(91, 4)
        assert torch.equal(model.head.regressor.bias[[0, 2]], rows[[87, 49]])  # COCO's category ids
        assert torch.equal(model.head.regressor.background_bias, rows[:1])
    else:
        (expected,) = reference(images / 255)
        boxes, scores = model.predict_boxes(images)
        index, label = divmod(scores.argmax().item(), 3)
        assert label + 1 == expected["labels"][0]
        torch.testing.assert_close(boxes[0, index], expected["boxes"][0], atol=1e-3, rtol=0)
        torch.testing.assert_close(scores.max(), expected["scores"][0])


def test_load_weights_reads_half_precision_safetensors_of_wrapped_model(yolo11n_state):
    save_file({f"module.model.{key}": tensor.half() for key, tensor in yolo11n_state.items()}, "yolo.safetensors")
    model = build_seeded_model("model=yolo11n", num_classes=3)
    transfer_weights(load_weights("yolo.safetensors"), model, CLASS_NAMES)
    assert torch.equal(model.head.classify[2][4].bias, yolo11n_state["model.23.cv3.2.2.bias"].half().float())


def test_coco_weights_initialize_yolo11_ors_except_changed_modules(caplog):
    caplog.set_level("INFO")
    names = {label: f"class {label}" for label in range(80)} | {43: "knife", 79: "toothbrush"}
    torch.save({"model": generate_ultralytics_state("model=yolo11n", 80), "names": names}, "coco.pt")
    weights = load_weights("coco.pt")
    assert weights.seen.tolist() == []
    model = build_seeded_model("model=yolo11_ors", "model.head.class_channels=80", num_classes=2)
    transfer_weights(weights, model, ["Gun", "Knife"])
    copied_paths = ["backbone", "encoder.pyramid", "encoder.attention.blocks.0.attention", "neck", "head.box"]
    assert list_copied_modules(model, weights, [*copied_paths, "head.classify"]) == copied_paths
    assert torch.equal(model.head.classify[1][4].weight[1], weights.state["head.classify.1.4.weight"][43])
    assert "Not initialized from the checkpoint: encoder.attention.blocks.0.refine, encoder.gate\n" in caplog.text
    assert "Took the rows for Knife of" in caplog.text

    model = build_seeded_model("model=yolo11n", num_classes=2)
    transfer_weights(weights, model, ["Gun", "Knife"])
    assert "model.head.class_channels=80" in caplog.text
    assert model.head.classify[1][4].bias.std() == 0  # not taken without its layer's weight


@pytest.mark.parametrize(
    ("overrides", "expected_paths"),
    [
        ("model=rpr_detr", ["neck.mix_up", "neck.mix_down", "head"]),
        ("model=rtdetr_r18 model.backbone.width=8 model/encoder=pola_cglu", None),
        ("model=rtdetr_r18 model.backbone.width=8 model.backbone.min_level=2", ["backbone"]),
    ],
)
def test_transfer_weights_takes_only_equivalent_modules(rtdetr_directory, overrides, expected_paths):
    weights = load_weights(str(rtdetr_directory))
    model = build_seeded_model(*overrides.split(), *RTDETR_OVERRIDES[1:], num_classes=3)
    transfer_weights(weights, model, CLASS_NAMES)
    paths = ["backbone", "encoder.project", "neck.mix_up", "neck.down", "neck.mix_down", "head"]
    assert list_copied_modules(model, weights, paths) == (expected_paths or paths)


@pytest.mark.parametrize("overrides", ["model=yolo11n model.backbone.scale=t", "model=yolov12m model.backbone.scale=t"])
def test_transfer_weights_rejects_other_family_or_scale(yolo11n_state, overrides):
    model = build_seeded_model(*overrides.split(), num_classes=3)
    with pytest.raises(UserError, match=r"another family or scale.*Use model=yolo11n,"):
        transfer_weights(convert_ultralytics_model(yolo11n_state), model, CLASS_NAMES)


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({r"\.bn\.bias": ".conv.bias", r".*\.bn\..*": "unused"}, r"fused.*model=yolo11n\."),
        ({r"23\.cv2\.0\.2\.bias": "23.cv4.bias"}, r"lacks the tensor model.23.cv2.0.2.bias.*model=yolo11n\."),
        ({r"model\.23": "model.40"}, "match no Ultralytics detector"),
        ({"^model": "features"}, "neither an xraydet checkpoint"),
    ],
)
def test_load_weights_rejects_other_tensors(yolo11n_state, replacements, message, monkeypatch):
    family = FAMILIES["YOLO11"]
    monkeypatch.setitem(FAMILIES, "YOLO11", family._replace(architectures=family.architectures[1::-1]))  # s and n
    save_file(rename_keys(yolo11n_state, replacements), "other.safetensors")
    with pytest.raises(UserError, match=rf"other\.safetensors: .*{message}"):
        load_weights("other.safetensors")


@pytest.mark.parametrize(
    ("file_name", "text", "message"),
    [
        ("config.json", '{"model_type": "rt_detr_v2"}', "model_type='rt_detr_v2'"),
        ("config.json", '{"normalize_before": true}', "normalize_before=True"),
        ("config.json", '{"backbone_config": {"depths": [3, 4, 23, 3]}}', "has ResNet-18, 34 and 50"),
        ("config.json", "[]", "malformed"),
        ("preprocessor_config.json", '{"do_normalize": true}', "do_normalize=True"),
        ("model.safetensors", "truncated", "cannot be read as safetensors"),
    ],
)
def test_load_weights_rejects_unsupported_transformers_directory(rtdetr_directory, file_name, text, message):
    shutil.copytree(rtdetr_directory, "model")
    write_file(f"model/{file_name}", text)
    with pytest.raises(UserError, match=message):
        load_weights("model")


def test_load_weights_rejects_values_that_are_not_finite():
    torch.save({"model.0.bn.running_var": torch.tensor([1e5]).half()}, "overflow.pt")
    with pytest.raises(UserError, match=r"model\.0\.bn\.running_var has values that are not finite"):
        load_weights("overflow.pt")


@pytest.mark.parametrize("kind", ["module", "training checkpoint", "legacy"])
def test_pickle_error_shows_code_that_converts_the_file(kind):
    module = torch.nn.Linear(2, 2)
    state = module.state_dict()
    contents = {
        "module": module,
        "training checkpoint": {"model": state, "args": argparse.Namespace()},
        "legacy": state,
    }
    torch.save(contents[kind], "user's model.pt", _use_new_zipfile_serialization=kind != "legacy")
    with pytest.raises(UserError, match="could run code") as failure:
        load_weights("user's model.pt")
    _, code, advice = str(failure.value).split("\n\n")
    assert len(code.splitlines()) == 2
    exec(code)
    torch.testing.assert_close(read_torch_file(Path(shlex.split(advice)[-1].removeprefix("weights="))), state)


@pytest.mark.parametrize("source", ["runs/mistyped", "absent/best.pt", "absent/run/model", "./absent/model", "model"])
def test_weights_option_keeps_mistyped_path_local(source):
    Path("runs").mkdir()
    path = TypeAdapter(WeightsSource).validate_python(source)
    assert path == os.path.abspath(source)
    with pytest.raises(UserError, match=f"{re.escape(path)}: There is no such file or directory"):
        load_weights(path)


def test_load_weights_downloads_hub_model_without_telemetry(rtdetr_directory, monkeypatch):
    def download_from_directory(repository, file_name):
        assert huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY
        if repository != "owner/rtdetr_v1.0":
            raise huggingface_hub.errors.LocalEntryNotFoundError("no connection")
        if not (rtdetr_directory / file_name).exists():
            raise huggingface_hub.errors.RemoteEntryNotFoundError.__new__(
                huggingface_hub.errors.RemoteEntryNotFoundError
            )
        return str(rtdetr_directory / file_name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_from_directory)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", False)
    source = load_train_config("data=synthetic", "weights=owner/rtdetr_v1.0").weights
    assert source == "hf://owner/rtdetr_v1.0"
    assert load_weights(source).class_names == CLASS_NAMES
    with pytest.raises(UserError, match="weights=owner/other is not a local path"):
        load_weights("hf://owner/other")
    assert not huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY


def test_inherit_options_keeps_normalization_of_the_same_resnet_only():
    config = load_train_config("data=synthetic", "model=rtdetr_r18").model
    pretrained_config = config.model_copy(update={"backbone": config.backbone | {"pretrained": True}})
    deeper_config = config.model_copy(update={"backbone": config.backbone | {"depth": 34, "pretrained": False}})
    assert inherit_options(config, pretrained_config).backbone["pretrained"]
    assert not inherit_options(pretrained_config, config).backbone["pretrained"]
    assert not is_same_backbone(pretrained_config, deeper_config)
    assert inherit_options(pretrained_config, deeper_config).backbone["pretrained"]
