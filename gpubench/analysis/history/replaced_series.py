"""Detect that one series has replaced another: by an edited model, the fast recipe, or the loss of GPUs."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import pairwise
from statistics import median_low

from gpubench.analysis.history.series import ONE_NIGHT, Series, grouped, lacked_data_or_gpus, model_file, model_name
from gpubench.analysis.history.trend import MINIMUM_NIGHTS
from gpubench.storage.runs.times import time_of

_RECENT_GAPS = 5  # enough that one or two unusual nights do not move the median


def families(everything: Sequence[Series]) -> list[list[Series]]:
    """Group the series that share a tag and a command, whatever their devices and data.

    A model file is known by its name, since CI may check it out to a new path each time, or by its path if
    several files of that name run side by side.
    """

    def family_key(series: Series) -> object:
        return series.tag, series.command.workload.without("fingerprint"), model_name(series.newest_run)

    found: list[list[Series]] = []
    for namesakes in grouped(everything, family_key).values():
        by_path = grouped(namesakes, lambda series: model_file(series.newest_run))
        found += by_path.values() if len(by_path) > 1 and _side_by_side(namesakes) else [namesakes]
    return found


def _may_follow(series: Series, other: Series) -> bool:
    """Return whether `series` is the command of `other` with an edited model file, or with a fast recipe."""
    changed = series.replaced_defaults or series.key.workload.model != other.key.workload.model
    return other is not series and bool(changed) and series.command == other.command


def is_superseded(series: Series, family: Sequence[Series]) -> bool:
    """Return whether a successor has run since, or the series ran only during an outage that is over.

    In an outage, the data or some GPUs are missing. A recipe and its preset that ran on one night are both kept.
    """
    grace = timedelta() if model_file(series.newest_run) else ONE_NIGHT
    if any(_last(other) - _last(series) > grace and _may_follow(other, series) for other in family):
        return True
    others = [other for other in family if other is not series and other.has_succeeded]
    if all(map(lacked_data_or_gpus, series.runs)):
        return any(_overtaken(series, other) for other in others)
    return any(
        other.key.gpus > series.key.gpus and _last(other) > _last(series) and is_stand_in(series, other)
        for other in others
    )


def predecessors(series: Series, family: Sequence[Series]) -> list[Series]:
    """Return the series that this one follows, with the nights that it inherits.

    They are newest first, and end with the first that has a baseline of its own.
    """
    found = []
    for other in sorted(family, key=_last, reverse=True):
        if not _may_follow(series, other) or _last(other) - _last(series) > ONE_NIGHT:
            continue
        nights = other.nights
        if series.replaced_defaults:  # the two may have run side by side since
            nights = [night for night in nights if series.nights[0].time - night.time > ONE_NIGHT]
        if nights:
            found.append(replace(other, nights=nights))
        if sum(night.ok for night in nights) > MINIMUM_NIGHTS:
            break
    return found


def _side_by_side(namesakes: Sequence[Series]) -> bool:
    """Return whether different model files with the same name were in use at the same time."""
    runs = sorted((run for series in namesakes for run in series.runs), key=lambda run: run.started_at)
    for earlier, later in pairwise(grouped(runs, model_file).values()):
        if {run.workload.model for run in earlier} & {run.workload.model for run in later}:
            continue  # copies of one file
        # A path that several groups used is no temporary checkout, so it counts as in use for 12 more hours.
        grace = ONE_NIGHT if earlier[0].group != earlier[-1].group else timedelta()
        gap = time_of(later[0].started_at) - time_of(earlier[-1].started_at)
        if gap <= grace or earlier[-1].group == later[0].group:
            return True
    return False


def is_broken_edit(series: Series, family: Sequence[Series]) -> bool:
    """Return whether the series runs an edited model file whose present contents have never succeeded."""
    same = [other for other in family if other.key.workload.model == series.key.workload.model]
    return len(same) < len(family) and not any(other.has_succeeded for other in same)


def _last(series: Series) -> datetime:
    return series.nights[-1].time


def _nights_between(series: Series, other: Series) -> tuple[int, int]:
    """Return how often `other` usually runs between two nights of `series`, and how often it has since the last.

    Two commands may alternate every night without either replacing the other. Only more nights than usual show a
    replacement. Groups that hold both series, such as sweeps, are not counted.
    """
    groups = {night.group for night in series.nights}
    times = [night.started_at for night in series.nights]
    gaps = Counter(bisect_right(times, night.started_at) for night in other.nights if night.group not in groups)
    recent = [gaps[gap] for gap in range(max(len(times) - _RECENT_GAPS, 1), len(times))]
    return median_low(recent or [0]), gaps[len(times)]


def _overtaken(series: Series, by: Series) -> bool:
    usual, now = _nights_between(series, by)
    return now > usual


def replacements(series: Series, family: Sequence[Series]) -> list[Series]:
    """Return the series on fewer GPUs that have replaced this one."""
    if not series.key.gpus or not series.has_succeeded:
        return []
    later = [other for other in family if other is not series and _overtaken(series, other)]
    if any(other.key.gpus >= series.key.gpus and other.has_succeeded for other in later):
        return []
    return [other for other in later if other.key.gpus < series.key.gpus]


def is_stand_in(series: Series, after: Series) -> bool:
    """Return whether `series` has only run in place of `after`, and never alongside it."""
    groups = {night.group for night in after.nights}
    return _nights_between(after, series)[0] == 0 and not any(night.group in groups for night in series.nights)
