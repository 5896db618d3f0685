"""Show hardware reports in each format, for `hardware`, `report` and `compare`."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from gpubench.analysis.hardware.changes import compare_reports
from gpubench.cli.output import Output
from gpubench.errors import EXIT_FAILED, EXIT_GATE, GpubenchError, exit_code_of
from gpubench.hardware_report import FAILING, HardwareReport
from gpubench.report.files.exports import csv_text
from gpubench.report.sections.hardware import comparison_part, hardware_part, meaning, problems
from gpubench.report.style import print_line
from gpubench.report.terminal.console import say, stdout, warn
from gpubench.storage.hardware_reports import load_report

if TYPE_CHECKING:
    from gpubench.execution.hardware.measure import HardwareOutcome


def finish(outcome: "HardwareOutcome", *, full: bool, as_json: bool, quiet: bool) -> int:
    """Show the report that was just measured, and return the exit code."""
    report, file = outcome.report, outcome.file
    code = 128 + outcome.signal if outcome.signal else _exit_code(report)
    quiet = quiet and not code
    if as_json or not quiet:
        show_reports([report], Output("json" if as_json else "table", None), [])
    if as_json or quiet:
        for problem in problems(report):
            say(problem.text)
    else:
        print_line(stdout(), f"Verdict: {report.verdict}: {meaning(report)}.", "bold")
        if file.exists():
            print_line(stdout(), f"Report: {file}")
    if full:
        page = file.with_suffix(".html")
        try:
            show_reports([report], Output("html", page), [])
        except GpubenchError as error:
            warn(str(error))
        else:
            if not (quiet or sys.stderr.isatty()):  # a terminal has been told already
                say(f"Wrote {page}")
    return code


def _exit_code(report: HardwareReport) -> int:
    """Return the exit code. A failing verdict comes first, because a bad card often ends the tests too."""
    if report.verdict in FAILING:
        return EXIT_GATE
    if report.error:
        return exit_code_of(report.error.kind)
    return EXIT_FAILED if report.status != "ok" or any(run.error for run in report.training) else 0


def show_reports(reports: Sequence[HardwareReport], output: Output, files: Sequence[Path]) -> None:
    """Show reports that were read from `files`."""
    rows = [
        {"id": report.id, "host": report.machine_of(device).host, "device": at, "name": device.name}
        | {"uuid": device.uuid, **msgspec.structs.asdict(figure)}
        for report in reports
        for at, device in enumerate(report.devices)
        for figure in device.tests
    ]
    output.emit(lambda: list(map(hardware_part, reports)), _exports(reports, rows), files)


def compare_files(files: Sequence[Path], output: Output, threshold: float, *, strict: bool, quiet: bool) -> int:
    """Show two stored reports side by side, and return the exit code."""
    a, b = map(load_report, files)
    compared = compare_reports(a, b, threshold, strict=strict)
    code = EXIT_GATE if compared.failures else EXIT_FAILED if b.status in ("failed", "running") else 0
    if code or not (quiet and output.is_console):
        rows = [msgspec.structs.asdict(figure) for figure in compared.figures]
        output.emit(lambda: [comparison_part(a, b, compared)], _exports([compared], rows), files)
    return code


def _exports(values: Sequence[Any], rows: list[dict[str, Any]]) -> dict[str, Callable[[], str]]:
    return {"json": lambda: msgspec.json.Encoder().encode_lines(values).decode(), "csv": lambda: csv_text(rows)}
