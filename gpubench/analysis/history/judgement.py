"""Judge one series: each strand (see `strands`) against its own baseline, and the series by its worst strand."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from gpubench.analysis.history.differences import MODEL_FILE, Difference, differences, likely_cause
from gpubench.analysis.history.series import ONE_NIGHT, Night, Series
from gpubench.analysis.history.strands import HOST, alternates, cadence_of, strands, traits
from gpubench.analysis.history.trend import ALARMS, DEFAULT_THRESHOLDS, JudgedNight, trend
from gpubench.options import Thresholds
from gpubench.result import Notice
from gpubench.storage.runs.baseline_marks import Mark
from gpubench.storage.runs.times import time_of

TROUBLE = (*ALARMS, "fewer-gpus", "stale")
UNDECIDED = ("inconclusive", "running")
ENDED = ("retired", "superseded", "refused")

_NAME_ABSENT_FOR = timedelta(days=7)  # a strand that has stopped running is reported for this long
_WORST_FIRST = ("failed", "slower", "worse", "more-memory", "stale", "inconclusive", "faster", "ok")


@dataclass(frozen=True)
class Rules:
    thresholds: Thresholds = DEFAULT_THRESHOLDS
    max_age: timedelta | None = None
    strict: bool = False
    tag: str | None = None


@dataclass(eq=False)
class Judgement:
    """The verdict on a series or a strand. The rules that look at related series amend it."""

    series: Series
    verdict: str  # a night's verdict, or one of TROUBLE or ENDED
    points: list[JudgedNight]  # oldest first, up to the night that was judged
    stale: bool = False
    last_good: Night | None = None
    changes: list[Difference] = field(default_factory=list)  # since `last_good`
    cause: str | None = None  # a change in gpubench itself that may explain the new throughput
    strand: str = ""  # the name of the strand that the fields above are about
    strands: list["Judgement"] = field(default_factory=list)  # all that were judged, worst first, if there are several
    caveats: list[Notice] = field(default_factory=list)  # what was left out or pooled: shown even when all passes
    # For "fewer-gpus": the series that stopped (this one or another), and those that run in its place.
    lost: Series | None = None
    remaining: list[Series] = field(default_factory=list)

    @property
    def point(self) -> JudgedNight:
        """The night that was judged."""
        return self.points[-1]

    @property
    def rows(self) -> list["Judgement"]:
        """What a table lists for this series: its strands, or itself if it has none or has lost GPUs."""
        return self.strands if self.strands and not self.lost else [self]

    @property
    def hosts(self) -> list[str]:
        """The hosts whose nights share this baseline."""
        runs = (run for point in self.points for run in point.night.runs)
        return sorted({run.machine.host for run in runs if run.status == "ok"} - {""})


def changes_between(then: Night, now: Night) -> list[Difference]:
    """Return what differs between two nights.

    A night that failed early recorded no tuning and no data fingerprint, so their absence is not a change.
    """
    found = differences(then.runs, now.runs)
    unrecorded = () if now.ok else ("tuning", "build", "data")
    return [change for change in found if change.b is not None or change.kind not in unrecorded]


def _cause(points: Sequence[JudgedNight]) -> str | None:
    """Return the likely cause of a change in throughput, from what differs since the last night at the baseline."""
    if points[-1].verdict not in ("slower", "faster"):
        return None
    before = next((point for point in reversed(points) if point.good and point.verdict != "faster"), None)
    return likely_cause(changes_between(before.night, points[-1].night)) if before else None


def _caveats(points: Sequence[JudgedNight]) -> Iterator[Notice]:
    *earlier, point = points
    before = next((other for other in reversed(earlier) if other.findings), None)
    if before and point.findings:
        measured = {finding.name for finding in point.findings}
        for finding in before.findings:
            if finding.baseline is not None and finding.name not in measured:
                message = f"The newest night has no {finding.name} to judge, as the night before it had."
                yield Notice("figure-lost", message)
    if alternates([point.night for point in points], HOST):
        yield Notice("hosts-pooled", "Hosts with too few nights for a baseline of their own share one.")


def _up_to_open_alarm(points: list[JudgedNight]) -> list[JudgedNight]:
    """Return the nights up to an uncleared regression of the last 12 hours, if any, so that this is what is judged.

    A later run clears a regression only if its host and settings match the regressed run's, or the last good run's.
    """
    for place in reversed(range(len(points))):
        point = points[place]
        if points[-1].alarm or point.restarted or points[-1].night.time - point.night.time >= ONE_NIGHT:
            break
        if point.alarm and not point.failures:
            usual = [point, *[before for before in points[:place] if before.good][-1:]]
            pairs = (before.night.runs + later.night.runs for before in usual for later in points[place + 1 :])
            if all(set(traits(runs)) - {MODEL_FILE} for runs in pairs):
                return points[: place + 1]
    return points


def _judge_strand(series: Series, name: str, points: list[JudgedNight], stale: bool) -> Judgement:
    *earlier, point = points = _up_to_open_alarm(points)
    last_good = next((before.night for before in reversed(earlier) if before.good), None)
    return Judgement(
        series,
        "stale" if stale and not point.alarm else point.verdict,
        points,
        stale=stale,
        last_good=last_good,
        changes=changes_between(last_good, point.night) if last_good else [],
        cause=_cause(points),
        strand=name,
        caveats=list(_caveats(points)),
    )


def judge_series(series: Series, nights: list[Night], marks: Sequence[Mark], rules: Rules, now: datetime) -> Judgement:
    """Return the verdict on `series`. `nights` and `marks` are its own, and perhaps those of its predecessors."""
    judged, absent = [], []
    for name, its_nights in strands(nights).items():
        newest = its_nights[-1]
        regular, overdue = cadence_of(its_nights, nights) if name else (True, False)
        behind = nights[-1].time - newest.time
        if newest.group != nights[-1].group and any(mark.night >= newest.started_at for mark in marks):
            continue
        age = now - time_of((newest if overdue else nights[-1]).runs[-1].started_at)
        stale = rules.max_age is not None and age > rules.max_age
        strand = _judge_strand(series, name, trend(its_nights, marks, rules.thresholds), stale)
        if behind < ONE_NIGHT or (regular and not overdue):
            judged.append(strand)
        elif regular and stale:
            judged.append(replace(strand, verdict="stale"))
        elif regular and behind < _NAME_ABSENT_FOR:
            absent.append(Notice("strand-absent", f"The runs with {name} last ran on {newest.time:%Y-%m-%d}."))
    young = [part for part in judged if part.strand and part.verdict == "inconclusive"]
    if young and not any(part.verdict in ALARMS for part in judged):
        # A strand with too little history takes the whole series' alarm, since no other strand explains that.
        pooled = _judge_strand(series, "", trend(nights, marks, rules.thresholds), stale=False)
        for part in young:
            if pooled.point.alarm and part.point.night.group == pooled.point.night.group:
                judged[judged.index(part)] = replace(pooled, strand=part.strand)
    judged.sort(key=lambda part: (_WORST_FIRST.index(part.verdict), part.strand))
    caveats = [caveat for part in judged for caveat in part.caveats] + absent
    caveats += [
        Notice("new-strand", f"The runs with {part.strand} have too little history for a baseline of their own.")
        for part in judged
        if part.strand and part.verdict in UNDECIDED
    ]
    return replace(judged[0], strands=judged if judged[0].strand else [], caveats=list(dict.fromkeys(caveats)))
