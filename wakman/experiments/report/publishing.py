"""Prints a report, and writes its files into a folder."""

from pathlib import Path

from wakman.display.rows import rows_csv
from wakman.experiments.report.cautions import warn
from wakman.experiments.report.page import SCORES, Report
from wakman.experiments.report.speeds import SpeedSummary
from wakman.experiments.runs.folder import remove_files
from wakman.files import write_atomically


def publish(report: Report, folder: Path, with_page: bool = True) -> None:
    """Print the report, and write its files in place of any earlier report's."""
    print(report.text(), flush=True)
    warn(report.warnings)
    files = report.files() if with_page else {}
    if isinstance(report.service, SpeedSummary):
        files[SCORES] = rows_csv(report.service.score_rows())
    remove_files(folder, report.possible_files() - set(files))
    for name, content in files.items():
        write_atomically(folder / name, content)
    print(f"Wrote {'report.html' if with_page else 'results.csv'} and more to {folder}")
