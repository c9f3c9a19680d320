"""Hard-negative mining and the time budget, which the `plus` recipes use."""

import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

import xraydet
from tests.engine.ranks import assert_hard_negatives_match_single_process
from tests.helpers import (
    DATA_OVERRIDES,
    FORMAT_1_CHECKPOINT,
    MODEL_OVERRIDES,
    SHORT_RUN_OVERRIDES,
    assert_same_weights,
    build_dataset,
    get_error_message,
    load_json,
    run_command,
)
from xraydet.acceleration.runtime import Runtime
from xraydet.checkpoint import Checkpoint
from xraydet.data.cache import ResizedImageCache, ThumbnailCache
from xraydet.data.hard_negatives import HardNegativePool
from xraydet.data.transforms.device import DeviceAugmenter
from xraydet.engine import device_scaling, mining, signals
from xraydet.engine.callbacks import hard_negative_miner, time_budget
from xraydet.engine.launch import launch
from xraydet.engine.training_engine import TrainingEngine
from xraydet.files import read_yaml
from xraydet.structures import GroundTruth

NO_ANNOTATIONS = GroundTruth(np.zeros((0, 4), np.float32), np.zeros(0, np.int64), np.zeros(0, bool))
EXPERIMENTS = {"yolo": "yolo11_ors_plus", "detr": "rpr_detr_plus"}


def get_plus_overrides(family):
    return [
        f"experiment={EXPERIMENTS[family]}",
        *MODEL_OVERRIDES[family],
        *DATA_OVERRIDES,
        *SHORT_RUN_OVERRIDES,
        "device=cpu",
    ]


@patch.object(mining, "MIN_SCORE", 1e-6)  # otherwise such a short run has no false positives
@patch.object(hard_negative_miner, "MIN_INTERVAL_IMAGES", 1)  # so that it also mines within an epoch
def test_resume_with_hard_negatives_is_exact_for_any_workers(family):
    run_overrides = [*get_plus_overrides(family), f"augment_on_device={family == 'yolo'}"]
    run_command("train", *run_overrides, "output_dir=uninterrupted")
    run_step = TrainingEngine.run_step

    def run_interrupted_step(engine, batch, step, *arguments):
        if step in (1, 4):
            signals.stop_event.set()
        return run_step(engine, batch, step, *arguments)

    with patch.object(TrainingEngine, "run_step", run_interrupted_step):
        for overrides in ([*run_overrides, "output_dir=resumed", "workers=1"], ["resume=resumed"]):
            with pytest.raises(SystemExit):
                run_command("train", *overrides)
    run_command("train", "resume=resumed")
    assert_same_weights("uninterrupted", "resumed")
    assert Checkpoint.load("uninterrupted/best.pt").preprocess.pad == 255
    assert len(Checkpoint.load("uninterrupted/last.pt").training["alarms"])
    for config in (read_yaml(Path("resumed/config.yaml")), load_json("resumed/metrics.json")["settings"]):
        assert config["solver"]["lr"] == {"yolo": 0.008, "detr": 0.002}[family]
        assert "cpu_lr" not in config["solver"]


@pytest.mark.parametrize("augment_on_device", [False, True])
@patch.object(hard_negative_miner, "MIN_INTERVAL_IMAGES", 1)
def test_early_mining_uses_recomputed_batch_norm_statistics(augment_on_device):
    variances = []
    build_detector = hard_negative_miner._build_detector

    def build_recorded_detector(trainer):
        detector = build_detector(trainer)
        buffers = trainer.ema_model.named_buffers()
        variances.append(next(buffer.median() for name, buffer in buffers if name.endswith("running_var")))
        return detector

    with patch.object(hard_negative_miner, "_build_detector", build_recorded_detector):
        run_command("train", *get_plus_overrides("yolo"), f"augment_on_device={augment_on_device}", "output_dir=run")
    assert max(variances) < 0.1  # the initial variance is 1


def test_mining_intervals_cover_the_run_and_grow_to_an_epoch():
    loader = SimpleNamespace(dataset=SimpleNamespace(batch_size=4))
    trainers = [SimpleNamespace(step=step, steps_per_epoch=200, loader=loader) for step in range(1200)]
    intervals = list(map(hard_negative_miner._find_interval, trainers))
    assert all(step in interval for step, interval in enumerate(intervals))
    assert list(map(len, dict.fromkeys(intervals))) == [100, 100, 100, 120, 168, 200, 200, 200, 200]


def test_mining_stores_false_positives_at_input_scale_and_decays_previous_scores():
    split = build_dataset("synthetic", "bags", train=8, val=1, test=0).get_split("train")
    predictor = xraydet.load(FORMAT_1_CHECKPOINT, device="cpu")
    order = np.flatnonzero(split.has_threat)[:4]
    mined_index = order[0]
    detections = predictor(split.get_image_path(mined_index))
    previous_pool = HardNegativePool.from_arrays(order[:3], [[0, 0, 9, 9]] * 3, [0.8, 0.8, 0.04])

    unannotated_split = replace(split, annotation_offsets=np.zeros_like(split.annotation_offsets))
    table = mining.mine_hard_negatives(predictor, unannotated_split, order, previous_pool).table
    scale = predictor.preprocess.size[0] / split.image_sizes[mined_index, 0]
    np.testing.assert_allclose(table[0], [mined_index, *scale * detections.boxes[0], detections.scores[0]], rtol=1e-4)
    assert table[table[:, 0] != mined_index].tolist() == [[order[1], 0, 0, 9, 9, 0.4]]

    false_positives = mining.mine_hard_negatives(predictor, split, order, HardNegativePool())
    assert len(false_positives) < len(table) - 1
    assert (false_positives.scores < detections.scores[0]).all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mining_on_the_device_matches_mining_from_files(device):
    split = build_dataset("synthetic", "bags", train=20, val=1, test=0).get_split("train")
    split = replace(split, annotation_offsets=0 * split.annotation_offsets, annotations=NO_ANNOTATIONS)
    predictor = xraydet.load(FORMAT_1_CHECKPOINT, device="cpu")
    predictor.preprocess = predictor.preprocess.model_copy(update={"skip_air": False})
    runtime = Runtime.from_options(device, "fp32")
    augmenter = DeviceAugmenter(ThumbnailCache(ResizedImageCache(split, predictor.preprocess, 0)), [], runtime.device)
    model = runtime.move_to_device(Checkpoint.load(FORMAT_1_CHECKPOINT).build_model()).eval()
    order = np.argsort(~split.has_threat)
    expected = mining.mine_hard_negatives(predictor, split, order, HardNegativePool())
    detector = mining.DeviceDetector(model, runtime, augmenter, batch_size=4)
    actual = mining.mine_hard_negatives(detector, split, order, HardNegativePool())
    assert len(set(expected.image_indices)) > 2
    actual, expected = (pool.select(pool.scores > 0.1) for pool in (actual, expected))
    np.testing.assert_allclose(actual.table, expected.table, atol=1e-3 if device == "cpu" else 0.5)


@pytest.mark.gpu
def test_plus_recipe_trains_and_mines_on_a_gpu_with_default_options(family):
    overrides = [
        override for override in get_plus_overrides(family) if not override.startswith(("device", "solver.batch"))
    ]
    with (
        patch.object(mining, "MIN_SCORE", 1e-6),
        patch.object(mining, "_detect_files", side_effect=AssertionError("Mining read files.")),
        patch.object(device_scaling, "MIN_UPDATES", 4),
    ):
        run_command("train", *overrides, "solver.epochs=4", "workers=2", "output_dir=run")
    last = Checkpoint.load("run/last.pt")
    assert last.settings["solver"]["batch_size"] == 8
    assert len(last.training["alarms"])


def test_mining_on_two_ranks_matches_one_rank():
    launch(assert_hard_negatives_match_single_process, "cpu", 2)


def test_time_budget_ends_run_with_decayed_learning_rate():
    start_time = time.time()
    learning_rates = []
    run_step = TrainingEngine.run_step

    def run_recorded_step(engine, *arguments):
        losses = run_step(engine, *arguments)
        learning_rates.append(engine.param_groups[0]["lr"])
        return losses

    with (
        patch.object(TrainingEngine, "run_step", run_recorded_step),
        patch("time.time", lambda: start_time + 2 * len(learning_rates)),  # only steps take time, 2 s each
        patch.object(time_budget, "estimate_evaluation_seconds", return_value=10),
    ):
        overrides = [*get_plus_overrides("yolo"), "solver.epochs=1000"]
        run_command("train", *overrides, "solver.max_minutes=1", "output_dir=run")
        assert len(learning_rates) == (60 - 10) / 2
        assert learning_rates[-1] < 0.1 * max(learning_rates)
        assert load_json("run/metrics.json")["images"] == 5
        run_command("train", "resume=run")
        assert len(learning_rates) == 25
        run_command("train", "resume=run", "solver.max_minutes=1.5")
        assert len(learning_rates) == 40
        message = get_error_message("train", *overrides, "solver.max_minutes=0.1", "output_dir=short")
    assert "solver.max_minutes=0.1 (6 s) is less than" in message
    assert not Path("short/best.pt").exists()
