from pathlib import Path

import pytest

import xraydet
from tests.helpers import FORMAT_1_CHECKPOINT, FORMAT_1_IMAGE
from xraydet.checkpoint import Calibration, Checkpoint
from xraydet.lane.rate_monitor import RecentVerdicts

CALIBRATION = Calibration(false_alarm_rate=0.05, confidence=0.95, bags=2000, views=1, alarms=80, errors=2)
WITHOUT_COUNTS = CALIBRATION.model_copy(update={"alarms": None, "errors": None})


@pytest.mark.parametrize(
    ("calibration", "counts", "expected"),
    [
        (CALIBRATION, {}, []),
        (CALIBRATION, {"alarm": 2}, []),
        (CALIBRATION, {"clear": 925, "alarm": 72, "error": 3}, []),
        (
            CALIBRATION,
            {"clear": 920, "alarm": 80},
            ["alarm rate of the last 1,000 bags is 8.00%, which is significantly above"],
        ),
        (
            CALIBRATION,
            {"clear": 995, "alarm": 5},
            ["alarm rate of the last 1,000 bags is 0.50%, which is significantly below"],
        ),
        (CALIBRATION, {"clear": 940, "alarm": 40, "error": 20}, ["error rate"]),
        (CALIBRATION, {"error": 500, "clear": 960, "alarm": 40}, []),
        (WITHOUT_COUNTS, {"clear": 980, "error": 20}, []),
        (WITHOUT_COUNTS, {"clear": 800, "alarm": 100, "error": 100}, ["alarm rate", "error rate"]),
    ],
)
def test_rate_departures(calibration, counts, expected):
    verdicts = RecentVerdicts()
    for status, count in counts.items():
        for _ in range(count):
            verdicts.add_bag(status, latency_ms=1)
    messages = verdicts.describe_rate_departures(calibration)
    assert all(text in message for text, message in zip(expected, messages, strict=True))


def test_predict_logs_summaries_with_rate_warnings():
    Checkpoint.load(FORMAT_1_CHECKPOINT).model_copy(update={"calibration": CALIBRATION}).save(Path("model.pt"))
    Path("scans").mkdir()
    for index in range(4):
        Path(f"scans/{index}.png").write_bytes(FORMAT_1_IMAGE.read_bytes())
    result = xraydet.predict(["checkpoint=model.pt", "source=scans", "summary_minutes=1e-9", "draw=false"])
    (message,) = result.summary["rate_warnings"]
    log_text = (result.output_directory / "log.txt").read_text()
    assert message in log_text
    assert "2 scans: 2 alarm" in log_text
