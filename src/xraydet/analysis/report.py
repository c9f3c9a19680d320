"""The report that compares runs: building its tables and figures, and writing them in each format."""

import logging
from collections.abc import Sequence
from pathlib import Path

from xraydet.analysis.comparison import VariantComparer
from xraydet.analysis.error_browser import build_error_browser
from xraydet.analysis.latex import format_latex_document, format_latex_table
from xraydet.analysis.published import PublishedResult, load_published_results
from xraydet.analysis.report_figures import write_report_figures
from xraydet.analysis.report_html import format_html_report
from xraydet.analysis.report_notes import build_report_notes, describe_latencies, describe_quoted_scores
from xraydet.analysis.report_rows import ReportRows, load_report_rows
from xraydet.analysis.report_tables import (
    LATENCY_COLUMNS,
    build_ablation_table,
    build_box_size_table,
    build_class_table,
    build_config_table,
    build_efficiency_table,
    build_error_table,
    build_fold_table,
    build_score_table,
    build_subset_table,
)
from xraydet.analysis.runs import Run
from xraydet.analysis.tables import Table, escape_markdown
from xraydet.config.report import ReportConfig
from xraydet.errors import UserError
from xraydet.files import write_text

REPORT_FILE = "report.md"

log = logging.getLogger(__name__)


def write_report_files(runs: Sequence[Run], output_directory: Path, config: ReportConfig) -> list[Table]:
    """Write `report.md`, `report.html`, `report.tex`, a `.csv` and a `.tex` file for each table, and the figures.

    Args:
        runs: Runs of `train`, `eval` and `profile`.
        output_directory: Where to write.
        config: The other options.

    Returns:
        The tables, in the order of `report.md`.

    Raises:
        UserError: If the runs were scored with different protocols, or on different data other than the folds of one
            partition, or if `baseline`, `names` or `published` does not fit them.
    """
    rows = load_report_rows(runs, split=config.split, baseline=config.baseline, names=config.names)
    tables = _build_tables(rows, _select_published_results(rows, config), config.resamples)
    notes = build_report_notes(rows.results, rows.baseline) if rows.baseline else []
    notes += [f"{run.directory} {run.failure}" for variant in rows.results for run in variant.failed_runs]
    figures = write_report_figures(output_directory, rows.results) if config.plots and rows.baseline else {}
    log.info("\n".join(notes))

    for table in tables:
        write_text(output_directory / f"{table.name}.csv", table.to_csv())
        write_text(output_directory / f"{table.name}.tex", format_latex_table(table))
    write_text(output_directory / "report.tex", format_latex_document(notes, tables, figures))
    figure_paths = {output_directory / f"{stem}.png": title for stem, title in figures.items()}
    browser = build_error_browser(rows.results, config.max_scans)
    write_text(output_directory / "report.html", format_html_report(notes, tables, figure_paths, browser))
    paragraphs = [f"{escape_markdown(note)}\n" for note in notes]
    sections = [f"## {table.title}\n\n{table.to_markdown()}" for table in tables]
    sections += [f"## {title}\n\n![{title}]({stem}.png)\n" for stem, title in figures.items()]
    write_text(output_directory / REPORT_FILE, "\n".join(["# Report\n", *paragraphs, *sections]))
    return tables


def _build_tables(rows: ReportRows, published: Sequence[PublishedResult], resample_count: int) -> list[Table]:
    tables: list[Table] = []
    if results := rows.results:
        comparer = VariantComparer(rows.baseline, resample_count) if rows.baseline else None
        optional_tables = (
            build_score_table(results, comparer, published),
            build_ablation_table(results, published),
            build_fold_table(results),
            build_class_table(results, published),
            build_box_size_table(results),
            build_error_table(results),
            build_subset_table(results, published),
            build_config_table(rows.scored_variants),
        )
        tables += [table for table in optional_tables if table is not None]
        for table in tables:
            if LATENCY_COLUMNS["latency_ms"] in table.columns:
                table.notes += describe_latencies(results)
            if rows.baseline and any(row.source for row in table.rows):
                table.notes.append(describe_quoted_scores(results, rows.baseline))
    if rows.profiled_variants:
        tables.append(build_efficiency_table(rows.profiled_variants, published))
    return tables


def _select_published_results(rows: ReportRows, config: ReportConfig) -> list[PublishedResult]:
    """Return the results to quote. A report of profiles alone has no dataset, and quotes those of every dataset."""
    if not config.published:
        return []
    results = load_published_results()
    if config.published_dataset or rows.results:
        known_names = sorted({result.dataset for result in results})
        run_names = {run.dataset_name for variant in rows.scored_variants for run in variant.runs if run.dataset_name}
        names = [config.published_dataset] if config.published_dataset else sorted(run_names.intersection(known_names))
        if len(names) != 1 or names[0] not in known_names:
            raise UserError(
                f"The papers have results on {', '.join(known_names)}, and none on "
                f"{config.published_dataset or ', '.join(sorted(run_names)) or 'an unknown dataset'}. If these runs "
                "were scored on a copy of one of those, name it with published_dataset=NAME, or else remove published."
            )
        results = [result for result in results if result.dataset == names[0]]
    if config.published == "matching":
        variants = (*rows.scored_variants, *rows.profiled_variants)
        model_names = {variant.model_name.text if variant.model_name else variant.label for variant in variants}
        results = [result for result in results if result.model in model_names]
    if not results:
        log.warning("published=matching quotes nothing, since no model of these runs is in the papers' tables.")
    return results
