"""The nightly gate: one verdict for each series, from its newest finished night."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from msgspec import structs

from gpubench.analysis.history import replaced_series
from gpubench.analysis.history.judgement import (
    ENDED,
    TROUBLE,
    UNDECIDED,
    Judgement,
    Rules,
    changes_between,
    judge_series,
)
from gpubench.analysis.history.series import ONE_NIGHT, Series, all_series, nights_of
from gpubench.analysis.history.trend import JudgedNight, trend
from gpubench.config import as_flags
from gpubench.errors import EXIT_USAGE, UsageError, exit_code_of, first_few
from gpubench.machine_info import Resources
from gpubench.result import Notice
from gpubench.storage.runs.baseline_marks import Mark
from gpubench.storage.runs.history import CLOCK_SKEW, History, Unreadable, up_to


@dataclass(frozen=True)
class CheckResult:
    rules: Rules
    judgements: list[Judgement]
    unreadable: list[Unreadable]
    hiding: list[Unreadable]  # the unreadable files that may be a series' newest night
    future_marks: list[Mark]  # ignored, because they are dated in the future

    def fails(self, judgement: Judgement) -> bool:
        return judgement.verdict in TROUBLE or (self.rules.strict and judgement.verdict in UNDECIDED)

    @property
    def passed(self) -> bool:
        return not self.hiding and not any(map(self.fails, self.judgements))

    @property
    def outcome(self) -> str:
        """One of "failed", "passed", and "undecided": nothing failed, but a series or a figure could not be judged."""
        undecided = any(judged.verdict in UNDECIDED for judged in self.judgements)
        undecided |= any(caveat.code == "figure-lost" for judged in self.judgements for caveat in judged.caveats)
        return "failed" if not self.passed else "undecided" if undecided else "passed"


def _judge_in_family(
    series: Series, family: Sequence[Series], all_marks: Sequence[Mark], rules: Rules, now: datetime
) -> Judgement:
    """Judge a series. It inherits its predecessors' marks, and their nights until it has enough for a baseline.

    gpubench picks a fast recipe automatically, so one that is slower than its predecessor fails until accepted.
    """
    marks = [mark for mark in all_marks if mark.series == series.id]
    retired = marks and marks[-1].action == "retire" and not marks[-1].restarts(series.nights[-1].started_at)
    if retired or replaced_series.is_superseded(series, family):
        return Judgement(series, "retired" if retired else "superseded", trend(series.nights, marks, rules.thresholds))
    older, replaced = replaced_series.predecessors(series, family), series.replaced_defaults
    ends = {predecessor.id: predecessor.nights[-1].started_at for predecessor in older}
    marks += [mark for mark in all_marks if mark.night <= ends.get(mark.series, "")]
    alone = judge_series(series, series.nights, marks, rules, now)
    has_baseline = any(finding.baseline is not None for row in alone.rows for finding in row.point.findings)
    if not older or (has_baseline and not replaced):
        return alone
    inherited = [run for predecessor in older for run in predecessor.runs]
    if replaced:
        inherited = [structs.replace(run, resources=Resources()) for run in inherited]  # memory follows the batch
    pooled = judge_series(series, nights_of([*inherited, *series.runs]), marks, rules, now)
    if replaced:
        message = (
            f"`synthetic --model` takes the model's fast recipe on GPUs, so this series follows {older[0].id}, whose "
            f"throughput it must reach. To keep the preset's settings, add {as_flags(replaced)}."
        )
        pooled.caveats.append(Notice("default-changed", message))
    return alone if has_baseline and (alone.verdict in TROUBLE or pooled.verdict != "slower") else pooled


def _fail_lost_gpus(active: Sequence[Judgement], family: Sequence[Series]) -> None:
    """Give "fewer-gpus" to each series that has stopped for want of GPUs, and to those that stand in for it."""
    by_id = {judgement.series.id: judgement for judgement in active}
    for lost in (judgement.series for judgement in active):
        remaining = [series for series in replaced_series.replacements(lost, family) if series.id in by_id]
        if not remaining:
            continue
        before = next((night for night in reversed(lost.nights) if night.ok), lost.nights[-1])
        for series in (lost, *(other for other in remaining if replaced_series.is_stand_in(other, lost))):
            judgement = by_id[series.id]
            judgement.verdict, judgement.lost, judgement.remaining = "fewer-gpus", lost, remaining
            judgement.last_good, judgement.changes = before, changes_between(before, remaining[0].nights[-1])


def _note_new_series(active: Sequence[Judgement]) -> None:
    """Add a caveat to each series that has no baseline because its data or devices changed."""
    guarded = [judged.series for judged in active if judged.point.throughput and judged.point.throughput.baseline]
    for judgement in active:
        ended = [series.id for series in guarded if series.nights[-1].time < judgement.series.nights[0].time]
        if judgement.verdict == "inconclusive" and ended:
            message = f"It is not judged against {first_few(ended)}, which ran this workload on other data or devices."
            judgement.caveats.append(Notice("new-series", message))


def _was_refused(series: Series, family: Sequence[Series]) -> bool:
    """Return whether the series is only a mistyped command: usage errors, all on one night.

    Errors on several nights, or after an edit to the model file, mean a broken job.
    """
    refused = all(run.error and exit_code_of(run.error.kind) == EXIT_USAGE for run in series.runs)
    one_night = series.nights[-1].time - series.nights[0].time < ONE_NIGHT
    return refused and one_night and not replaced_series.is_broken_edit(series, family)


def _judge_finished(
    everything: Sequence[Series], marks: Sequence[Mark], rules: Rules, now: datetime
) -> list[Judgement]:
    """Judge each series beside its family. A refused one is left out, provided that another series has succeeded."""
    judgements, refused = [], []
    for family in replaced_series.families(everything):
        judged = [_judge_in_family(series, family, marks, rules, now) for series in family]
        active = [judgement for judgement in judged if judgement.verdict not in ENDED]
        _fail_lost_gpus(active, family)
        _note_new_series(active)
        judgements += judged
        refused += [each for each in active if each.verdict == "failed" and _was_refused(each.series, family)]
    ran = [
        each.series.nights[-1].time for each in judgements if each.verdict not in ENDED and each.series.has_succeeded
    ]
    for judgement in refused if ran else ():
        judgement.verdict, judgement.strands, judgement.caveats = "refused", [], []
        if max(ran) - judgement.point.night.time < ONE_NIGHT:
            message = f"It was refused and never ran, so it is left out. {judgement.point.failures[-1]}"
            judgement.caveats.append(Notice("refused", message))
    return judgements


def _may_hide(file: Unreadable, judgement: Judgement) -> bool:
    """Return whether an unreadable file may belong to the series' newest night, or to a later one."""
    if judgement.verdict in (*ENDED, "running") or file.tag not in (None, judgement.series.tag):
        return False
    nights = [strand.point.night for strand in judgement.strands if not strand.stale]
    return any(file.group == night.group or file.time >= night.time for night in nights or [judgement.point.night])


def judge(history: History, marks: Sequence[Mark], rules: Rules, now: datetime) -> CheckResult:
    """Return a verdict for every series.

    A group with a running run is skipped whole, because its other cells may not have started. Runs and marks
    dated after `now` are left out: the run would always be the newest, and the mark would keep its series retired.
    """
    history, latest = up_to(now, history), (now + CLOCK_SKEW).isoformat()
    future_marks = [mark for mark in marks if mark.night > latest]
    live = {result.group for result in history.results if result.status == "running"}
    judgements, judgeable, running = [], [], set()
    for series in all_series([result for result in history.results if rules.tag in (None, result.tag)]):
        finished = [night for night in series.nights if night.group not in live]
        if len(finished) < len(series.nights):
            running.add(series.id)
        if finished:
            judgeable.append(replace(series, nights=finished))
        else:
            judgements.append(Judgement(series, "running", [JudgedNight(series.nights[-1], "running")]))
    judgements += _judge_finished(judgeable, [mark for mark in marks if mark.night <= latest], rules, now)
    for judgement in judgements:
        if judgement.series.id in running:
            judgement.caveats.append(Notice("running", "A group is running now, and will be judged when it ends."))
    judgements.sort(key=lambda judgement: (judgement.series.label, judgement.series.id))
    unreadable = [file for file in history.unreadable if file.may_have(rules.tag)]
    tags = {None, *(judgement.series.tag for judgement in judgements)}  # any other is of an unknown series
    hiding = [file for file in unreadable if file.tag not in tags or any(_may_hide(file, each) for each in judgements)]
    return CheckResult(rules, judgements, unreadable, hiding, future_marks)


def find_series(name: str, checked: CheckResult) -> Judgement:
    """Return the judgement of the one series whose id starts with `name`."""
    found = [judgement for judgement in checked.judgements if name and judgement.series.id.startswith(name.lower())]
    if len(found) == 1:
        return found[0]
    problem = f"{name!r} fits several series" if found else f"No series {name!r}"
    ids = [judgement.series.id for judgement in found or checked.judgements]
    raise UsageError(f"{problem}. Choose from: {first_few(ids)}. `gpubench check` describes them.")


def retiring(series: Series) -> Mark:
    """Return the mark that retires a series."""
    return Mark(action="retire", series=series.id, night=series.nights[-1].started_at, label=series.label)


def accepting(judgement: Judgement) -> list[Mark]:
    """Return the marks that start a new baseline at the newest night.

    Accepting a move to fewer GPUs also retires the series that had more.
    """
    series, lost = judgement.series, judgement.lost
    if lost is series or judgement.point.verdict in ("failed", "running"):
        raise UsageError(
            f"{series.id} has no new level to accept: its verdict is {judgement.verdict}. "
            f"Accept it after a good night, or use --retire {series.id}."
        )
    accept = structs.replace(retiring(series), action="accept")
    return [accept, retiring(lost)] if lost else [accept]
