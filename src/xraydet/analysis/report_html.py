"""`report.html`: one file with a report's tables, its figures, and each model's errors on the scans."""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from xraydet.analysis.report_tables import ERROR_HEADERS
from xraydet.analysis.tables import Table


def format_html_report(
    notes: Sequence[str], tables: Sequence[Table], figures: Mapping[Path, str], browser: Mapping[str, Any]
) -> str:
    """Return the page, which refers to no other file.

    Args:
        notes: The paragraphs above the tables.
        tables: The tables.
        figures: The title of each PNG file to embed.
        browser: The result of `build_error_browser`.
    """
    environment = Environment(
        loader=PackageLoader("xraydet.analysis"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    encoded_figures = {title: base64.b64encode(path.read_bytes()).decode() for path, title in figures.items()}
    return environment.get_template("report.html").render(
        notes=notes, tables=tables, figures=encoded_figures, browser=browser, error_headers=ERROR_HEADERS
    )
