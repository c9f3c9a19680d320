"""Comparing the rates of alarms and errors among the last bags with those at calibration."""

from collections import deque
from statistics import median

from scipy.special import bdtr, bdtrc

from xraydet.checkpoint import Calibration
from xraydet.evaluation.screening import compute_rate_interval

WINDOW_BAG_COUNT = 1_000
SIGNIFICANCE_LEVEL = 0.001
"""It is low, since a lane repeats the tests at every summary."""


class RecentVerdicts:
    """The statuses and latencies of the last `WINDOW_BAG_COUNT` bags."""

    def __init__(self) -> None:
        self._statuses: deque[str] = deque(maxlen=WINDOW_BAG_COUNT)
        self._latencies_ms: deque[float] = deque(maxlen=WINDOW_BAG_COUNT)

    def add_bag(self, status: str, latency_ms: float) -> None:
        self._statuses.append(status)
        self._latencies_ms.append(latency_ms)

    def compute_median_latency_ms(self) -> float | None:
        return round(median(self._latencies_ms), 1) if self._latencies_ms else None

    def describe_rate_departures(self, calibration: Calibration) -> list[str]:
        """Return a message for each rate that a one-sided binomial test finds outside its calibrated range.

        The upper limit for alarms is the guaranteed rate. The other limits are the ends of the confidence intervals
        of the calibration bags' rates, if `calibration` has their counts.
        """
        max_alarm_rate = max_error_rate = calibration.false_alarm_rate
        min_alarm_rate = 0.0
        if calibration.alarms is not None and calibration.errors is not None:
            min_alarm_rate, _ = compute_rate_interval(calibration.alarms, calibration.bags)
            _, max_error_rate = compute_rate_interval(calibration.errors, calibration.bags)
        bag_count = len(self._statuses)
        messages = []
        for status, min_rate, max_rate in (("alarm", min_alarm_rate, max_alarm_rate), ("error", 0.0, max_error_rate)):
            count = self._statuses.count(status)
            if count and bdtrc(count - 1, bag_count, max_rate) < SIGNIFICANCE_LEVEL:
                comparison = f"above the calibrated maximum of {max_rate:.2%}"
            elif bdtr(count, bag_count, min_rate) < SIGNIFICANCE_LEVEL:
                comparison = f"below the calibrated minimum of {min_rate:.2%}"
            else:
                continue
            messages.append(
                f"The {status} rate of the last {bag_count:,} bags is {count / bag_count:.2%}, "
                f"which is significantly {comparison}."
            )
        return messages
