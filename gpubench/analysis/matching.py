"""Pair the workloads of two sets of runs."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from gpubench.analysis.series import Night, SeriesKey, all_series, grouped, nights_of
from gpubench.result import Result


@dataclass(frozen=True, eq=False)
class Variant:
    """A series, or one cell of it where a sweep varied a setting that a series leaves out."""

    label: str
    key: SeriesKey
    cell: str
    nights: list[Night]

    @property
    def runs(self) -> list[Result]:
        return [run for night in self.nights for run in night.runs]


@dataclass(frozen=True)
class Matches:
    pairs: list[tuple[Variant, Variant]]
    only_a: list[Variant]
    only_b: list[Variant]


def variants(results: Sequence[Result]) -> list[Variant]:
    found = []
    for series in all_series(results):
        cells = grouped(series.runs, lambda run: json.dumps(run.cell, sort_keys=True))
        if not any(run.cell != night.runs[0].cell for night in series.nights for run in night.runs):
            found.append(Variant(series.label, series.key, next(iter(cells)), series.nights))
            continue
        for cell, runs in cells.items():
            settings = "".join(f", {name}={value}" for name, value in (runs[0].cell or {}).items())
            found.append(Variant(series.label + settings, series.key, cell, nights_of(runs)))
    return found


# What must agree besides the workload, from the most to the least. The device's name goes early, as two
# machines are a normal thing to compare, and its count last, so that two scaling sweeps pair cell by cell.
_LIKENESS: tuple[Callable[[Variant], Hashable], ...] = (
    lambda one: (one.key, one.cell),
    lambda one: one.key,
    lambda one: (one.key.kind, one.key.device, one.key.replicas, one.key.workers, one.key.xla, one.cell),
    lambda one: (one.key.kind, one.key.replicas, one.key.workers, one.key.xla, one.cell, one.key.tag),
    lambda one: (one.key.kind, one.key.replicas, one.key.workers, one.key.xla, one.cell),
    lambda one: (one.key.kind, one.key.replicas, one.key.workers, one.key.xla),
    lambda one: (one.key.replicas, one.cell),
    lambda one: (one.key.kind, one.key.replicas),
    lambda one: one.key.replicas,
)


def _sorted_by(likeness: Callable[[Variant], Hashable], side: Sequence[Variant]) -> dict[Hashable, list[Variant]]:
    alike: dict[Hashable, list[Variant]] = defaultdict(list)
    for one in side:
        alike[one.key.workload, one.key.fingerprint, likeness(one)].append(one)
    return alike


def _unique_pairs(
    likeness: Callable[[Variant], Hashable], a: Sequence[Variant], b: Sequence[Variant]
) -> list[tuple[Variant, Variant]]:
    in_a, in_b = _sorted_by(likeness, a), _sorted_by(likeness, b)
    return [(ones[0], in_b[key][0]) for key, ones in in_a.items() if len(ones) == len(in_b[key]) == 1]


def match(a: Sequence[Variant], b: Sequence[Variant]) -> Matches:
    """Pair what is unambiguous. Two single workloads always pair."""
    if len(a) == len(b) == 1:
        return Matches([(a[0], b[0])], [], [])
    # A workload that each side ran one way only pairs whatever its devices; leftovers of a sweep do not.
    partners = dict(_unique_pairs(lambda one: None, a, b))
    for likeness in _LIKENESS:
        free_a = [one for one in a if one not in partners]
        partners.update(_unique_pairs(likeness, free_a, [one for one in b if one not in partners.values()]))
    return Matches(
        pairs=[(one, partners[one]) for one in a if one in partners],
        only_a=[one for one in a if one not in partners],
        only_b=[one for one in b if one not in partners.values()],
    )
