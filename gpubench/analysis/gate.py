"""The nightly gate: one verdict for each series, from its newest finished night."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from gpubench.analysis.differences import Difference, differences
from gpubench.analysis.regression import ALARMS, DEFAULT_THRESHOLDS, Point, Thresholds, Trend, trend
from gpubench.analysis.series import Night, Series, all_series, devices_label, time_of
from gpubench.analysis.succession import is_fresh, is_leftover, moved_to
from gpubench.errors import UsageError
from gpubench.storage.history import History, Unreadable
from gpubench.storage.marks import Mark

TROUBLE = (*ALARMS, "fewer-gpus", "stale")
UNDECIDED = ("inconclusive", "running")
ENDED = ("retired", "superseded")


@dataclass(frozen=True)
class Rules:
    thresholds: Thresholds = DEFAULT_THRESHOLDS
    max_age: timedelta | None = None
    strict: bool = False
    tag: str | None = None


@dataclass(frozen=True)
class Judgement:
    series: Series
    verdict: str  # a night's verdict, or one of TROUBLE or ENDED
    point: Point | None = None  # None while the first night is running
    running: bool = False  # a newer group is still at work
    stale: bool = False
    last_good: Night | None = None
    changes: list[Difference] = field(default_factory=list)  # since `last_good`
    # For "fewer-gpus": the series that stopped (this one or another), and those that run in its place.
    lost: Series | None = None
    remaining: list[Series] = field(default_factory=list)


@dataclass(frozen=True)
class Outcome:
    rules: Rules
    judgements: list[Judgement]
    unreadable: list[Unreadable]
    hiding: list[Unreadable]  # those of them that may be some series' newest night

    def fails(self, judgement: Judgement) -> bool:
        return judgement.verdict in TROUBLE or (self.rules.strict and judgement.verdict in UNDECIDED)

    @property
    def passed(self) -> bool:
        return not self.hiding and not any(map(self.fails, self.judgements))


def _changes(then: Night, now: Night) -> list[Difference]:
    """A night that failed early never learned its tuning or its data's fingerprint: that is not a change."""
    found = differences(then.runs, now.runs)
    if now.ok:
        return found
    return [one for one in found if one.b is not None or not one.name.startswith(("tuning.", "data fingerprint"))]


def _newest(history: Trend, rules: Rules, now: datetime) -> Judgement:
    *earlier, point = history.points
    if history.retired:
        return Judgement(history.series, "retired", point)
    stale = rules.max_age is not None and now - time_of(point.night.runs[-1].started_at) > rules.max_age
    last_good = next((before.night for before in reversed(earlier) if before.good), None)
    return Judgement(
        history.series,
        "stale" if stale and not point.alarm else point.verdict,
        point,
        stale=stale,
        last_good=last_good,
        changes=_changes(last_good, point.night) if last_good else [],
    )


def _as_family(judgements: Sequence[Judgement]) -> list[Judgement]:
    """Correct the verdicts of one tag and workload for its changes of devices."""
    judged = {one.series.id: one for one in judgements}
    family = [one.series for one in judgements]
    for one in judgements:
        if one.verdict != "retired" and is_leftover(one.series, family):
            judged[one.series.id] = Judgement(one.series, "superseded", one.point)
    active = [series for series in family if judged[series.id].verdict not in ENDED]
    for lost in active:
        remaining = [series for series in moved_to(lost, family) if series in active]
        if not remaining:
            continue
        before = next((night for night in reversed(lost.nights) if night.ok), lost.nights[-1])
        changes = _changes(before, remaining[0].nights[-1])
        for series in (lost, *(other for other in remaining if is_fresh(other, lost))):
            judged[series.id] = replace(
                judged[series.id],
                verdict="fewer-gpus",
                lost=lost,
                remaining=remaining,
                last_good=before,
                changes=changes,
            )
    return list(judged.values())


def _may_hide(file: Unreadable, judgement: Judgement) -> bool:
    if judgement.point is None or judgement.verdict in ENDED or file.tag not in (None, judgement.series.tag):
        return False
    night = judgement.point.night
    return file.group == night.group or file.time >= night.time


def _of_unknown_series(file: Unreadable, judgements: Sequence[Judgement]) -> bool:
    return file.tag is not None and all(one.series.tag != file.tag for one in judgements)


def judge(history: History, marks: Sequence[Mark], rules: Rules, now: datetime) -> Outcome:
    """A group with a live run is left for later, all of it: its other cells may not have started."""
    live = {result.group for result in history.results if result.status == "running"}
    chosen = [result for result in history.results if rules.tag in (None, result.tag)]
    families, judgements, running = defaultdict(list), [], set()
    for series in all_series(chosen):
        finished = [night for night in series.nights if night.group not in live]
        if len(finished) < len(series.nights):
            running.add(series.id)
        if finished:
            past = trend(replace(series, nights=finished), marks, rules.thresholds)
            families[series.tag, series.key.workload].append(_newest(past, rules, now))
        else:
            judgements.append(Judgement(series, "running"))
    judgements += [one for family in families.values() for one in _as_family(family)]
    judgements = [replace(one, running=one.series.id in running) for one in judgements]
    judgements.sort(key=lambda one: (one.series.label, one.series.id))
    unreadable = [file for file in history.unreadable if rules.tag is None or file.tag in (None, rules.tag)]
    hiding = [
        file
        for file in unreadable
        if _of_unknown_series(file, judgements) or any(_may_hide(file, one) for one in judgements)
    ]
    return Outcome(rules, judgements, unreadable, hiding)


def find_series(name: str, outcome: Outcome) -> Judgement:
    """By its id, or by a beginning that only its id has."""
    found = [one for one in outcome.judgements if name and one.series.id.startswith(name.lower())]
    if len(found) == 1:
        return found[0]
    problem = f"{name!r} fits several series" if found else f"No series {name!r}"
    ids = [one.series.id for one in found or outcome.judgements]
    listed = ", ".join(ids[:10]) + (", ..." if len(ids) > 10 else "")
    raise UsageError(f"{problem}. Choose from: {listed}. `gpubench check` describes them.")


def retiring(series: Series) -> Mark:
    return Mark(action="retire", series=series.id, night=series.nights[-1].started_at, label=series.label)


def accepting(judgement: Judgement) -> list[Mark]:
    """Start a baseline with the newest night. Accepting fewer GPUs retires the series that had more."""
    series, point, lost = judgement.series, judgement.point, judgement.lost
    if lost is series:
        raise UsageError(
            f"{series.id} no longer runs on {devices_label(series.key)}, so it has no new level to accept. "
            f"Use --retire {series.id}."
        )
    if point is None or point.failures:
        raise UsageError(
            f"The newest night of {series.id} {'failed' if point else 'is still running'}, so it cannot "
            f"start a baseline. Accept it after a good night, or use --retire {series.id}."
        )
    accept = Mark(action="accept", series=series.id, night=point.night.started_at, label=series.label)
    return [accept, retiring(lost)] if lost else [accept]
