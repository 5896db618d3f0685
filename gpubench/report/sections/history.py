"""Sections for many runs over time: each series' newest verdict, and the newest runs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from gpubench.analysis.history.check import judge
from gpubench.analysis.history.differences import Difference
from gpubench.analysis.history.judgement import ENDED, TROUBLE, UNDECIDED, Judgement, Rules
from gpubench.analysis.history.series import Series
from gpubench.analysis.rates import rate_of
from gpubench.errors import first_few
from gpubench.metrics import main_metric, metric_value
from gpubench.report import style
from gpubench.report.sections.quality import heading, is_partial, metrics_of
from gpubench.report.sections.repeats import outcome
from gpubench.report.sections.run import device_name, workload_title
from gpubench.report.style import Alert, Headline, Section
from gpubench.result import Result
from gpubench.storage.runs.baseline_marks import Mark
from gpubench.storage.runs.history import History, up_to
from gpubench.storage.runs.times import time_of

_LISTED_METRICS = ("accuracy", "mean_auc", "loss")
_ALL = "--format csv lists every run."


def when(result: Result) -> str:
    return time_of(result.started_at).astimezone(UTC).strftime("%Y-%m-%d %H:%M")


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


def misdated(results: Sequence[Result]) -> list[Alert]:
    """Return a warning for each run that is not judged because it is dated in the future."""
    future = up_to(datetime.now(UTC), History(list(results), [])).unreadable
    return [Alert("warning", f"Warning: {file.message} It is not judged.") for file in future]


def _rate_column(rates: Sequence[float | None], runs: Sequence[Result]) -> tuple[str, list[str]]:
    """Return a heading and cells for these runs' examples/s. Unlike units are named in each cell."""
    lengths = [run.sequence_length for run in runs]
    if any(lengths) and not all(lengths):
        return "Throughput", list(map(style.rate_text, rates, lengths))
    cells = [style.number(rate and rate * (length or 1)) for rate, length in zip(rates, lengths, strict=True)]
    return "Tokens/s" if any(lengths) else "Examples/s", cells


def _against_baseline(judged: Judgement) -> tuple[str, ...]:
    """Return the throughput's change, the change that raises an alarm, and the baseline's length."""
    figure = judged.point.throughput
    if not (figure and figure.baseline and figure.limit) or judged.lost is judged.series:
        return (style.MISSING,) * 3
    change, limit = (style.percent(level / figure.baseline - 1, signed=True) for level in (figure.value, figure.limit))
    return change, limit, style.counted(figure.baseline_nights, "night")


def series_table(shown: Sequence[Judgement], *, with_labels: bool, narrow: bool = False) -> Section:
    """Return a row for each series or strand. A `narrow` table has fewer columns, to leave room for the labels."""
    rates = [None if row.lost is row.series else row.point.night.rate for row in shown]
    unit, cells = _rate_column(rates, [row.series.newest_run for row in shown])
    rows = []
    for row, rate in zip(shown, cells, strict=True):
        name = f"{row.series.id}\n{strand_label(row) if with_labels else row.strand}".strip()
        change, *baseline = _against_baseline(row)
        rows.append((name, verdict_word(row), rate, change, *([style.count(len(row.points))] if narrow else baseline)))
    last = ("nights",) if narrow else ("alarm at", "baseline")
    return Section("", rows, ("series", "verdict", unit.lower(), "change", *last), text_columns=(0, 1))


def series_section(series: Sequence[Judgement], limit: int) -> Section:
    notes = ["Each newest night against its baseline, as gpubench check judges by default."]
    if len(series) > limit:
        notes.append(f"{limit} of {len(series):,} series; --tag narrows them, and {_ALL}")
    return replace(series_table(series[:limit], with_labels=True, narrow=True), title="Series", notes=notes)


def runs_section(results: Sequence[Result], limit: int, *, wide: bool) -> Section:
    """List the newest runs. A narrow table has room for only one score, and a wide one has a column for each."""
    shown = results[::-1][:limit]
    metrics = [name for name in _LISTED_METRICS if any(_score(result, name) != style.MISSING for result in shown)]
    unit, rates = _rate_column([rate_of(result) for result in shown], shown)
    rows = [
        (
            result.id,
            *([workload_title(result), device_name(result), result.tag or ""] if wide else []),
            rate,
            *([_score(result, name) for name in metrics] if wide else [_main_score(result)]),
            outcome(result) + (", warned" if result.warnings and result.status == "ok" else ""),
        )
        for result, rate in zip(shown, rates, strict=True)
    ]
    names = ("Run", "Workload", "Device", "Tag") if wide else ("Run",)
    notes = [f"The newest {limit} of {len(results):,} runs; {_ALL}"] if len(results) > limit else []
    if any(map(_is_partial, shown)):
        notes.append("* Scored on part of the split, or on a subset of the data.")
    if not wide and set(metrics) - {"loss"}:
        notes.append("Quality is accuracy, or mean AUC for multi-label data.")
    headers = (*names, unit, *(map(heading, metrics) if wide else ("Quality",)), "Status")
    return Section("Runs", rows, headers, (*range(len(names)), len(headers) - 1), notes, ids=True)


def _score(result: Result, metric: str) -> str:
    value = metric_value(result.quality, metric) if metric in metrics_of(result) else None
    return style.MISSING if value is None else style.score(value) + ("*" if _is_partial(result) else "")


def _main_score(result: Result) -> str:
    """Return the score that the run is judged by. A loss is named, because lower is better."""
    metric = main_metric(result.quality)
    text = _score(result, metric)
    return f"loss {text}" if metric == "loss" and text != style.MISSING else text


def _is_partial(result: Result) -> bool:
    return result.quality is not None and (is_partial(result.quality) or result.data.subset)


def groups_section(groups: Mapping[str, Sequence[Result]], limit: int) -> Section:
    """List the groups of several runs, with the ids that `report` takes."""
    several = [(group, runs) for group, runs in groups.items() if len(runs) > 1][::-1]
    rows = [
        (group, workload_title(runs[0]) if runs[0].cell is None else "sweep", style.count(len(runs)))
        for group, runs in several[:limit]
    ]
    notes = [f"The newest {limit} of {len(several):,}."] if len(several) > limit else []
    return Section("Sweeps and repeats", rows, ("Group", "What", "Runs"), (0, 1), notes)


def history_headlines(results: Sequence[Result], series: Sequence[Judgement]) -> list[Headline]:
    failed = sum(result.status == "failed" for result in results)
    judged = sum(row.verdict not in (*ENDED, *UNDECIDED) for row in series)
    return [
        Headline("Series", style.count(len(series)), f"{judged:,} with a verdict"),
        Headline("Alarms", style.count(sum(row.verdict in TROUBLE for row in series)), "on each series' newest night"),
        Headline("Groups", style.count(len({result.group for result in results})), "one for each invocation"),
        Headline("Runs", style.count(len(results)), f"{failed:,} failed"),
    ]


def differences_section(title: str, differences: Sequence[Difference], a: str, b: str) -> Section:
    rows = [[cell or style.MISSING for cell in change.shown().values()] for change in differences]
    return Section(title, rows, ("kind", "name", a, b), text_columns=range(4))
