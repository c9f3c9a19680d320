"""Training reproduces the curves and detections that release 0.1.0 recorded."""

import numpy as np
import pytest

from tests.helpers import REPOSITORY_ROOT, load_json
from tests.reference_runs import RUN_OVERRIDES, record_run
from xraydet.engine import trainer

RELATIVE_TOLERANCE = 1e-3  # the kernels of other CPUs round differently
BOX_TOLERANCE = 0.5  # pixels


def assert_detections_close(actual, expected):
    """Compare the top detections of one image. Detections whose scores nearly tie may swap places."""
    expected_scores = np.array([detection["score"] for detection in expected])
    np.testing.assert_allclose([detection["score"] for detection in actual], expected_scores, rtol=RELATIVE_TOLERANCE)
    # The last detection may tie with one that was not recorded, so it is never compared.
    for index, expected_detection in enumerate(expected[:-1]):
        is_tied = np.isclose(expected_scores, expected_scores[index], rtol=2 * RELATIVE_TOLERANCE, atol=0)
        if is_tied.sum() == 1:
            assert actual[index]["label"] == expected_detection["label"]
            np.testing.assert_allclose(actual[index]["box"], expected_detection["box"], atol=BOX_TOLERANCE)


@pytest.mark.parametrize("name", RUN_OVERRIDES)
def test_training_reproduces_reference_run(name, monkeypatch):
    # The recorded detections are from BatchNorm statistics that still include their initial values.
    monkeypatch.setattr(trainer, "find_stale_batch_norms", lambda model: [])
    expected = load_json(REPOSITORY_ROOT / "tests/fixtures/reference_runs.json")[name]
    actual = record_run(name)
    assert actual["curves"].keys() == expected["curves"].keys()
    for tag, expected_curve in expected["curves"].items():
        np.testing.assert_allclose(actual["curves"][tag], expected_curve, rtol=RELATIVE_TOLERANCE, err_msg=tag)
    for actual_detections, expected_detections in zip(actual["detections"], expected["detections"], strict=True):
        assert_detections_close(actual_detections, expected_detections)
