"""The `report` command: compare runs in tables and plots."""

import logging
from pathlib import Path

from tabulate import tabulate

from xraydet.analysis.report import REPORT_FILE, write_report_files
from xraydet.analysis.runs import find_runs
from xraydet.config.report import ReportConfig
from xraydet.workflows.job import Job

log = logging.getLogger(__name__)


def write_report(job: Job[ReportConfig]) -> Path:
    """Write the report, log its first table, and return the path of `report.md`."""
    tables = write_report_files(find_runs(job.config.runs), job.output_directory, job.config)
    log.info(tabulate(tables[0].format_rows(), "firstrow", disable_numparse=True))
    return job.output_directory / REPORT_FILE
