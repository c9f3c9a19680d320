"""Fine-tuning, padding and resuming keep the inputs and the scores of a model consistent."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.helpers import FORMAT_1_CHECKPOINT, get_tiny_overrides, load_json, run_command
from xraydet.checkpoint import Checkpoint
from xraydet.modeling.backbones import timm as timm_backbone
from xraydet.modeling.backbones.yolo import YOLO11Backbone

TIMM_OVERRIDES = [
    *(override for override in get_tiny_overrides() if not override.startswith("model.backbone")),
    *("model/backbone=timm", "model.backbone.model=test_resnet", "solver.epochs=1"),
]


@pytest.fixture
def downloads(monkeypatch):
    """The timm models whose pretrained weights were requested. They get random weights instead."""
    names = []
    create_model = timm_backbone._create_timm_model

    def create_without_download(name, *arguments, pretrained=False):
        if pretrained:
            names.append(name)
        return create_model(name, *arguments)

    monkeypatch.setattr(timm_backbone, "_create_timm_model", create_without_download)
    return names


@pytest.mark.parametrize("is_source_pretrained", [True, False])
def test_fine_tuning_keeps_input_normalization_of_source(downloads, is_source_pretrained):
    run_command("train", *TIMM_OVERRIDES, f"model.backbone.pretrained={is_source_pretrained}", "output_dir=source")
    frozen = ["solver.lr=1e-12", "solver=adamw", "solver.batch_norm=frozen", "weights=source/best.pt"]
    run_command(
        "train", *TIMM_OVERRIDES, *frozen, f"model.backbone.pretrained={not is_source_pretrained}", "output_dir=tuned"
    )
    images = torch.rand(1, 3, 64, 64)
    source_features = Checkpoint.load("source/best.pt").build_model().backbone(images)
    tuned_features = Checkpoint.load("tuned/best.pt").build_model().backbone(images)
    torch.testing.assert_close(tuned_features, source_features, atol=1e-4, rtol=1e-4)
    assert downloads == (["test_resnet"] if is_source_pretrained else [])


def test_fine_tuning_onto_another_backbone_loads_pretrained_weights(downloads, capsys):
    run_command("train", *TIMM_OVERRIDES, "model.backbone.pretrained=true", f"weights={FORMAT_1_CHECKPOINT}")
    assert downloads == ["test_resnet"]
    assert "Not used from the checkpoint: backbone" in capsys.readouterr().err


def test_training_pads_to_stride_with_pad_value(monkeypatch):
    corners = []
    forward = YOLO11Backbone.forward

    def record_corner(self, images):
        if self.training:
            corners.append(round(255 * images[0, 0, -1, -1].item()))
        return forward(self, images)

    monkeypatch.setattr(YOLO11Backbone, "forward", record_corner)
    run_command("train", *get_tiny_overrides(), "image_size=80", "pad=255", "solver.epochs=1", "output_dir=run")
    run_command("train", "resume=run", "solver.epochs=2")
    assert corners == [255] * 6


@pytest.fixture
def data_directory():
    """The data of a finished one-epoch run in `run`, whose model detects most objects."""
    model = [
        "experiment=demo",
        "model.backbone.scale=t",
        "image_size=128",
        f"weights={FORMAT_1_CHECKPOINT}",
        "plots=false",
    ]
    data = ["data.root=data", "data.train=4", "data.val=8", "data.test=2", "data.size=128"]
    solver = ["solver.epochs=1", "solver.batch_size=4", "solver.lr=1e-9", "solver.batch_norm=frozen"]
    run_command("train", *model, *data, *solver, "output_dir=run")
    return next(Path("data").iterdir())


@pytest.mark.parametrize("overrides", [[], ["solver.epochs=2"]], ids=["finished", "extended"])
def test_resume_rescores_best_checkpoint_after_validation_labels_change(data_directory, overrides, capsys):
    old_fitness = Checkpoint.load("run/last.pt").training["state"]["best_fitness"]
    for label_file in sorted(data_directory.glob("val/*.txt"))[:5]:
        label_file.write_text("0 0.1 0.1 0.1 0.1")
    run_command("train", "resume=run", *overrides)
    assert "validation labels have changed" in capsys.readouterr().err
    run_command("eval", "checkpoint=run/best.pt", "plots=false", "output_dir=eval")
    metrics = load_json("eval/metrics.json")
    fitness = Checkpoint.load("run/last.pt").training["state"]["best_fitness"]
    assert fitness == pytest.approx(0.1 * metrics["map50"] + 0.9 * metrics["map50_95"], abs=1e-4)
    assert 0 < fitness < 0.7 * old_fitness
    assert load_json("run/metrics.json")["map50"] == pytest.approx(metrics["map50"], abs=1e-4)
    assert Checkpoint.load("run/best.pt").thresholds[0] == pytest.approx(metrics["threshold"])


def test_resume_warns_about_ignored_new_images(data_directory, capsys):
    run_command("train", "resume=run")
    assert "new scans" not in capsys.readouterr().err
    for suffix in ("png", "txt"):
        shutil.copy(data_directory / f"train/synthetic_train_00000.{suffix}", data_directory / f"train/new.{suffix}")
    run_command("train", "resume=run", "solver.epochs=2")
    assert "ignores 1 new scans, such as train/new.png" in capsys.readouterr().err
