from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from tests.evaluation.detections import BOX, DISJOINT_BOX
from tests.helpers import build_split
from xraydet.data.split import BagGrouping, PackedStrings
from xraydet.evaluation.decision import count_refused_images, decide_bag_statuses
from xraydet.evaluation.matching import match_detections
from xraydet.evaluation.screening import compute_bag_scores, compute_roc_curve, compute_screening_metrics
from xraydet.faults import Fault
from xraydet.structures import Detections

FATAL_FAULT = Fault("unreadable", "")
CONTENT_FAULT = Fault("color", "")


def build_detection(score, box=BOX, label=0):
    return Detections(np.array([box], np.float32), np.array([score], np.float32), np.array([label]))


def score_bags(split, detections, faults=None):
    return compute_bag_scores(split, detections, match_detections(split, detections, "coco"), faults or {})


@pytest.fixture
def bag_scores():
    """The scores of 5 threat bags and 100 benign bags."""
    threat_detections = [
        build_detection(0.99),
        build_detection(0.99, DISJOINT_BOX),
        build_detection(0.99, label=1),
        build_detection(0.5),
        build_detection(0.001),
    ]
    benign_detections = [build_detection(score) for score in np.linspace(0.01, 0.6, 100)]
    return score_bags(build_split([[(*BOX, 0, 0)]] * 5 + [[]] * 100), threat_detections + benign_detections)


def test_screening_metrics_match_scipy(bag_scores):
    metrics = compute_screening_metrics(bag_scores, [0.4, 1.0])
    assert metrics["at_false_alarm_rate"]["0.001"] == {"benign_bags_needed": 2995}
    assert metrics["at_false_alarm_rate"]["0.01"] == {"benign_bags_needed": 299}
    point = metrics["at_false_alarm_rate"]["0.05"]
    assert [point[key]["rate"] for key in ("false_alarms", "any_alarm", "right_object")] == [0.05, 0.6, 0.2]
    assert [point["any_alarm"][key] for key in ("low", "high")] == pytest.approx(stats.binomtest(3, 5).proportion_ci())
    assert [metrics["at_thresholds"][key]["rate"] for key in ("any_alarm", "right_object")] == [0.6, 0.4]
    u_statistic = stats.mannwhitneyu(bag_scores.any_alarm.max(1), bag_scores.benign.max(1)).statistic
    assert metrics["auc"] == pytest.approx(u_statistic / (5 * 100))


def test_roc_curve_lists_rates_by_descending_threshold(bag_scores):
    expected_rows = [[0.99, 0, 0.6, 0.2], [0.5, 0.17, 0.8, 0.4]]
    np.testing.assert_allclose(compute_roc_curve(bag_scores)[:2], expected_rows, rtol=1e-6)


def test_bag_scores_combine_views_and_penalize_fatal_faults():
    split = build_split([[(*BOX, 0, 0)]] * 4 + [[]] * 5)
    views = BagGrouping(np.array([0, 0, 1, 1, 2, 2, 3, 3, 4]), PackedStrings("abcde"), np.arange(5) == 4)
    threat_detections = [build_detection(0.1), build_detection(0.9), build_detection(0.9), Detections.create_empty()]
    benign_detections = [build_detection(0.2)] * 5
    faults = {3: FATAL_FAULT, 6: FATAL_FAULT}
    scores = score_bags(replace(split, views=views), threat_detections + benign_detections, faults)
    assert scores.any_alarm.max(1).tolist() == scores.right_object.max(1).tolist() == pytest.approx([0.9, 0])
    assert scores.benign.max(1).tolist() == pytest.approx([0.2, np.inf, np.inf])


def test_bag_scores_penalize_content_fault_only_on_benign_bag():
    split = build_split([[(*BOX, 0, 0)], [], []])
    detections = [build_detection(score) for score in (0.9, 0.2, 0.2)]
    scores = score_bags(split, detections, {0: CONTENT_FAULT, 1: CONTENT_FAULT})
    assert scores.any_alarm.max(1).tolist() == pytest.approx([0.9])
    assert scores.benign.max(1).tolist() == pytest.approx([np.inf, 0.2])


def test_count_refused_images_excludes_alarming_bags_and_fatal_faults():
    views = BagGrouping(np.array([0, 0, 1, 1, 2, 2]), PackedStrings("abc"), np.zeros(3, bool))
    split = replace(build_split([[]] * 6), views=views)
    detections = [build_detection(score) for score in (0.1, 0.9, 0.1, 0.1, 0.1, 0.1)]
    faults = {0: CONTENT_FAULT, 2: CONTENT_FAULT, 4: FATAL_FAULT}
    bag_decisions = decide_bag_statuses(split, detections, faults, [0.5, 0.5])
    assert [bag.decision.status for bag in bag_decisions] == ["alarm", "error", "error"]
    assert count_refused_images(bag_decisions, faults) == {"color": 1}
