"""Sections for many runs over time: each series' newest verdict, and the newest runs."""

from collections.abc import Sequence
from datetime import UTC, datetime

from gpubench.analysis.history.check import judge
from gpubench.analysis.history.differences import Difference
from gpubench.analysis.history.judgement import ENDED, TROUBLE, UNDECIDED, Judgement, Rules
from gpubench.analysis.history.series import Series, grouped
from gpubench.analysis.history.trend import JudgedFigure
from gpubench.analysis.rates import rate_of
from gpubench.errors import first_few
from gpubench.metrics import main_metric, metric_value
from gpubench.report import style
from gpubench.report.sections.quality import main_score, main_score_notes
from gpubench.report.sections.repeats import outcome
from gpubench.report.sections.run import device_name, workload_title
from gpubench.report.style import Alert, Headline, ReportPart, Section
from gpubench.result import Result
from gpubench.storage.runs.baseline_marks import Mark
from gpubench.storage.runs.history import History, up_to
from gpubench.storage.runs.times import time_of

MOST_RUNS, MOST_RUNS_IN_FULL = 20, 200


def when(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def host_names(hosts: Sequence[str]) -> str:
    """Return a count and a short list, such as "2 hosts (alpha, beta)"."""
    return f"{len(hosts):,} hosts ({first_few(hosts)})"


def strand_label(judgement: Judgement) -> str:
    """Describe a series or one of its strands, with the hosts that its nights pool."""
    hosts = host_names(judgement.hosts) if len(judgement.hosts) > 1 else ""
    return ", ".join(filter(None, [judgement.series.label, judgement.strand, hosts]))


def verdict_word(judgement: Judgement) -> str:
    return judgement.verdict.upper() if judgement.verdict in TROUBLE else judgement.verdict


def judged_series(results: Sequence[Result], marks: Sequence[Mark]) -> list[Judgement]:
    """Return each series or strand as `check` judges it by default: alarms first, then the newest, and ended last."""
    judgements = judge(History(list(results), []), marks, Rules(), datetime.now(UTC)).judgements
    rows = [row for whole in judgements for row in whole.rows]
    rows.sort(key=lambda row: row.point.night.time, reverse=True)
    return sorted(rows, key=lambda row: (row.verdict in ENDED, row.verdict not in TROUBLE))


def active_series(results: Sequence[Result], marks: Sequence[Mark]) -> list[Series]:
    """Return each series that has not ended, once, in the order of `judged_series`."""
    active = (row.series for row in judged_series(results, marks) if row.verdict not in ENDED)
    return list({series.id: series for series in active}.values())


def history_part(results: Sequence[Result], series: Sequence[Judgement], *, in_full: bool) -> ReportPart:
    """Return the report on `results`, whose `judged_series` are `series`. `in_full` has room for more."""
    failures = [line for row in series if row.verdict not in ENDED for line in row.points[-1].failures]
    future = up_to(datetime.now(UTC), History(list(results), [])).unreadable
    alarms = sum(row.verdict in TROUBLE for row in series)
    judged = sum(row.verdict not in (*ENDED, *UNDECIDED) for row in series)
    title = "Each series' newest night, as gpubench check judges it by default"
    began, ended = (when(time_of(results[end].started_at)) for end in (0, -1))
    tags = {result.tag for result in results}
    most = MOST_RUNS_IN_FULL if in_full else MOST_RUNS
    verdicts = series_table(title, series, with_labels=True, narrow=not in_full)
    lists = [style.shortened(_groups(results), most // 2), style.shortened(_runs(results, wide=in_full), most)]
    return ReportPart(
        title=f"History of {results[0].tag}" if len(tags) == 1 and results[0].tag else "History",
        subtitle=f"{style.counted(len(results), 'run')} from {began} to {ended}",
        problems=[Alert("error", f"Error: {line}") for line in failures]
        + [Alert("warning", f"Warning: {file.message} It is not judged.") for file in future],
        headlines=[
            Headline("Alarms", style.count(alarms), f"among {len(series):,} series, {judged:,} with a verdict"),
            Headline("Runs", style.count(len(results)), f"{sum(run.status == 'failed' for run in results):,} failed"),
        ],
        sections=[section for section in (verdicts, *lists) if section.rows],
        subject=series,
    )


def series_table(title: str, shown: Sequence[Judgement], *, with_labels: bool, narrow: bool = False) -> Section:
    """Return a row for each series or strand. A `narrow` table has fewer columns, to leave room for the labels."""
    rows = []
    for row in shown:
        is_lost = row.lost is row.series  # then its newest night is an old one
        name = f"{row.series.id}\n{strand_label(row) if with_labels else row.strand}".strip()
        rate = style.rate_text(None if is_lost else row.point.night.rate, row.series.newest_run.sequence_length)
        change, *baseline = _against_baseline(None if is_lost else row.point.throughput)
        rows.append((name, verdict_word(row), rate, change, *([] if narrow else baseline)))
    headers = ("Series", "Verdict", "Throughput", "Change", *([] if narrow else ["Alarm at", "Baseline"]))
    return Section(title, rows, headers)


def _against_baseline(rate: JudgedFigure | None) -> tuple[str, ...]:
    """Return the throughput's change, the change that raises an alarm, and the baseline's length."""
    if not (rate and rate.baseline and rate.limit):
        return (style.MISSING,) * 3
    change, limit = (style.percent(level / rate.baseline - 1, signed=True) for level in (rate.value, rate.limit))
    return change, limit, style.counted(rate.baseline_nights, "night")


def _runs(results: Sequence[Result], *, wide: bool) -> Section:
    rows = [
        {
            "Run": result.id,
            **({"Workload": workload_title(result), "Device": device_name(result), "Tag": result.tag} if wide else {}),
            **style.rate_cells(rate_of(result), result.sequence_length),
            "Quality": main_score(result, metric_value(result.quality, main_metric(result.quality))),
            "Status": outcome(result) + (", warned" if result.warnings and result.status == "ok" else ""),
        }
        for result in reversed(results)
    ]
    return style.table("Runs, newest first", rows, main_score_notes(results))


def _groups(results: Sequence[Result]) -> Section:
    """List the groups of several runs, with the ids that `report` takes."""
    rows = [
        (group, workload_title(runs[0]) if runs[0].cell is None else "sweep", style.count(len(runs)))
        for group, runs in reversed(grouped(results, lambda result: result.group).items())
        if len(runs) > 1
    ]
    return Section("Sweeps and repeats, newest first", rows, ("Group", "What", "Runs"))


def differences_section(title: str, differences: Sequence[Difference], a: str, b: str) -> Section:
    rows = [[cell or style.MISSING for cell in change.shown().values()] for change in differences]
    return Section(title, rows, ("Kind", "Name", a, b))
