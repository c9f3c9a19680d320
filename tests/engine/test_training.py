"""`xraydet train`: its outputs, reproducibility, resuming and failures."""

import errno
import io
import os
import signal
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from PIL import Image
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from tests.helpers import (
    assert_same_weights,
    get_error_message,
    get_tiny_overrides,
    load_json,
    read_tensorboard_events,
    run_command,
    start_command,
    write_file,
)
from xraydet.checkpoint import Checkpoint
from xraydet.engine.callbacks import validation
from xraydet.engine.training_engine import TrainingEngine
from xraydet.files import read_yaml


@pytest.fixture
def default_sigint_handler():
    """A background job inherits SIGINT as ignored, which training respects."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def patch_before_step(target_step, action):
    """Call `action(engine)` just before the 0-based `target_step`."""
    run_step = TrainingEngine.run_step

    def run_patched_step(engine, batch, step, *arguments):
        if step == target_step:
            action(engine)
        return run_step(engine, batch, step, *arguments)

    return patch.object(TrainingEngine, "run_step", run_patched_step)


def train_until_signal(step, signal_number, *overrides):
    with patch_before_step(step, lambda _: signal.raise_signal(signal_number)), pytest.raises(SystemExit) as exit_info:
        run_command("train", *overrides)
    assert exit_info.value.code == 128 + signal_number


def patch_validation_scores(*scores):
    """Make successive validations report these values as both mAP50 and mAP50:95."""
    remaining_scores = iter(scores)
    compute_metrics = validation.compute_metrics

    def compute_patched_metrics(*arguments):
        return compute_metrics(*arguments) | dict.fromkeys(("map50", "map50_95"), next(remaining_scores))

    return patch.object(validation, "compute_metrics", compute_patched_metrics)


def test_train_writes_checkpoints_split_lists_and_results(trained):
    files = {"config.yaml", "last.pt", "best.pt", "metrics.json", "pr_curve.png", "detections.png", "log.txt"}
    assert files <= set(os.listdir(trained))
    assert [len((trained / f"split/{name}.txt").read_text().split()) for name in ("train", "val", "test")] == [12, 5, 4]
    assert load_json(trained / "metrics.json")["split"] == "val"
    assert load_json(trained / "test/metrics.json")["split"] == "test"


def test_last_checkpoint_keeps_stored_key_names(trained):
    training = Checkpoint.load(trained / "last.pt").training
    assert {"state", "learner", "alarms", "data", "validation_data", "callbacks"} <= training.keys()
    expected = ["epoch", "position", "best_fitness", "best_epoch", "stale_epochs", "threshold", "seconds", "spent"]
    assert list(training["state"]) == expected


def test_tensorboard_has_scalars_images_and_hyperparameters(trained):
    events = read_tensorboard_events(trained)
    scalars = {"loss/class", "loss/total", "lr/weights", "speed/images_per_second", "speed/data_wait", "val_ap50/Gun"}
    assert scalars <= set(events.Tags()["scalars"])
    assert set(events.Tags()["images"]) == {"train/batch", "val/predictions"}
    assert [event.step for event in events.Images("train/batch")] == [1, 4]  # with mosaic, and without
    image_event = events.Images("val/predictions")[0]
    image = Image.open(io.BytesIO(image_event.encoded_image_string))
    assert (image.format, image.size) == ("JPEG", (image_event.width, image_event.height))
    session = parse_session_start_info_plugin_data(*events.PluginTagToContent("hparams").values())
    assert session.hparams["solver.epochs"].number_value == 2


def test_weights_depend_on_seed_but_not_on_workers(family, trained):
    run_command("train", *get_tiny_overrides(family), "workers=2", "output_dir=again")
    assert_same_weights(trained, "again")
    run_command("train", *get_tiny_overrides(family), "seed=1", "output_dir=other")
    with pytest.raises(AssertionError):
        assert_same_weights(trained, "other")
    assert Path("other/split/val.txt").read_text() == (trained / "split/val.txt").read_text()


@pytest.mark.usefixtures("default_sigint_handler")
def test_resuming_within_an_epoch_and_across_the_end_of_mosaic_is_exact(family, trained, capsys):
    train_until_signal(0, signal.SIGINT, *get_tiny_overrides(family), "test=true", "output_dir=run")
    assert "xraydet train resume=run" in capsys.readouterr().err
    train_until_signal(2, signal.SIGTERM, "resume=run")
    train_until_signal(3, signal.SIGTERM, "resume=run", "workers=1")
    run_command("train", *get_tiny_overrides(family), "resume=run")
    assert_same_weights(trained, "run")
    assert load_json("run/test/metrics.json")["map50"] == load_json(trained / "test/metrics.json")["map50"]


def test_resume_restores_loss_scale():
    train_until_signal(3, signal.SIGTERM, *get_tiny_overrides(), "precision=fp16", "output_dir=resumed")
    run_command("train", "resume=resumed")
    run_command("train", *get_tiny_overrides(), "precision=fp16", "output_dir=uninterrupted")
    assert_same_weights("resumed", "uninterrupted")
    assert Checkpoint.load("resumed/last.pt").training["learner"]["scaler"]["scale"] < 2**16


def test_resume_continues_best_epoch_early_stopping_and_curves(capsys):
    overrides = [*get_tiny_overrides(), "solver.epochs=9", "solver.patience=3", "output_dir=run"]
    with patch_validation_scores(0.2, 0.5, 0.3):
        train_until_signal(9, signal.SIGTERM, *overrides)
    best_bytes = Path("run/best.pt").read_bytes()
    with patch_validation_scores(0.4, 0.1):
        run_command("train", "resume=run")
    assert Path("run/best.pt").read_bytes() == best_bytes
    curve = [(event.step, round(event.value, 1)) for event in read_tensorboard_events("run").Scalars("val/map50")]
    assert curve == [(3, 0.2), (6, 0.5), (9, 0.3), (12, 0.4), (15, 0.1)]
    log = capsys.readouterr().err
    assert "no improvement on epoch 2" in log
    assert "no mosaic, were not reached" in log

    run_command("train", "resume=run")
    assert "This run finished after epoch 5" in capsys.readouterr().err
    with patch_validation_scores(0.1):
        run_command("train", "resume=run", "solver.patience=4")
    assert Checkpoint.load("run/last.pt").training["state"]["epoch"] == 6


def test_finished_run_is_unchanged_until_epochs_are_raised(capsys):
    run_command("train", *get_tiny_overrides(), "output_dir=run")
    last_bytes = Path("run/last.pt").read_bytes()
    run_command("train", "resume=run")
    assert "This run finished after epoch 2" in capsys.readouterr().err
    assert Path("run/last.pt").read_bytes() == last_bytes
    message = get_error_message("train", "resume=run", "solver.lr=0.5")
    assert "solver.lr" in message
    assert "0.5" in message
    run_command("train", "resume=run", "solver.epochs=3")
    assert Checkpoint.load("run/last.pt").training["state"]["epoch"] == 3
    assert read_yaml("run/config.yaml")["solver"]["epochs"] == 3


def test_non_finite_loss_is_reported_and_not_saved(family):
    def fill_weight_with_nan(engine):
        next(engine.model.parameters()).data.fill_(torch.nan)

    with patch_before_step(4, fill_weight_with_nan):
        message = get_error_message("train", *get_tiny_overrides(family), "save_minutes=0", "output_dir=run")
    assert "At step 5 the loss term '" in message
    assert "train/synthetic_train_000" in message
    last = Checkpoint.load("run/last.pt")
    tensors = [
        *last.model.values(),
        *last.training["learner"]["weights"].values(),
        *Checkpoint.load("run/best.pt").model.values(),
    ]
    assert all(tensor.isfinite().all() for tensor in tensors)
    assert "diverged" in Path("run/error.txt").read_text()


def test_non_finite_weights_are_not_saved():
    def make_gradient_nan(engine):
        next(engine.model.parameters()).register_hook(lambda gradient: gradient * torch.nan)

    with patch_before_step(5, make_gradient_nan):
        assert "the weights are not finite" in get_error_message("train", *get_tiny_overrides(), "output_dir=run")
    assert Checkpoint.load("run/last.pt").training["state"]["epoch"] == 1


def test_full_disk_keeps_previous_checkpoint(family, trained):
    full_disk = patch("os.fsync", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    try:
        with patch_before_step(4, lambda _: full_disk.start()):
            message = get_error_message("train", *get_tiny_overrides(family), "output_dir=run")
    finally:
        full_disk.stop()
    assert "No space left on device" in message
    assert not list(Path("run").glob("*.part"))
    run_command("train", "resume=run")
    assert_same_weights(trained, "run")


def test_out_of_memory_error_suggests_accumulation():
    with patch.object(TrainingEngine, "run_step", side_effect=torch.OutOfMemoryError):
        message = get_error_message("train", *get_tiny_overrides("detr"))
    assert "solver.batch_size=2 solver.nominal_batch_size=4" in message


def test_commands_refuse_directory_of_finished_run(trained):
    contents = {path: path.read_bytes() for path in trained.glob("*.*")}
    assert "already holds a run" in get_error_message("train", *get_tiny_overrides(), f"output_dir={trained}")
    assert "already holds a run" in get_error_message("eval", f"checkpoint={trained}/best.pt", f"output_dir={trained}")
    assert {path: path.read_bytes() for path in trained.glob("*.*")} == contents


def test_resume_refuses_directory_of_running_run():
    messages = []
    with patch_before_step(1, lambda _: messages.append(start_command("train", "resume=busy").communicate()[1])):
        run_command("train", *get_tiny_overrides(), "solver.epochs=1", "output_dir=busy")
    assert "Another process is running" in messages[0]


def test_run_that_fails_to_start_leaves_no_files():
    write_file("run/notes.txt", "not from xraydet")
    message = get_error_message("train", "experiment=rpr_detr_opixray", "output_dir=run")
    assert "https://github.com/OPIXray-author" in message
    assert [name for name in os.listdir("run") if name != ".lock"] == ["notes.txt"]
    assert not Path("outputs").exists()


def test_fine_tuning_loads_all_tensors_and_logs_their_count(family, trained, capsys):
    frozen = ["solver.lr=1e-12", "solver.warmup_steps=0", "solver.batch_norm=frozen", "solver.epochs=1"]
    run_command("train", *get_tiny_overrides(family), f"weights={trained}/best.pt", *frozen, "output_dir=run")
    source = Checkpoint.load(trained / "best.pt").model
    tuned = Checkpoint.load("run/best.pt").model
    assert f"{len(source)} of {len(source)} tensors" in capsys.readouterr().err
    float_names = [name for name in source if source[name].is_floating_point()]
    torch.testing.assert_close([tuned[name] for name in float_names], [source[name] for name in float_names])
