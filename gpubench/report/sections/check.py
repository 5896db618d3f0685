"""Sections for what `check` found: each series' verdict in sentences, and a summary table."""

import shlex
from collections import Counter
from collections.abc import Iterator

from gpubench.analysis.history.check import CheckResult
from gpubench.analysis.history.judgement import ENDED, TROUBLE, Judgement
from gpubench.analysis.history.series import Series, devices_label, warnings_of
from gpubench.analysis.history.trend import MINIMUM_NIGHTS, JudgedFigure
from gpubench.report import style
from gpubench.report.sections.history import differences_section, host_names, series_table, when
from gpubench.report.style import Alert, ReportPart, Section, number, rate_text
from gpubench.storage.runs.baseline_marks import Mark


def _worsening(finding: JudgedFigure, tokens: int | None) -> str:
    def show(value: float | None) -> str:
        if finding.metric == "rate":
            return rate_text(value, tokens) if tokens else number(value)
        return style.score(value) if finding.metric == "quality" else style.size(value)

    change = "rose" if finding.value > (finding.baseline or 0) else "fell"
    if finding.metric != "quality":
        change += f" {abs(finding.value / (finding.baseline or finding.value) - 1):.1%}"
    name = "Throughput" if finding.metric == "rate" else f"The {finding.name}"
    return (
        f"{name} {change}, from a baseline of {show(finding.baseline)} to {show(finding.value)}; "
        f"the alarm is at {show(finding.limit)}."
    )


def _mark_command(action: str, series: Series, runs_dir: str | None) -> str:
    """Return the shell command that accepts or retires a series."""
    return shlex.join(["gpubench", "check", f"--{action}", series.id, *(["--runs-dir", runs_dir] if runs_dir else [])])


def unshown_caveats(checked: CheckResult) -> list[str]:
    """Return the caveats of the series that pass, whose details `--quiet` does not print."""
    passing = [judged for judged in checked.judgements if not checked.fails(judged)]
    return [f"{judged.series.id}: {caveat.message}" for judged in passing for caveat in judged.caveats]


def reasons(judged: Judgement, runs_dir: str | None) -> list[str]:
    """Explain the verdict in sentences: what happened, what to do, and then the caveats."""
    found = []
    if judged.lost:
        remaining = " and ".join(devices_label(series.key) for series in judged.remaining)
        found.append(f"This workload ran on {devices_label(judged.lost.key)} and now runs only on {remaining}.")
        found.append(f"If that is meant: {_mark_command('retire', judged.lost, runs_dir)}")
    if judged.strands:
        found.append(f"Judged apart: {'; '.join(strand.strand for strand in judged.strands)}.")
    for strand in judged.strands or ([] if judged.verdict in ENDED else [judged]):
        prefix = strand.strand and f"{strand.strand}: "
        found += [prefix + reason for reason in _strand_reasons(strand, runs_dir)]
    return found + [caveat.message for caveat in judged.caveats]


def _strand_reasons(judged: Judgement, runs_dir: str | None) -> list[str]:
    point = judged.point
    accept, retire = (_mark_command(action, judged.series, runs_dir) for action in ("accept", "retire"))
    cause = [judged.cause] if judged.cause else []
    found = list(point.failures)
    if point.failures and not judged.series.has_succeeded:
        found.append(f"It has never succeeded. If it will not run again: {retire}")
    tokens = judged.series.newest_run.sequence_length
    if worse := [_worsening(finding, tokens) for finding in point.findings if finding.state == "worse"]:
        # A warning may explain the change, and be a reason not to accept it.
        warned = [f"That night warned: {message}" for message in warnings_of(point.night.runs)]
        found += [*worse, *cause, *warned, f"If that is the new normal: {accept}"]
    if judged.stale and not judged.lost:
        found.append(f"It last ran at {when(point.night.time)}, longer ago than --max-age.")
        found.append(f"If it has ended: {accept if judged.strand else retire}")
    if judged.verdict == "faster":
        found += [*cause, f"To guard the gain: {accept}"]
    if judged.verdict == "inconclusive":
        found.append(f"Too little history: a baseline needs {MINIMUM_NIGHTS} good nights.")
    elif judged.verdict in ("ok", "faster"):
        waiting = [finding.name for finding in point.findings if finding.state == "inconclusive"]
        found += [f"Too little history to judge the {name}." for name in waiting]
    if len(hosts := judged.hosts) > 1:
        found.append(f"Its nights come from {host_names(hosts)}.")
    return found


def detail_sections(judged: Judgement, runs_dir: str | None) -> Iterator[Section]:
    night = judged.point.night
    notes = [judged.series.label, f"Newest night: {when(night.time)}, group {night.group}", *reasons(judged, runs_dir)]
    since = f"since the last good night, {when(judged.last_good.time)}" if judged.last_good else ""
    if since and not judged.changes and judged.verdict in TROUBLE and judged.verdict != "stale":
        notes.append(f"No setting, version or hardware changed {since}.")
    yield Section(f"{judged.series.id}: {judged.verdict}", notes=notes)
    if judged.changes:
        yield differences_section(f"Changed {since}", judged.changes, "then", "now")


def mark_section(mark: Mark) -> Section:
    if mark.action == "accept":
        note = f"Its baseline restarts at {mark.night}, and needs {MINIMUM_NIGHTS} good nights."
        return Section(f"Accepted {mark.series}", notes=[mark.label, note])
    note = "Its results stay. If it runs again, it starts a new baseline."
    return Section(f"Retired {mark.series}", notes=[mark.label, note])


def check_part(checked: CheckResult, runs_dir: str | None, format_: str, *, only_trouble: bool) -> ReportPart:
    """Return the report: a row for each series, and its details. Markdown explains only failures and caveats.

    Failures open a page, and on a terminal come last. `runs_dir` is repeated in the commands that are suggested.
    """
    active = [judged for judged in checked.judgements if judged.verdict not in ENDED or judged.caveats]
    shown = [judged for judged in active if checked.fails(judged) or not only_trouble]
    shown.sort(key=checked.fails, reverse=format_ != "table")
    rows = [row for judged in shown for row in judged.rows]
    table = [series_table("", rows, with_labels=format_ != "table")] if rows else []
    explained = [judged for judged in shown if format_ != "markdown" or checked.fails(judged) or judged.caveats]
    details = [section for judged in explained for section in detail_sections(judged, runs_dir)]
    hiding = (
        "cannot be used, and may be the newest night of a series. "
        "Repair the file or move its folder away. A night that starts after it also clears it."
    )
    counts = Counter(judged.verdict for judged in checked.judgements) + Counter(unreadable=len(checked.hiding))
    return ReportPart(
        title=f"{checked.outcome.capitalize()}: {', '.join(f'{count} {verdict}' for verdict, count in counts.items())}",
        subtitle="The newest night of each series against its own baseline.",
        is_verdict=True,
        problems=[Alert("error", f"{bad.file} {hiding}") for bad in checked.hiding],
        sections=details + table if format_ == "table" else table + details,
        subject=rows,
    )
