import pytest

from tests.evaluation.detections import BOX, DISJOINT_BOX, build_detections
from tests.helpers import build_split
from xraydet.evaluation.error_listing import build_error_listing
from xraydet.evaluation.error_types import ERROR_TYPES, classify_errors, compute_lost_ap
from xraydet.evaluation.matching import match_detections

SHIFTED_BOX = (20, 10, 40, 30)  # IoU 1/3 with BOX


def compute_nonzero_lost_ap(annotations, detection_rows):
    """Use the `voc` protocol, whose AP is the exact area under the curve."""
    split = build_split(annotations)
    matches = match_detections(split, [build_detections(*rows) for rows in detection_rows], "voc")
    lost_ap = compute_lost_ap(split, matches, classify_errors(split, matches), "voc")
    assert tuple(lost_ap) == ERROR_TYPES
    return {name: value for name, value in lost_ap.items() if value != 0}


@pytest.mark.parametrize(
    ("first_image_rows", "expected"),
    [
        ([(*BOX, 0, 0.9)], {}),
        ([], {"miss": 1 / 2}),
        ([(*BOX, 1, 0.9)], {"class": 1 / 2}),
        ([(*SHIFTED_BOX, 0, 0.9)], {"localization": 3 / 4}),
        ([(*SHIFTED_BOX, 1, 0.9)], {"miss": 1 / 2}),  # Class 1 has no annotation, so it has no AP to lose.
        ([(*BOX, 0, 0.9), (*BOX, 0, 0.8)], {"duplicate": 1 / 6}),
        ([(*BOX, 0, 0.8), (*DISJOINT_BOX, 0, 0.9)], {"background": 1 / 3}),
        ([(*BOX, 0, 0.8), (*SHIFTED_BOX, 0, 0.9)], {"localization": 1 / 3}),  # removed, since the annotation is matched
        ([(*SHIFTED_BOX, 0, 0.9), (*SHIFTED_BOX, 0, 0.8)], {"localization": 5 / 6}),  # one corrected and one removed
        ([(*BOX, 1, 0.9), (*SHIFTED_BOX, 0, 0.8)], {"class": 5 / 6 - 1 / 4, "localization": 1 / 4}),
    ],
)
def test_lost_ap_matches_known_values(first_image_rows, expected):
    lost_ap = compute_nonzero_lost_ap([[(*BOX, 0, 0)]] * 2, [first_image_rows, [(*BOX, 0, 0.5)]])
    assert lost_ap == pytest.approx(expected)


def test_lost_ap_counts_wrong_class_and_position_as_both():
    detection_rows = [[(*BOX, 0, 0.5), (*SHIFTED_BOX, 1, 0.9)], [(*BOX, 1, 0.5)]]
    assert compute_nonzero_lost_ap([[(*BOX, 0, 0)], [(*BOX, 1, 0)]], detection_rows) == {"both": 1 / 4}


def test_lost_ap_of_undetected_class_is_miss():
    assert compute_nonzero_lost_ap([[(*BOX, 0, 0)], [(*BOX, 1, 0)]], [[(*BOX, 0, 0.5)], []]) == {"miss": 1 / 2}


def test_lost_ap_is_none_without_annotations():
    assert compute_nonzero_lost_ap([[]], [[(*BOX, 0, 0.5)]]) == dict.fromkeys(ERROR_TYPES)


def test_error_listing_applies_class_thresholds_and_ignores_crowds():
    split = build_split([[(*BOX, 0, 0), (*DISJOINT_BOX, 1, 1)], [(*BOX, 1, 0)], [], []], size=(100, 200))
    detections = [
        build_detections((*BOX, 0, 0.5), (*SHIFTED_BOX, 0, 0.6), (*DISJOINT_BOX, 1, 0.9)),
        build_detections((*BOX, 1, 0.6)),
        build_detections((*BOX, 0, 0.4)),
        build_detections((*BOX, 1, 0.8)),
    ]
    matches = match_detections(split, detections, "coco")
    listing = build_error_listing(split, matches, classify_errors(split, matches), [0.5, 0.7])
    assert listing["threshold"] == {"a": 0.5, "b": 0.7}
    assert [image["file"] for image in listing["images"]] == ["000.jpg", "001.jpg", "003.jpg"]
    first, second, benign = listing["images"]
    assert (first["width"], first["height"]) == (200, 100)
    assert [detection["error"] for detection in first["detections"]] == [None, "localization", None]
    assert [annotation["missed"] for annotation in first["annotations"]] == [False, False]
    assert (second["annotations"], second["detections"]) == ([{"label": "b", "box": list(BOX), "missed": True}], [])
    assert benign["detections"] == [{"label": "b", "score": 0.8, "box": list(BOX), "error": "background"}]
