"""The screening metrics as a CSV file, a plot and a table."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.ticker import FuncFormatter, PercentFormatter
from tabulate import tabulate

from xraydet.analysis.charts import add_legend, open_chart
from xraydet.evaluation.screening import BagScores, compute_roc_curve
from xraydet.files import write_text

RATE_TITLES = {"false_alarms": "False alarms", "any_alarm": "Any alarm", "right_object": "On the right object"}


def write_roc_curve(output_directory: Path, scores: BagScores, *, plots: bool) -> None:
    """Write `roc.csv`, and `roc.png` if `plots` is true."""
    curve = compute_roc_curve(scores)
    rows = [["threshold", *RATE_TITLES], *curve.tolist()]
    write_text(output_directory / "roc.csv", "".join(",".join(map(str, row)) + "\n" for row in rows))
    if not plots:
        return
    title = f"{len(scores.any_alarm):,} threat bags and {len(scores.benign):,} benign ones"
    with open_chart(
        output_directory / "roc.png", title=title, xlabel="False alarms", ylabel="Threat bags caught"
    ) as axes:
        any_alarm_line, right_object_line = axes.step(curve[:, 1], curve[:, 2:], where="post")
        add_legend(axes, [(any_alarm_line, RATE_TITLES["any_alarm"]), (right_object_line, RATE_TITLES["right_object"])])
        # The axis is logarithmic down to the power of ten at or below the rate of a single false alarm.
        decade_count = len(str(len(scores.benign) - 1))
        axes.set_xscale("symlog", linthresh=10.0**-decade_count, linscale=0.3)
        axes.set(xlim=(0, 1), ylim=(0, 1.02))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda rate, _: f"{100 * rate:g}%"))
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def format_screening_table(screening: Mapping[str, Any]) -> str:
    """Format the `screening` section of `metrics.json`, with one row for each operating point."""
    rows = [
        [f"at {100 * float(rate):g}%", *_format_operating_point(point)]
        for rate, point in screening["at_false_alarm_rate"].items()
    ]
    if screening["at_thresholds"]:
        rows.append(["at the model's thresholds", *_format_operating_point(screening["at_thresholds"])])
    return (
        f"Screening {screening['threat_bags']:,} threat bags and {screening['benign_bags']:,} benign ones, "
        f"with 95% intervals:\n{tabulate(rows, ['', *RATE_TITLES.values()], disable_numparse=True)}"
    )


def _format_operating_point(point: Mapping[str, Any]) -> list[str]:
    """Return one cell for each of RATE_TITLES."""
    if "false_alarms" not in point:
        return [f"needs {point['benign_bags_needed']:,} benign bags", "", ""]
    return ["{rate:.1%} ({low:.1%} to {high:.1%})".format(**point[key]) if point[key] else "n/a" for key in RATE_TITLES]
