"""Judge a history or mark its series, and write the verdict."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click

from gpubench.analysis.history.check import CheckResult, accepting, find_series, judge, retiring
from gpubench.analysis.history.judgement import Rules
from gpubench.cli.output import Output
from gpubench.errors import EXIT_GATE, UsageError
from gpubench.options import Thresholds
from gpubench.report.files.check import to_csv, to_json
from gpubench.report.files.exports import json_text
from gpubench.report.sections.check import check_part, mark_section, unshown_caveats
from gpubench.report.style import print_section
from gpubench.report.terminal.console import stdout, warn
from gpubench.storage import folders
from gpubench.storage.hardware_reports import newest_reports
from gpubench.storage.runs.baseline_marks import MARKS_FILE, add_marks, load_marks
from gpubench.storage.runs.store import RunStore


def check(
    target: Output, runs_dir: str | None, tag: str | None, max_age: timedelta | None, strict: bool, threshold: float,
    quality_threshold: float, memory_threshold: float, accept: Sequence[str], retire: Sequence[str], quiet: bool,
) -> int:  # fmt: skip
    """Return the exit code. `--quiet` shortens only the tables on stdout: a file or another format is always whole."""
    if (accept or retire) and (target.path or target.kind not in ("table", "json")):
        raise UsageError(
            "--accept and --retire judge nothing, so they have no report. Leave out --format and --output."
        )
    folder = folders.runs_dir(runs_dir)
    rules = Rules(Thresholds(threshold, quality_threshold, memory_threshold), max_age, strict, tag)
    now = datetime.now(UTC)
    outcome = judge(RunStore(folder).past(now, tag, warn), load_marks(folder), rules, now)
    for mark in outcome.future_marks:
        warn(f"{folder / MARKS_FILE} marks {mark.series} at {mark.night}, in the future. That mark is ignored.")
    if accept or retire:
        _mark(outcome, target, folder, accept, retire, quiet=quiet)
        return 0
    only_trouble, typed_folder = quiet and target.is_console, str(folder) if runs_dir else None
    for caveat in unshown_caveats(outcome) if only_trouble else ():
        warn(caveat)
    if only_trouble and outcome.passed:
        return 0
    target.emit(
        lambda: [check_part(outcome, typed_folder, target.kind, only_trouble=only_trouble)],
        {
            "json": lambda: to_json(outcome, typed_folder) + "\n",
            "csv": lambda: to_csv(outcome, typed_folder),
            "prometheus": lambda: _metrics(outcome, folder),
        },
        skipped=[file.message for file in outcome.unreadable],
    )
    return 0 if outcome.passed else EXIT_GATE


def _metrics(outcome: CheckResult, folder: Path) -> str:
    from gpubench.report.files.prometheus import to_prometheus  # only this format needs its library

    return to_prometheus(outcome, newest_reports(folder), datetime.now(UTC))


def _mark(
    outcome: CheckResult, target: Output, folder: Path, accept: Sequence[str], retire: Sequence[str], *, quiet: bool
) -> None:
    """Record the marks of `--accept` and `--retire`, and show them."""
    accepted = [mark for name in accept for mark in accepting(find_series(name, outcome))]
    marks = list(dict.fromkeys([*accepted, *(retiring(find_series(name, outcome).series) for name in retire)]))
    if len({mark.series for mark in marks}) < len(marks):
        raise UsageError("--accept and --retire name the same series. Choose one.")
    add_marks(folder, marks)
    if target.kind == "json":
        click.echo(json_text(marks=marks))
    elif not quiet:
        for mark in marks:
            print_section(stdout(), mark_section(mark))
