import warnings
from pathlib import Path

import matplotlib
import pytest

from xraydet.analysis.charts import COLUMN_WIDTH, DPI, write_bar_chart
from xraydet.data.images import read_image


def get_rc_params():
    return dict(dict.items(matplotlib.rcParams))  # rcParams["backend"] would select a backend


def test_bar_chart_writes_column_sized_png_and_pdf_and_preserves_matplotlib_state():
    rc_params = get_rc_params()
    write_bar_chart(Path("chart.png"), ["a", "b"], {"train": [1, None]}, xlabel="Annotations")
    assert read_image("chart.png").shape[1] == pytest.approx(COLUMN_WIDTH * DPI, rel=0.02)
    assert read_image("chart.png")[-round(0.15 * DPI) :].min() < 255  # the legend
    pdf = Path("chart.pdf").read_bytes()
    assert b"/FontFile2" in pdf  # an embedded TrueType font
    assert b"/Type3" not in pdf
    assert get_rc_params() == rc_params


def test_bar_chart_escapes_labels_without_a_font():
    label = "\U0010fffd"  # a private-use code point
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        write_bar_chart(Path("chart.png"), [label], {label: [1]}, xlabel="Annotations")
