"""An image whose content is unlike that of the training scans is never clear."""

import pickle
from pathlib import Path

import cv2
import numpy as np
import pytest

import xraydet
from tests.helpers import (
    FORMAT_1_CHECKPOINT,
    generate_benign_scans,
    get_error_message,
    load_json,
    load_threat_scan,
    run_command,
    write_file,
)
from xraydet.data.images import write_image
from xraydet.inference.content_checks import find_content_fault, measure_content
from xraydet.inference.statistics import fit_content_limits

THREAT_IMAGE = load_threat_scan()
BENIGN_IMAGES = generate_benign_scans(30, size=256, first_seed=1000)
BENIGN_IMAGE = BENIGN_IMAGES[0]


def fill_region(image, region, value):
    image = image.copy()
    image[region] = value
    return image


def generate_noise(mean, std, shape=BENIGN_IMAGE.shape):
    return np.random.default_rng(0).normal(mean, std, shape).clip(0, 255).astype(np.uint8)


def draw_cluttered_bag():
    """Return a bag with many vertical edges and a faint outline."""
    image = fill_region(np.full_like(BENIGN_IMAGE, 252), np.s_[20:236, 20:236], (250, 235, 215))
    for x in range(30, 220, 24):
        image[40:216, x : x + 12] = (60, 110, 200)
    return (image - generate_noise(2, 2).astype(int)).astype(np.uint8)


STATISTICS_FREE_FAULTS = [
    ("blank", np.full_like(BENIGN_IMAGE, 255)),
    ("blank", np.zeros_like(BENIGN_IMAGE)),
    ("blank", generate_noise(250, 2)),
    ("blank", fill_region(np.full_like(BENIGN_IMAGE, 255), np.s_[100], 0)),
    ("blank", BENIGN_IMAGE // 64),
    ("too_small", BENIGN_IMAGE[:1, :1]),
    ("too_small", cv2.resize(BENIGN_IMAGE, (24, 24))),
    ("too_small", BENIGN_IMAGE[100:110]),
    ("noise", generate_noise(160, 60)),
    ("noise", generate_noise(2000, 3000).astype(np.uint16)),
    ("opaque_region", fill_region(BENIGN_IMAGE, np.s_[128:], 0)),
    ("opaque_region", fill_region(BENIGN_IMAGE, np.s_[60:160, 60:160], generate_noise(15, 5, (100, 100, 1)))),
    ("opaque_region", 255 - BENIGN_IMAGE),
    ("constant_region", fill_region(BENIGN_IMAGE, np.s_[128:], 128)),
    ("constant_region", fill_region(BENIGN_IMAGE, np.s_[:, 128:], (0, 135, 0))),
    ("constant_region", fill_region(BENIGN_IMAGE, np.s_[128:], BENIGN_IMAGE[128])),
    ("truncated_content", fill_region(draw_cluttered_bag(), np.s_[128:], 255)),
    ("truncated_content", fill_region(draw_cluttered_bag(), np.s_[:128], 220)),
]
COLOR_FAULTS = {
    "bgr": BENIGN_IMAGE[..., ::-1],
    "gray": cv2.cvtColor(BENIGN_IMAGE, cv2.COLOR_RGB2GRAY),
    "other_palette": BENIGN_IMAGE[..., [1, 0, 2]],
    "dim": (BENIGN_IMAGE * 0.6).astype(np.uint8),
}


@pytest.fixture(scope="module", params=["format_1", "format_2"])
def non_alarming_detector(request, screening_checkpoint):
    """A detector that never alarms, so that every status comes from the checks."""
    return xraydet.load(
        FORMAT_1_CHECKPOINT if request.param == "format_1" else screening_checkpoint, threshold=1, device="cpu"
    )


@pytest.mark.parametrize(("cause", "image"), STATISTICS_FREE_FAULTS, ids=[cause for cause, _ in STATISTICS_FREE_FAULTS])
def test_content_fault_gives_error_with_its_cause(non_alarming_detector, cause, image):
    decision = non_alarming_detector.screen([image])
    assert (decision.status, decision.cause) == ("error", cause)
    with pytest.raises(xraydet.ScanError) as raised:
        non_alarming_detector(image)
    assert pickle.loads(pickle.dumps(raised.value)).cause == cause


def test_truncation_by_empty_columns_is_an_error_unless_seen_in_training(screening_checkpoint):
    image = fill_region(draw_cluttered_bag(), np.s_[128:], 255).swapaxes(0, 1)
    assert xraydet.load(screening_checkpoint, threshold=1).screen([image]).cause == "truncated_content"
    measures = [measure_content(sample.copy(), (256, 256)) for sample in (image, *BENIGN_IMAGES)]
    assert measures[0].cut_edge_height < fit_content_limits(measures).max_cut_edge_height


def test_intact_benign_scans_are_clear(non_alarming_detector):
    assert {non_alarming_detector.screen([image]).status for image in BENIGN_IMAGES} == {"clear"}


@pytest.mark.parametrize("image", COLOR_FAULTS.values(), ids=COLOR_FAULTS)
def test_out_of_distribution_colors_are_an_error_unless_check_colors_is_false(screening_checkpoint, image):
    decision = xraydet.load(screening_checkpoint, threshold=1).screen([image])
    assert (decision.status, decision.cause) == ("error", "color")
    assert "check_colors=false" in decision.error
    unchecked = xraydet.load(screening_checkpoint, threshold=1, check_colors=False)
    assert unchecked.screen([image]).status == "clear"
    assert unchecked.screen([np.zeros_like(image)]).status == "error"


def test_alarm_takes_precedence_over_a_content_fault(screening_checkpoint):
    detector = xraydet.load(screening_checkpoint)
    half_written = fill_region(THREAT_IMAGE, np.s_[-40:], 128)
    assert detector.load_image(half_written).fault.cause == "constant_region"
    assert len(detector(half_written)) > 0
    decision = detector.screen([THREAT_IMAGE, np.full_like(THREAT_IMAGE, 255)])
    assert (decision.status, decision.cause, decision.error) == ("alarm", None, None)


def test_fit_content_limits_adapts_to_training_images_and_ignores_outliers():
    def fit_limits(images):
        return fit_content_limits([measure_content(image, (256, 256)) for image in images])

    def get_cause(image, limits):
        fault = find_content_fault(measure_content(image, (256, 256)), limits)
        return fault and fault.cause

    half_black = fill_region(BENIGN_IMAGE, np.s_[128:], 0)
    assert get_cause(half_black, fit_limits([*BENIGN_IMAGES * 5, half_black])) == "opaque_region"
    inverted_limits = fit_limits([255 - image for image in BENIGN_IMAGES[1:]])
    assert get_cause(255 - BENIGN_IMAGE, inverted_limits) is None
    gray_images = [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None].repeat(3, 2) for image in BENIGN_IMAGES]
    assert get_cause(gray_images[0], fit_limits(gray_images[1:])) is None
    assert get_cause(BENIGN_IMAGE, fit_limits(gray_images[1:])) == "color"


def test_eval_scores_detections_of_images_with_a_content_fault(screening_checkpoint):
    detector = xraydet.load(screening_checkpoint)
    image = fill_region(THREAT_IMAGE, np.s_[-40:], 128)
    detections = detector(image)
    corners = detections.boxes[0].reshape(2, 2) / 256
    row = [detections.labels[0], *corners.mean(0), *np.diff(corners, axis=0)[0]]
    write_image(Path("data/val/a.png"), image)
    write_file("data/val/a.txt", " ".join(map(str, row)))
    write_file("data/classes.txt", "\n".join(detector.classes))
    data = ["data=yolo", "data.root=data", "plots=false"]
    run_command("eval", f"checkpoint={screening_checkpoint}", *data, "threshold=1", "output_dir=model")
    run_command("eval", "predictions=model/predictions.json", *data, "output_dir=file")
    metrics = load_json("model/metrics.json")
    assert (metrics["map50"], metrics["errors"], metrics["refused"]) == (1, 0, {"constant_region": 1})
    assert load_json("file/metrics.json")["map50"] == 1
    (entry,) = load_json("model/predictions.json")
    assert (entry["status"], entry["cause"]) == ("error", "constant_region")


def test_predict_reports_color_fault_unless_check_colors_is_false(screening_checkpoint):
    write_image(Path("scans/bgr.png"), COLOR_FAULTS["bgr"])
    options = [f"checkpoint={screening_checkpoint}", "source=scans", "threshold=1"]
    assert "1 color" in get_error_message("predict", *options, "output_dir=checked")
    assert load_json("checked/predictions.json")[0]["cause"] == "color"
    assert Path("checked/images/bgr.png").exists()
    run_command("predict", *options, "check_colors=false", "output_dir=unchecked")
    assert load_json("unchecked/summary.json")["check_colors"] is False
