import hashlib
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import xraydet
from tests.helpers import FORMAT_1_CHECKPOINT, MODEL_OVERRIDES, build_seeded_model, load_json
from xraydet.data.images import read_image
from xraydet.errors import UserError
from xraydet.pretrained import PretrainedWeights, transfer_weights


def write_modified_checkpoint(**changes):
    torch.save(torch.load(FORMAT_1_CHECKPOINT, weights_only=True) | changes, "modified.pt")
    return "modified.pt"


def test_format_1_checkpoint_gives_recorded_detections():
    (entry,) = load_json(FORMAT_1_CHECKPOINT.with_suffix(".json"))
    expected = entry["detections"]
    assert expected
    predictor = xraydet.load(FORMAT_1_CHECKPOINT, device="cpu")
    detections = predictor(read_image(FORMAT_1_CHECKPOINT.with_suffix(".png")))
    assert [predictor.classes[label] for label in detections.labels] == [each["label"] for each in expected]
    np.testing.assert_allclose(detections.boxes, [each["box"] for each in expected], atol=0.05)
    np.testing.assert_allclose(detections.scores, [each["score"] for each in expected], atol=1e-3)


@pytest.mark.parametrize(
    ("name", "digest"), [("rpr_detr", "bd81c749a7bc"), ("rtdetr_r18", "5062764a3ddd"), ("yolo11n", "27d537930acd")]
)
def test_state_dict_keys_match_stored_checkpoints(name, digest):
    shapes = sorted((key, *tensor.shape) for key, tensor in build_seeded_model(f"model={name}").state_dict().items())
    assert hashlib.sha256(str(shapes).encode()).hexdigest()[:12] == digest


class DirectoryCreatingPickle:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_load_rejects_pickled_objects():
    with pytest.raises(UserError, match="could run code"):
        xraydet.load(write_modified_checkpoint(settings=DirectoryCreatingPickle()))
    assert not Path("ran").exists()


def test_load_does_not_import_stored_plugins():
    spec = torch.load(FORMAT_1_CHECKPOINT, weights_only=True)["spec"] | {"neck": {"name": "mine"}}
    Path("plugin.py").write_text("import os; os.mkdir('ran')")
    with pytest.raises(UserError, match=r"Unknown neck 'mine'.*plugins=\['plugin'\]"):
        xraydet.load(write_modified_checkpoint(spec=spec, settings={"plugins": ["plugin"]}))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 3}, "version 3.*Upgrade xraydet"),
        ({"format": "other"}, "not an xraydet checkpoint"),
        ({"thresholds": [0.5]}, "one threshold for each class"),
        ({"preprocess": {"size": 10**6}}, "damaged"),
        ({"model": {}}, "weights do not fit"),
    ],
)
def test_load_explains_invalid_content(changes, message):
    with pytest.raises(UserError, match=message):
        xraydet.load(write_modified_checkpoint(**changes))


@pytest.mark.parametrize("damage", ["empty", "truncated", "one bit", "another zip", "absent"])
def test_load_rejects_damaged_file(damage):
    content = bytearray(FORMAT_1_CHECKPOINT.read_bytes())
    if damage == "one bit":
        largest_entry = max(zipfile.ZipFile(FORMAT_1_CHECKPOINT).infolist(), key=lambda entry: entry.file_size)
        content[largest_entry.header_offset + largest_entry.file_size // 2] ^= 1
    if damage == "another zip":
        with zipfile.ZipFile("a.pt", "w") as archive:
            archive.writestr("a.txt", "text")
    elif damage != "absent":
        Path("a.pt").write_bytes({"empty": b"", "truncated": content[:-1000]}.get(damage, content))
    with pytest.raises(UserError, match=r"a\.pt: .*(damaged|cannot be read)"):
        xraydet.load("a.pt")


def get_weights(model, class_names):
    return PretrainedWeights(model.spec, model.state_dict(), class_names, seen=None)


def test_transfer_weights_matches_class_rows_by_name(family, caplog):
    caplog.set_level("INFO")
    source_model = build_seeded_model(*MODEL_OVERRIDES[family], num_classes=3)
    source = get_weights(source_model, ["a", "b", "c"])
    model = build_seeded_model(*MODEL_OVERRIDES[family], "seed=1", num_classes=3)
    name = model.get_class_parameter_names()[0]
    initial_rows = model.state_dict()[name].clone()
    transfer_weights(source, model, ["C", "new", "a"])
    source_rows = source.state[name]
    assert torch.equal(model.state_dict()[name], torch.stack([source_rows[2], initial_rows[1], source_rows[0]]))
    torch.testing.assert_close(model.backbone.state_dict(), source_model.backbone.state_dict())
    assert "Took the rows for C, a of: head." in caplog.text

    caplog.clear()
    transfer_weights(source, build_seeded_model(*MODEL_OVERRIDES[family], num_classes=7), list("tuvwxyz"))
    assert name.rpartition(".")[0] in caplog.text.partition("Not initialized from the checkpoint")[2]


def test_transfer_weights_rejects_unrelated_model(family):
    source = get_weights(build_seeded_model(*MODEL_OVERRIDES[family], num_classes=3), ["a", "b", "c"])
    with pytest.raises(UserError, match="No weights of that checkpoint fit"):
        transfer_weights(source, build_seeded_model("model=rtdetr_r18", num_classes=7), list("tuvwxyz"))
