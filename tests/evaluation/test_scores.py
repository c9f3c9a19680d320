import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.data.coco_files import build_annotation, write_annotation_file, write_images
from tests.evaluation.detections import BOX, DISJOINT_BOX, build_detections
from tests.helpers import build_dataset, build_split
from xraydet.analysis.score_plots import compute_confusion_matrix
from xraydet.evaluation.average_precision import compute_average_precision
from xraydet.evaluation.matching import IGNORED, TRUE_POSITIVE, match_detections
from xraydet.evaluation.metrics import compute_metrics, compute_size_metrics
from xraydet.structures import Detections

IMAGE_COUNT = 12


def evaluate_detections(annotations, detections, protocol="coco", subset_masks=None):
    split = build_split(annotations)
    matches = match_detections(split, detections, protocol)
    return compute_metrics(matches, split.class_names, protocol, subset_masks or {})


def generate_random_case(seed, unit=2):
    """Return annotations and detections with many tied IoUs and scores. One image exceeds COCO's detection limit.

    The sides of the boxes are 4 to 7 times `unit`.
    """
    rng = np.random.default_rng(seed)

    def sample_boxes(count):
        top_left = rng.integers(0, 4, (count, 2)) * unit
        return np.c_[top_left, top_left + rng.integers(4, 8, (count, 2)) * unit]

    def sample_annotations():
        return [(*box, rng.integers(2), rng.random() < 0.15) for box in sample_boxes(rng.integers(5))]

    def sample_detections(count):
        return build_detections(*((*box, rng.integers(2), rng.integers(1, 20) / 20) for box in sample_boxes(count)))

    annotations = [sample_annotations() for _ in range(IMAGE_COUNT)]
    annotations[0] += [(*BOX, 0, 0), (*BOX, 1, 0)]
    detection_counts = [250, *rng.integers(12, size=IMAGE_COUNT - 1)]
    return annotations, [sample_detections(count) for count in detection_counts]


def compute_pycocotools_ap(annotations, detections, area_range_count=1):
    """Return AP [area range, class, IoU threshold], for the first of the ranges all, small, medium and large."""

    def build_entry(image_id, x1, y1, x2, y2, label):
        bbox = [x1, y1, x2 - x1, y2 - y1]
        return {"image_id": image_id, "category_id": int(label), "bbox": bbox, "area": bbox[2] * bbox[3]}

    entries = [
        build_entry(image_id, *row[:5]) | {"iscrowd": int(row[5])}
        for image_id, rows in enumerate(annotations)
        for row in rows
    ]
    ground_truth = COCO()
    ground_truth.dataset = {
        "info": {},
        "images": [{"id": image_id} for image_id in range(len(annotations))],
        "categories": [{"id": 0}, {"id": 1}],
        "annotations": [entry | {"id": annotation_id} for annotation_id, entry in enumerate(entries, 1)],
    }
    ground_truth.createIndex()
    results = [
        build_entry(image_id, *box, label) | {"score": score}
        for image_id, result in enumerate(detections)
        for box, label, score in zip(result.boxes, result.labels, result.scores, strict=True)
    ]
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    evaluation.params.areaRng = evaluation.params.areaRng[:area_range_count]
    evaluation.params.maxDets = [100]
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation.eval["precision"][..., 0].mean(1).T


# With these units, sides of 4 to 7 units give areas below, on and above 32 * 32 or 96 * 96.
@pytest.mark.parametrize("unit", [6, 8, 16, 24])
@pytest.mark.parametrize("seed", range(4))
def test_ap75_and_size_metrics_equal_pycocotools(seed, unit):
    annotations, detections = generate_random_case(seed, unit)
    overall_ap, *size_aps = compute_pycocotools_ap(annotations, detections, area_range_count=4)
    expected = [overall_ap[:, 5].mean(), *(ap[ap >= 0].mean() if ap.max() >= 0 else None for ap in size_aps)]
    split = build_split(annotations)
    matches = match_detections(split, detections, "coco")
    metrics = compute_metrics(matches, split.class_names, "coco", {}) | compute_size_metrics(split, matches, "coco")
    actual = [metrics[key] for key in ("map75", "map_small", "map_medium", "map_large")]
    assert actual == pytest.approx(expected, abs=1e-12)
    assert metrics["per_class"]["b"]["ap75"] == pytest.approx(overall_ap[1, 5])


@pytest.mark.parametrize("protocol", ["coco", "voc"])
def test_size_metrics_count_boundary_box_with_fractional_corners_in_both_ranges(protocol):
    box = (500.1, 500.1, 532.1, 532.1)
    split = build_split([[(*box, 0, 0)]])
    matches = match_detections(split, [build_detections((*box, 0, 0.9))], protocol)
    assert compute_size_metrics(split, matches, protocol) == {"map_small": 1, "map_medium": 1, "map_large": None}


@given(st.integers(0, 10**6))
def test_coco_ap_equals_pycocotools_on_split_and_subset(seed):
    annotations, detections = generate_random_case(seed)
    matches = match_detections(build_split(annotations), detections, "coco")
    image_weights = np.array([np.ones(IMAGE_COUNT), np.arange(IMAGE_COUNT) < 7])
    split_ap, subset_ap = compute_average_precision(matches, image_weights, "coco")
    np.testing.assert_allclose(split_ap, compute_pycocotools_ap(annotations, detections)[0], atol=1e-12)
    np.testing.assert_allclose(subset_ap, compute_pycocotools_ap(annotations[:7], detections[:7])[0], atol=1e-12)


@given(st.integers(0, 10**6))
def test_paper_and_voc_ap_equal_reference_formulas(seed):
    annotations, detections = generate_random_case(seed)
    for protocol in ("paper", "voc"):
        matches = match_detections(build_split(annotations), detections, protocol)
        outcomes = matches.outcomes[0, matches.get_class_slice(0)]
        true_positives = (outcomes[outcomes != IGNORED] == TRUE_POSITIVE).cumsum()
        recall = np.r_[0, true_positives / matches.counts[:, 0].sum(), 1]
        precision = np.r_[1, true_positives / np.arange(1, len(true_positives) + 1), 0]
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        curve = np.interp(np.linspace(0, 1, 101), recall, envelope)
        expected = (np.diff(recall) * envelope[1:]).sum() if protocol == "voc" else (curve[1:] + curve[:-1]).mean() / 2
        actual = compute_average_precision(matches, np.ones((1, IMAGE_COUNT)), protocol)[0, 0, 0]
        assert actual == pytest.approx(expected)


@pytest.mark.parametrize(
    ("protocol", "full_recall_ap", "partial_recall_ap"), [("coco", 1, 0.802), ("paper", 0.995, 0.9), ("voc", 1, 0.8)]
)
def test_map_matches_known_values(protocol, full_recall_ap, partial_recall_ap):
    annotations = [[(*BOX, 0, 0)]] * 10
    true_positive = build_detections((*BOX, 0, 0.9))
    assert evaluate_detections(annotations, [true_positive] * 10, protocol)["map50"] == pytest.approx(full_recall_ap)
    metrics = evaluate_detections(annotations, [true_positive] * 8 + [build_detections()] * 2, protocol)
    assert metrics["map50"] == pytest.approx(partial_recall_ap, abs=1e-3)
    assert (metrics["precision"], metrics["recall"]) == pytest.approx((1, 0.8), abs=1e-3)
    assert evaluate_detections(annotations, [build_detections()] * 10, protocol)["map50"] == 0


@pytest.mark.parametrize(("protocol", "expected_recall"), [("coco", 1), ("paper", 0.5), ("voc", 0.5)])
def test_matching_falls_back_to_second_best_annotation_only_for_coco(protocol, expected_recall):
    annotations = [[(*BOX, 0, 0), (10, 10, 30, 34, 0, 0)]]
    detections = [build_detections((*BOX, 0, 0.9), (10, 10, 30, 31, 0, 0.8))]
    assert evaluate_detections(annotations, detections, protocol)["recall"] == expected_recall


def test_size_metrics_use_positive_coco_area_instead_of_box_area():
    write_images("data/a.png")
    areas = [300, 0, "unknown", None]
    annotations = [build_annotation(1, bbox=(x, 0, 40, 40), area=area) for x, area in enumerate(areas)]
    write_annotation_file("data/labels.json", {1: "a.png"}, annotations)
    split = build_dataset("coco", "data/labels.json").get_split("val")
    assert split.compute_annotation_areas().tolist() == [300, 1600, 1600, 1600]
    matches = match_detections(split, [build_detections((0, 0, 40, 40, 0, 0.9))], "coco")
    assert compute_size_metrics(split, matches, "coco")["map_small"] == 1


def test_map_decreases_with_false_positive_on_benign_image():
    annotations = [[(*BOX, 0, 0)], []]
    true_positive = build_detections((*BOX, 0, 0.5))
    assert evaluate_detections(annotations, [true_positive, build_detections()])["map50"] == 1
    assert evaluate_detections(annotations, [true_positive, build_detections((*BOX, 0, 0.9))])["map50"] == 0.5


def test_metrics_are_none_for_class_or_subset_without_annotations():
    metrics = evaluate_detections(
        [[(*BOX, 0, 0)], []],
        [build_detections((*BOX, 0, 0.5), (*BOX, 1, 0.9)), build_detections()],
        subset_masks={"benign": np.array([False, True])},
    )
    assert metrics["map50"] == 1
    assert metrics["per_class"]["b"]["ap50"] is None
    assert metrics["subsets"]["benign"]["map50"] is None


@given(st.integers(0, 10**6), st.floats(0, 1))
def test_coco_map_never_increases_with_min_score(seed, min_score):
    annotations, detections = generate_random_case(seed)
    filtered = [image_detections.filter_by_score([min_score, min_score]) for image_detections in detections]
    filtered_map = evaluate_detections(annotations, filtered)["map50_95"]
    assert filtered_map <= evaluate_detections(annotations, detections)["map50_95"]


def test_threshold_separates_true_from_false_positives():
    detections = build_detections((*BOX, 0, 0.8), (*DISJOINT_BOX, 0, 0.3))
    metrics = evaluate_detections([[(*BOX, 0, 0)]] * 4, [detections] * 4)
    assert 0.3 < metrics["threshold"] < 0.8
    assert (metrics["precision"], metrics["recall"]) == (1, 1)


@pytest.mark.parametrize("lowest_true_score", [0.02, 0.045, 0.06, 0.2, 0.97])
@pytest.mark.parametrize("false_positive_count", [0, 5])
def test_threshold_finds_narrow_f1_peak(lowest_true_score, false_positive_count):
    highest_false_score = lowest_true_score - 0.01
    boxes = np.float32([BOX, *[DISJOINT_BOX] * false_positive_count])
    scores = np.float32([lowest_true_score, *[highest_false_score] * false_positive_count])
    metrics = evaluate_detections([[(*BOX, 0, 0)]] * 4, [Detections(boxes, scores, np.zeros(len(boxes), int))] * 4)
    assert (metrics["precision"], metrics["recall"]) == (1, 1)
    assert lowest_true_score / 3 < metrics["threshold"] <= lowest_true_score


def test_confusion_matrix_prefers_same_class_and_counts_background():
    split = build_split([[(*BOX, 0, 0)], [(*BOX, 0, 0)], [(*BOX, 1, 0)], []])
    detections = [
        build_detections((*BOX, 0, 0.6), (*BOX, 1, 0.9)),
        build_detections((*BOX, 1, 0.9)),
        build_detections((*BOX, 1, 0.1)),
        build_detections((*BOX, 0, 0.9)),
    ]
    matrix = compute_confusion_matrix(split, match_detections(split, detections, "coco"), 0.5)
    assert matrix.tolist() == [[1, 1, 0], [0, 0, 1], [1, 1, 0]]
