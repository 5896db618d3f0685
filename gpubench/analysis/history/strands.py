"""Split a series into strands: sub-series with the same host and settings, each of which gets a baseline.

A trait is the host, a sweep's axis or a setting. If its value alternates between nights, each value is a strand. If it
changed only once, the series stays whole, so that the change is judged against the nights before it.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from gpubench.analysis.history.differences import IGNORED, MODEL_FILE, text_of
from gpubench.analysis.history.series import Night, grouped
from gpubench.analysis.history.trend import MINIMUM_NIGHTS
from gpubench.result import Result

HOST, DEVICES, TAG = "host", "devices", "tag"
OTHER_HOSTS = "others"
_HOST_TURNS, _SETTING_TURNS = 2, 3  # a setting that is tried, undone and tried again still counts as a change
_FEW_HOSTS = 3
_PATHS = {"data_dir", "model"}  # CI and schedulers vary paths; the contents are identified by their hashes


def value_of(run: Result, trait: str) -> str:
    """Return the run's value of a trait: a fact of its machine, its model file's hash, a sweep's axis or a setting."""
    if trait == DEVICES and (devices := run.devices):
        replicas = f"{devices.replicas} {devices.kind.upper()}"
        return f"{replicas} in {devices.workers} workers" if devices.workers > 1 else replicas
    if trait == TAG:
        return text_of(run.tag)
    if trait in (HOST, "cores"):
        return text_of(getattr(run.machine, trait))
    if trait == MODEL_FILE:
        return text_of(run.workload.model)
    return text_of(run.cell[trait] if run.cell and trait in run.cell else run.config.get(trait))


def traits(runs: Sequence[Result]) -> list[str]:
    """Return the traits in which the runs differ. The host comes first, since it decides others, such as threads."""
    if not runs:
        return []
    first = runs[0].config
    axes = dict.fromkeys(axis for run in runs for axis in run.cell or () if axis != "seed")
    settings = {name for run in runs for name, value in run.config.items() if first.get(name) != value}
    settings |= {name for run in runs for name in first.keys() - run.config.keys()}
    ordered = [HOST, *sorted(axes, key=lambda axis: axis not in first), MODEL_FILE, "cores"]
    candidates = dict.fromkeys([*ordered, *sorted(settings - IGNORED - _PATHS)])
    return [trait for trait in candidates if len({value_of(run, trait) for run in runs}) > 1]


def _values(nights: Sequence[Night], trait: str) -> list[set[str]]:
    nightly = ({value_of(run, trait) for run in night.runs if run.status == "ok"} for night in nights)
    return [values for values in nightly if values]


def alternates(nights: Sequence[Night], trait: str) -> bool:
    """Return whether the trait's values alternate from night to night, or the newest night has several."""
    nightly = _values(nights, trait)
    seen: set[str] = set()
    turns = 0
    for before, values in pairwise([set(), *nightly]):
        turns += len(values) > 1 or bool(values & (seen - before))
        seen |= values
    return turns >= (_HOST_TURNS if trait == HOST else _SETTING_TURNS) or bool(nightly and len(nightly[-1]) > 1)


def _pool_hosts(nights: Sequence[Night]) -> set[str]:
    """Return the hosts of a CI pool. Each runs too rarely for a baseline of its own, so they share one."""
    counts = Counter(host for hosts in _values(nights, HOST) for host in hosts)
    rare = {host for host, count in counts.items() if count <= MINIMUM_NIGHTS}
    return rare if len(rare) > _FEW_HOSTS else set()


def split_by(nights: Sequence[Night], trait: str, pooled: frozenset[str] = frozenset()) -> dict[str, list[Night]]:
    """Split the nights by the trait's value, with the `pooled` values as one.

    Each part keeps its whole night's start time, because baseline marks refer to it.
    """
    parts: dict[str, list[Night]] = {}
    for night in nights:
        by_value = grouped(night.final_runs, lambda run: OTHER_HOSTS if (v := value_of(run, trait)) in pooled else v)
        for value, runs in by_value.items():
            parts.setdefault(value, []).append(Night(night.group, runs, night.started_at))
    return parts


def strands(nights: list[Night], names: tuple[str, ...] = ()) -> dict[str, list[Night]]:
    """Return each strand's nights by its name, such as "host=alpha, prefetch=2". A lone strand's name is empty."""
    for trait in traits([run for night in nights for run in night.runs if run.status == "ok"]):
        if not alternates(nights, trait):
            continue
        parts = split_by(nights, trait, frozenset(_pool_hosts(nights) if trait == HOST else ()))
        if len(parts) > 1:
            finer = (strands(part, (*names, f"{trait}={value}")) for value, part in parts.items())
            return {name: its_nights for found in finer for name, its_nights in found.items()}
    return {", ".join(names): nights}


def cadence_of(strand: Sequence[Night], nights: Sequence[Night]) -> tuple[bool, bool]:
    """Return whether a strand has run among its series' `nights` often enough to be expected, and if it is overdue."""
    counts = {night.group: len(night.runs) for night in strand}
    places = [place for place, night in enumerate(nights) if night.group in counts]
    gaps = [after - before for before, after in pairwise(places)] or [1]
    shared = sum(counts[nights[place].group] < len(nights[place].final_runs) for place in places)
    allowed_gap = max(gaps) + (max(gaps) - min(gaps))  # its longest gap, plus as much as its gaps vary
    return shared + sum(gap > 1 for gap in gaps) >= MINIMUM_NIGHTS, len(nights) - 1 - places[-1] >= allowed_gap
