"""Matplotlib helpers for all plots. They avoid pyplot, so the process's backend and open figures are unaffected."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont
from matplotlib.rcsetup import cycler
from matplotlib.text import Text
from matplotlib.transforms import Bbox

from xraydet.files import open_atomic
from xraydet.fonts import escape_undrawable, find_font, has_glyphs

# Okabe and Ito's colorblind-safe palette, without its yellow. The lengths of these lists are coprime, so that
# neighboring series differ in more than color, and a pair of color and line style repeats only after 28 series.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#555555"]
LINE_STYLES = ["-", "--", "-.", ":"]
MARKERS = ["o", "s", "^", "D", "v"]
HATCHES = ["", "////", "xxxx", "...."]  # one for each cycle through COLORS

# Matplotlib ships this Times. Embedding it takes a fraction of the time of the default font, with its layout tables.
FONT_FAMILY = "STIXGeneral"
RC_PARAMS: Any = {
    "text.parse_math": False,  # a class name may contain dollar signs
    "text.usetex": False,
    "pdf.fonttype": 42,  # TrueType; publishers reject the default Type 3 fonts
    "font.family": FONT_FAMILY,
    "font.size": 9,
    "axes.titlesize": 9,
    "legend.fontsize": 8,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "lines.linewidth": 1.1,
    "axes.linewidth": 0.6,
    "hatch.linewidth": 0.9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=COLORS * len(LINE_STYLES), linestyle=LINE_STYLES * len(COLORS)),
}
DPI = 200

# Lengths in inches.
COLUMN_WIDTH = 3.4  # one column of a two-column paper
MIN_AXES_WIDTH = 1.5
MARGIN = 0.03
BAR_HEIGHT = 0.11
MAX_AXES_HEIGHT = 40

MAX_TWO_COLUMN_LABEL_LENGTH = 25  # characters of a legend entry
BAR_GROUP_HEIGHT = 0.8  # as a fraction of the distance between two categories


@contextmanager
def open_chart(
    path: Path, *, width: float = COLUMN_WIDTH, axes_height: float = 2.0, **axes_properties: Any
) -> Iterator[Axes]:
    """Yield the axes of a new figure, and save the figure as PNG and as vector PDF when the block ends.

    Args:
        path: The PNG file to write. The PDF file has the same stem.
        width: The width of the figure in inches. It grows if its labels would leave less than MIN_AXES_WIDTH.
        axes_height: The height of the axes in inches, without labels and legend.
        **axes_properties: Passed to `Figure.add_axes`, such as `title` and `xlabel`.
    """
    with matplotlib.rc_context(RC_PARAMS):
        figure = Figure((width, axes_height), dpi=DPI)
        FigureCanvasAgg(figure)  # Its renderer caches the text measurements for the layout and the PNG file.
        axes = figure.add_axes((0, 0, 1, 1), **axes_properties)
        yield axes
        for axis in (axes.xaxis, axes.yaxis):
            _escape_tick_labels(axis)
        for text in figure.findobj(Text):
            _select_font(text)
        bounds = _lay_out_figure(figure, axes)
        with open_atomic(path) as file:
            figure.savefig(file, format="png", dpi=DPI, bbox_inches=bounds, pil_kwargs={"compress_level": 3})
        with open_atomic(path.with_suffix(".pdf")) as file:
            figure.savefig(file, format="pdf", bbox_inches=bounds, metadata={"CreationDate": None})


def get_series_style(index: int) -> dict[str, Any]:
    """Return the `color` and `linestyle` of the series `index`."""
    return {"color": COLORS[index % len(COLORS)], "linestyle": LINE_STYLES[index % len(LINE_STYLES)]}


def add_legend(axes: Axes, entries: Sequence[tuple[Any, str]]) -> None:
    """Add a legend of (artist, label) pairs below `axes`.

    The labels are passed explicitly, because Matplotlib omits an artist whose own label starts with an underscore.
    """
    if entries:
        artists, labels = zip(*entries, strict=True)
        column_count = 2 if max(map(len, labels)) <= MAX_TWO_COLUMN_LABEL_LENGTH else 1
        axes.legend(
            artists, labels, loc="upper center", ncols=column_count, frameon=False, borderpad=0, columnspacing=1
        )


def write_bar_chart(
    path: Path, categories: Sequence[str], series: Mapping[str, Sequence[float | None]], *, xlabel: str, digits: int = 0
) -> None:
    """Write a horizontal bar chart with one group of bars for each category.

    Args:
        path: As for `open_chart`.
        categories: The label of each group.
        series: For each legend label, one value per category. None is shown as `n/a`.
        xlabel: The label of the value axis.
        digits: The number of decimals in the label of a bar.
    """
    bar_height = BAR_GROUP_HEIGHT / len(series)
    axes_height = np.clip(BAR_HEIGHT * len(categories) / bar_height, 0.6, MAX_AXES_HEIGHT)
    with open_chart(path, axes_height=axes_height, xlabel=xlabel, xmargin=0.15) as axes:
        legend_entries = []
        for index, (series_name, values) in enumerate(series.items()):
            positions = np.arange(len(categories)) - BAR_GROUP_HEIGHT / 2 + bar_height * (index + 0.5)
            lengths = [value or 0 for value in values]
            cycle, color_index = divmod(index, len(COLORS))
            color = COLORS[color_index]
            hatch = HATCHES[cycle % len(HATCHES)]
            fill = "white" if hatch else color
            bars = axes.barh(positions, lengths, bar_height, color=fill, edgecolor=color, linewidth=0.5, hatch=hatch)
            for position, length, value in zip(positions, lengths, values, strict=True):
                label = " n/a" if value is None else f" {value:.{digits}f}"
                axes.text(length, position, label, va="center_baseline", fontsize=7, in_layout=False)
            legend_entries.append((bars, series_name))
        axes.set_yticks(range(len(categories)), categories)
        axes.set_ylim(max(len(categories), 1) - 0.5, -0.5)
        axes.set_xlim(left=0)
        add_legend(axes, legend_entries)


def _lay_out_figure(figure: Figure, axes: Axes) -> Bbox:
    """Narrow `axes` so that its labels fit the figure's width, put its legend below, and return the bounds in inches.

    This replaces a layout engine and `bbox_inches="tight"`, which would draw the figure once more for each format.
    """

    def measure_axes() -> Bbox:
        bounds = axes.get_tightbbox(bbox_extra_artists=[])
        assert bounds is not None
        return bounds.transformed(figure.dpi_scale_trans.inverted())

    width = figure.get_figwidth()
    label_width = measure_axes().width - axes.get_window_extent().width / DPI
    axes.set_position((0, 0, max(width - label_width - 2 * MARGIN, MIN_AXES_WIDTH) / width, 1))
    bounds = measure_axes()
    if legend := axes.get_legend():
        anchor = np.divide((bounds.intervalx.mean(), bounds.y0), figure.get_size_inches())
        legend.set_bbox_to_anchor(tuple(anchor), figure.transFigure)
        bounds = Bbox.union([bounds, legend.get_window_extent().transformed(figure.dpi_scale_trans.inverted())])
    return bounds.padded(MARGIN)


def _escape_tick_labels(axis: Axis) -> None:
    """Escape undrawable labels in the formatter of `axis`, from which Matplotlib resets their text when it draws."""
    labels = [text.get_text() for text in axis.get_ticklabels()]
    escaped_labels = list(map(escape_undrawable, labels))
    if escaped_labels != labels:
        axis.set_ticks(axis.get_ticklocs(), escaped_labels)


def _select_font(text: Text) -> None:
    """Give non-ASCII `text` a font that has its glyphs, or escape it if no installed font does."""
    content = text.get_text()
    if content.isascii() or has_glyphs(findfont(FONT_FAMILY), content):
        return
    if font_path := find_font(content):
        text.get_fontproperties().set_file(font_path)
    else:
        text.set_text(escape_undrawable(content))
