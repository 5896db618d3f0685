"""Choose a report's contents: turn results into parts, which each output format then lays out."""

from collections.abc import Iterator, Sequence

from gpubench.analysis.history.series import Night, all_series, grouped
from gpubench.analysis.sweep.summary import SweepSummary
from gpubench.report import style
from gpubench.report.sections.history import history_part, judged_series, when
from gpubench.report.sections.repeats import repeat_sections
from gpubench.report.sections.run import conditions, device_name, problems, run_sections, run_title, workload_title
from gpubench.report.sections.sweep import sweep_headlines, sweep_sections
from gpubench.report.style import Headline, ReportPart
from gpubench.result import Result
from gpubench.storage.runs.baseline_marks import Mark
from gpubench.storage.runs.times import time_of

MOST_GROUPS = 4  # shown one by one; more than that are shown as a history


def outline(results: Sequence[Result], marks: Sequence[Mark], *, as_history: bool, in_full: bool) -> list[ReportPart]:
    """Return the parts of a report on `results`, which are oldest first.

    `in_full` includes every class and epoch, and the newest groups of a history.
    """
    groups = grouped(results, lambda result: result.group)
    if len(groups) <= (1 if as_history else MOST_GROUPS):
        return [part for runs in groups.values() for part in _group(runs, in_full)]
    series = judged_series(results, marks)
    parts = [history_part(results, series, in_full=in_full)]
    if in_full:
        newest = dict.fromkeys(row.points[-1].night.group for row in series)
        parts += [part for group in list(newest)[:MOST_GROUPS] for part in _group(groups[group], in_full)]
    return parts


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
    return " · ".join(filter(None, [", ".join(devices), when(time_of(runs[0].started_at)), tag, name]))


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
        subject=result,
    )


def _repeats(runs: Sequence[Result], example: Result, in_full: bool) -> ReportPart:
    each, together = repeat_sections(runs)
    return ReportPart(
        title=f"{workload_title(example)}, {len(runs)} repeats",
        subtitle=_subtitle(runs, f"group {example.group}"),
        problems=[alert for place, run in enumerate(runs, 1) for alert in problems(run, f" in run {place}")],
        headlines=together.headlines,
        sections=[each, together] if in_full else [conditions(example), each, together],
    )


def _sweep(runs: Sequence[Result]) -> ReportPart:
    summary = SweepSummary(Night(runs[0].group, list(runs)).final_runs)  # without failed runs that were redone
    return ReportPart(
        title=f"Sweep of {style.counted(len(summary.rows), 'cell')}",
        subtitle=_subtitle(runs, f"group {summary.group}"),
        headlines=sweep_headlines(summary),
        sections=sweep_sections(summary),
        subject=summary,
    )
