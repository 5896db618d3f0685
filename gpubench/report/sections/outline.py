"""Choose a report's contents: turn results into parts, which each output format then lays out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpubench.analysis.history.judgement import ENDED, Judgement
from gpubench.analysis.history.series import Night, all_series, grouped
from gpubench.analysis.machines import MachineComparison
from gpubench.analysis.sweep.summary import SweepSummary
from gpubench.hardware_report import HardwareReport
from gpubench.report import style
from gpubench.report.sections import history
from gpubench.report.sections.machines import machine_headlines, machine_sections
from gpubench.report.sections.repeats import repeat_headlines, repeat_sections
from gpubench.report.sections.run import conditions, device_name, problems, run_sections, run_title, workload_title
from gpubench.report.sections.sweep import sweep_headlines, sweep_sections
from gpubench.report.style import Alert, Headline, Section
from gpubench.result import Result
from gpubench.storage.runs.baseline_marks import Mark

MOST_GROUPS = 4  # shown one by one; more than that are shown as a history
MOST_SERIES = 200
MOST_RUNS, MOST_RUNS_IN_FULL = 20, 200
MOST_PROBLEMS = 10


@dataclass(frozen=True, kw_only=True)
class ReportPart:
    """The report on a run, a set of repeats, a sweep or a history. Charts are drawn from the last five fields."""

    title: str
    subtitle: str
    is_verdict: bool = False  # then a terminal prints the title last, where it stays on the screen
    problems: Sequence[Alert] = ()
    headlines: Sequence[Headline] = ()
    sections: Sequence[Section] = ()
    run: Result | None = None
    sweep: SweepSummary | None = None
    series: Sequence[Judgement] = ()
    machines: MachineComparison | None = None
    hardware: HardwareReport | None = None


def outline(results: Sequence[Result], marks: Sequence[Mark], *, as_history: bool, in_full: bool) -> list[ReportPart]:
    """Return the parts of a report on `results`, which are oldest first.

    `in_full` includes every class and epoch, and the newest groups of a history.
    """
    groups = grouped(results, lambda result: result.group)
    if len(groups) <= (1 if as_history else MOST_GROUPS):
        return [part for runs in groups.values() for part in _group(runs, in_full)]
    series = history.judged_series(results, marks)
    parts = [_history(results, series, in_full)]
    if in_full:
        newest = dict.fromkeys(row.points[-1].night.group for row in series)
        parts += [part for group in list(newest)[:MOST_GROUPS] for part in _group(groups[group], in_full)]
    return parts


def machines_part(machines: MachineComparison) -> ReportPart:
    """Return the part that sets machines side by side."""
    runs = sum(len(cell.runs) for row in machines.rows for cell in row.cells.values())
    counts = {"machine": len(machines.names), "workload": len(machines.rows), "run": runs}
    return ReportPart(
        title="Machines compared" if len(machines.names) > 1 else f"Costs on {machines.names[0]}",
        subtitle=" · ".join(style.counted(count, noun) for noun, count in counts.items()),
        problems=_capped([Alert("warning", f"Warning: {line}") for line in machines.cautions]),
        headlines=machine_headlines(machines),
        sections=machine_sections(machines),
        machines=machines,
    )


def _group(runs: Sequence[Result], in_full: bool) -> Iterator[ReportPart]:
    if len(runs) > 1 and any(run.cell is not None for run in runs):
        yield _sweep(runs)
    elif len(runs) == 1 or len(all_series(runs)) > 1:  # runs of different series are never averaged
        yield from (_run(run, in_full) for run in runs)
    else:
        example = next((run for run in runs if run.status == "ok"), runs[0])
        yield _repeats(runs, example, in_full)
        if in_full:
            yield _run(example, in_full, f"Repeat {runs.index(example) + 1} in full")


def _subtitle(runs: Sequence[Result], name: str) -> str:
    devices = dict.fromkeys(filter(None, map(device_name, runs)))
    tag = runs[0].tag and f"tag {runs[0].tag}"
    return " · ".join(filter(None, [", ".join(devices), f"{history.when(runs[0])} UTC", tag, name]))


def _run(result: Result, in_full: bool, title: str | None = None) -> ReportPart:
    sections = run_sections(result, in_full=in_full)
    headlines = [headline for section in sections for headline in section.headlines]
    if result.script and result.script.shares:
        headlines.append(Headline("Verdict", result.script.verdict, result.script.reason))
    return ReportPart(
        title=title or run_title(result),
        subtitle=_subtitle([result], result.id),
        problems=problems(result),
        headlines=headlines if result.status == "ok" else (),  # an unfinished run's figures are partial
        sections=sections,
        run=result,
    )


def _capped(found: Sequence[Alert]) -> list[Alert]:
    """Return at most MOST_PROBLEMS of them, errors first, and a count of the rest."""
    ordered = sorted(found, key=lambda problem: problem.severity != "error")
    more = len(found) - MOST_PROBLEMS
    rest = Alert("warning", f"And {more:,} more; `gpubench report RUN` shows a run's.")
    return ordered[:MOST_PROBLEMS] + ([rest] if more > 0 else [])


def _repeats(runs: Sequence[Result], example: Result, in_full: bool) -> ReportPart:
    return ReportPart(
        title=f"{workload_title(example)}, {len(runs)} repeats",
        subtitle=_subtitle(runs, f"group {example.group}"),
        problems=_capped([alert for place, run in enumerate(runs, 1) for alert in problems(run, f" in run {place}")]),
        headlines=repeat_headlines(runs),
        sections=[*([] if in_full else [conditions(example)]), *repeat_sections(runs)],
    )


def _sweep(runs: Sequence[Result]) -> ReportPart:
    summary = SweepSummary(Night(runs[0].group, list(runs)).final_runs)  # without failed runs that were redone
    return ReportPart(
        title=f"Sweep of {style.counted(len(summary.rows), 'cell')}",
        subtitle=_subtitle(runs, f"group {summary.group}"),
        headlines=sweep_headlines(summary),
        sections=sweep_sections(summary),
        sweep=summary,
    )


def _history(results: Sequence[Result], series: Sequence[Judgement], in_full: bool) -> ReportPart:
    first, last = history.when(results[0]), history.when(results[-1])
    tags = {result.tag for result in results}
    failures = [line for row in series if row.verdict not in ENDED for line in row.points[-1].failures]
    limit = MOST_RUNS_IN_FULL if in_full else MOST_RUNS
    sections = [
        history.series_section(series, MOST_SERIES),
        history.groups_section(grouped(results, lambda result: result.group), limit // 2),
        history.runs_section(results, limit, wide=in_full),
    ]
    return ReportPart(
        title=f"History of {results[0].tag}" if len(tags) == 1 and results[0].tag else "History",
        subtitle=f"{style.counted(len(results), 'run')} from {first} to {last} UTC",
        problems=_capped([Alert("error", f"Error: {line}") for line in failures] + history.misdated(results)),
        headlines=history.history_headlines(results, series),
        sections=[section for section in sections if section.rows],
        series=series,
    )
