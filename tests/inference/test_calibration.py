import shutil
from pathlib import Path

import numpy as np
import pytest

import xraydet
from tests.helpers import (
    FORMAT_1_CHECKPOINT,
    generate_benign_scans,
    get_error_message,
    get_tiny_overrides,
    load_json,
    run_command,
)
from xraydet.checkpoint import Checkpoint
from xraydet.data.images import write_image
from xraydet.errors import UserError
from xraydet.inference.calibration import calibrate_thresholds

TRIAL_COUNT = 1000


def sample_benign_scores(distribution, rng, bag_count=50_000):
    """Return the highest scores of benign bags in four classes, [bag_count, 4]."""
    correlation_scale = {"independent": 0, "correlated": 2, "tied": 1, "sparse": 1}[distribution]
    shared_logits = rng.normal(size=(bag_count, 1)) * correlation_scale
    logits = shared_logits + rng.normal(size=(bag_count, 4)) + np.array([-6, -4, -3, -5])
    scores = 1 / (1 + np.exp(-logits))
    if distribution == "sparse":
        scores[:, :2] *= rng.random((bag_count, 2)) < 0.004
    return (scores.round(2) if distribution == "tied" else scores).astype(np.float32)


@pytest.mark.parametrize("distribution", ["independent", "correlated", "tied", "sparse"])
@pytest.mark.parametrize(("bag_count", "rate", "confidence"), [(299, 0.01, 0.95), (600, 0.05, 0.95), (400, 0.05, 0.8)])
def test_calibrate_thresholds_bounds_the_rate_with_the_given_confidence(distribution, bag_count, rate, confidence):
    rng = np.random.default_rng(0)
    scores = sample_benign_scores(distribution, rng)
    top_scores = scores[(scores >= np.quantile(scores, 0.8, axis=0).clip(min=0.001)).any(1)]  # no other bag can alarm
    true_rates = []
    for _ in range(TRIAL_COUNT):
        thresholds = calibrate_thresholds(rng.choice(scores, bag_count), 0, rate, confidence)
        true_rates.append((top_scores >= thresholds).any(1).sum() / len(scores))
    coverage = (np.array(true_rates) <= rate).mean()
    tolerance = 3 * np.sqrt(confidence * (1 - confidence) / TRIAL_COUNT)
    assert coverage >= confidence - tolerance
    if distribution in ("independent", "correlated"):  # without ties, the bound is also tight
        assert coverage <= confidence + tolerance + (1 - confidence) / 3


def test_calibrate_thresholds_counts_errors_as_false_alarms():
    scores = sample_benign_scores("independent", np.random.default_rng(0), 600)

    def count_alarms(error_count):
        thresholds = calibrate_thresholds(scores[error_count:], error_count, 0.05, 0.95)
        return (scores[error_count:] >= thresholds).any(1).sum()

    assert count_alarms(10) <= count_alarms(0) - 8


def test_calibrate_thresholds_rejects_infeasible_inputs():
    scores = sample_benign_scores("independent", np.random.default_rng(0), 600)
    with pytest.raises(UserError, match="exhausts the false-alarm budget"):
        calibrate_thresholds(scores, 100, 0.05, 0.95)
    with pytest.raises(UserError, match="needs 299 benign bags"):
        calibrate_thresholds(scores[:298], 0, 0.01, 0.95)
    with pytest.raises(UserError, match="600 of 600 calibration bags have score 1"):
        calibrate_thresholds(np.ones_like(scores), 0, 0.05, 0.95)


def test_calibrate_excludes_bags_seen_in_training_or_model_selection():
    run_command("train", *get_tiny_overrides(), "data.val=100", "data.train=20", "solver.epochs=1", "output_dir=run")
    benign_count = load_json("run/metrics.json")["screening"]["benign_bags"]
    run_command("calibrate", "checkpoint=run/last.pt", "false_alarm_rate=0.4", "flip_tta=true", "output_dir=a")
    calibrated = Checkpoint.load("a/calibrated.pt")
    assert calibrated.preprocess.flip_tta
    assert (calibrated.calibration.bags, calibrated.training) == (round(benign_count / 2), None)
    assert "there are 0" in get_error_message(
        "calibrate", "checkpoint=run/best.pt", "split=train", "false_alarm_rate=0.9"
    )
    assert "split cannot be 'test'" in get_error_message("calibrate", "checkpoint=run/best.pt", "split=test")

    # They stay excluded under other names, in another directory, and after fine-tuning on other data.
    Path("copies").mkdir()
    for index, label_path in enumerate(Path("outputs/synthetic").glob("*/[tv][ra]*/*.txt")):
        if not label_path.read_text():
            shutil.copy(label_path.with_suffix(".png"), f"copies/{index}a.png")
            shutil.copy(label_path.with_suffix(".png"), f"copies/{index}b.png")
    run_command(
        "train", *get_tiny_overrides(), "data.seed=1", "solver.epochs=1", "weights=run/best.pt", "output_dir=tuned"
    )
    run_command("calibrate", "checkpoint=tuned/best.pt", "source=copies", "false_alarm_rate=0.4", "output_dir=b")
    assert Checkpoint.load("b/calibrated.pt").calibration.bags == round(benign_count / 2)


def test_calibrate_needs_source_if_the_model_records_no_seen_images():
    assert "does not record" in get_error_message("calibrate", f"checkpoint={FORMAT_1_CHECKPOINT}", "data=synthetic")


def test_calibrate_bounds_the_rate_per_bag_of_two_views(capsys):
    for index, image in enumerate(generate_benign_scans(80)):
        write_image(Path(f"benign/{index // 2}_{('OL', 'SD')[index % 2]}.png"), image)
    options = [f"checkpoint={FORMAT_1_CHECKPOINT}", "source=benign", "false_alarm_rate=0.4"]
    alarm_counts = {}
    for unit, view_options in (("bags", []), ("scans", ["data.views=[]"])):
        run_command("calibrate", *options, *view_options, f"output_dir={unit}")
        capsys.readouterr()
        run_command(
            "predict", f"checkpoint={unit}/calibrated.pt", "source=benign", "draw=false", f"output_dir={unit}/out"
        )
        assert ("a different `views`" in capsys.readouterr().err) == (unit == "scans")
        entries = load_json(f"{unit}/out/predictions.json")
        alarm_counts[unit] = len({entry["bag"] for entry in entries if entry["status"] == "alarm"})
    assert 0 < alarm_counts["bags"] < min(0.4 * 40, alarm_counts["scans"])
    assert Checkpoint.load("bags/calibrated.pt").calibration.bags == 40
    assert xraydet.load("bags/calibrated.pt").thresholds != xraydet.load(FORMAT_1_CHECKPOINT).thresholds
