import numpy as np
import pytest

from tests.evaluation.detections import BOX, DISJOINT_BOX, build_detections
from tests.helpers import build_split
from xraydet.analysis.intervals import MetricSamples, bootstrap_mean_ap, estimate_difference
from xraydet.evaluation.average_precision import compute_average_precision
from xraydet.evaluation.matching import match_detections


def test_bootstrap_equals_evaluation_of_repeated_images():
    rng = np.random.default_rng(1)
    split = build_split([[(*BOX, 0, 0)]] * 9)
    detections = [build_detections((*BOX, 0, rng.random()), (*DISJOINT_BOX, 0, rng.random())) for _ in range(9)]
    image_indices = np.random.default_rng(0).integers(9, size=9)
    repeated_matches = match_detections(split, [detections[index] for index in image_indices], "coco")
    expected = compute_average_precision(repeated_matches, np.ones((1, 9)), "coco")[0, 0, 0]
    resampled = bootstrap_mean_ap(match_detections(split, detections, "coco"), "coco", 1)
    assert resampled["map50"][0] == pytest.approx(expected)


@pytest.mark.parametrize(("seed_count", "seed_noise"), [(2, 2.0), (3, 1.0), (5, 0.2)])
def test_difference_interval_has_nominal_coverage(seed_count, seed_noise):
    rng = np.random.default_rng(0)

    def simulate_runs(mean_image_scores, resamples):
        scores = mean_image_scores + 5 * rng.normal(size=100) + seed_noise * rng.normal(size=(seed_count, 1))
        return MetricSamples(scores.mean(1), scores[:, resamples].mean(2))

    true_difference = 1
    covered_count = 0
    for _ in range(500):
        image_scores = 20 * rng.normal(size=100)
        resamples = rng.integers(100, size=(200, 100))
        variant = simulate_runs(image_scores + true_difference, resamples)
        interval = estimate_difference(variant, simulate_runs(image_scores, resamples))
        covered_count += interval.low <= true_difference <= interval.high
    assert 0.92 <= covered_count / 500 <= 0.99
