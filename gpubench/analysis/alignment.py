"""Line up the runs of any number of sides by workload, for `compare` and for the table of machines."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gpubench.analysis.history.series import Series, all_series, grouped, model_file, model_name, nights_of
from gpubench.analysis.history.strands import alternates, split_by, traits, value_of
from gpubench.analysis.sweep.cells import cell_key
from gpubench.engine_specs import ENGINES
from gpubench.result import Result


@dataclass(frozen=True, eq=False)
class Variant(Series):
    """One side's runs of one workload, run in one way."""

    traits: Sequence[str]  # the sweep axes or settings that tell it from the side's other variants

    @property
    def sequence_length(self) -> int | None:
        return next((run.sequence_length for run in self.runs if run.sequence_length), None)

    @cached_property
    def facts(self) -> tuple[object, ...]:
        """What a partner should share, most important first."""
        key, newest = self.key, self.runs[-1]
        compiled = key.xla or newest.is_compiled  # the key leaves out compiling that is the CPU's default
        devices = key.replicas, key.kind, key.workers
        return key.workload.engine, key.workload.model, *devices, compiled, model_file(newest)


Pair = tuple[Variant, Variant]
_Row = dict[int, Variant]  # by the position of its side


def _distance(a: Variant, b: Variant) -> tuple[int, ...]:
    """Return which facts differ, in the order of their importance, so that a smaller tuple is a nearer partner."""
    facts = (in_a != in_b for in_a, in_b in zip(a.facts, b.facts, strict=True))
    traits = sum(value_of(a.runs[-1], trait) != value_of(b.runs[-1], trait) for trait in {*a.traits, *b.traits})
    return *facts, traits, a.key.tag != b.key.tag, a.key.device != b.key.device, a.key != b.key


def _nearest(variant: Variant, candidates: Sequence[Variant]) -> Variant | None:
    """Return the nearest candidate, or None if several are equally near."""
    by_distance = grouped(candidates, lambda candidate: _distance(variant, candidate))
    nearest = by_distance[min(by_distance)] if candidates else []
    return nearest[0] if len(nearest) == 1 else None


def align(sides: Sequence[Sequence[Variant]], must_share: Callable[[Variant], Hashable]) -> list[_Row]:
    """Return rows that hold every variant once. A variant without a partner is alone in its row.

    A variant joins an earlier side's when they agree in `must_share` and each is the other's one nearest.
    """
    rows: dict[Variant, _Row] = {}  # by their first variant
    for position, side in enumerate(sides):
        earlier, rivals = grouped(rows, must_share), grouped(side, must_share)
        for variant in side:
            partner = _nearest(variant, earlier.get(must_share(variant), []))
            if partner and _nearest(partner, rivals[must_share(variant)]) is variant:
                rows[partner][position] = variant
            else:
                rows[variant] = {position: variant}
    return list(rows.values())


def variants(results: Sequence[Result]) -> list[Variant]:
    """Return a variant for each series, or for each of its cells if a sweep varied a setting outside its key."""
    found = []
    for series in all_series(results):
        swept = any(run.cell != night.runs[0].cell for night in series.nights for run in night.runs)
        for runs in grouped(series.runs, lambda run: cell_key(run.cell)).values() if swept else [series.runs]:
            cell = runs[-1].cell or {}
            label = ", ".join([series.label, *(f"{axis}={value}" for axis, value in cell.items() if swept)])
            found.append(Variant(series.id, label, series.key, nights_of(runs), list(cell)))
    return found


def _across_engines_and_edits(variant: Variant) -> Hashable:
    """Return the workload without its engine or that engine's pipeline for files, and with its model by name."""
    workload = variant.key.workload.without("engine", "model")
    if any(workload.pipeline == spec.file_pipeline for spec in ENGINES.values()):
        workload = workload.without("pipeline")
    return workload, model_name(variant.runs[-1])


def _partners(a: Sequence[Variant], b: Sequence[Variant]) -> dict[Variant, Variant]:
    if len(a) == len(b) == 1:
        return {a[0]: b[0]}
    partners: dict[Variant, Variant] = {}
    for must_share in (lambda variant: variant.key.workload, _across_engines_and_edits):
        paired = {*partners, *partners.values()}
        rows = align([[variant for variant in side if variant not in paired] for side in (a, b)], must_share)
        partners |= {row[0]: row[1] for row in rows if len(row) == 2}
    return partners


def _parts(whole: Variant, trait: str) -> dict[str, Variant]:
    parts = split_by(whole.nights, trait).items()
    return {value: replace(whole, label=f"{whole.label}, {trait}={value}", nights=nights) for value, nights in parts}


def _split_by_traits(a: Variant, b: Variant) -> list[tuple[Variant, Variant | None]]:
    """Split a pair by the hosts or settings that it mixes. A part of A may be left without a partner.

    It is split only if every part of B then has a partner, and enough runs for an interval.
    """
    for trait in traits([run for run in a.runs if run.status == "ok"]):
        in_a, in_b = _parts(a, trait), _parts(b, trait)
        if not all(value in in_a and len(in_a[value].runs) + len(part.runs) > 2 for value, part in in_b.items()):
            continue
        if in_a.keys() == in_b.keys() or alternates(a.nights, trait):
            finer = [pair for value, part in in_b.items() for pair in _split_by_traits(in_a[value], part)]
            return [*finer, *((part, None) for value, part in in_a.items() if value not in in_b)]
    return [(a, b)]


def match(a: Sequence[Variant], b: Sequence[Variant]) -> tuple[list[Pair], list[Variant], list[Variant]]:
    """Return the unambiguous pairs, then what only A has and what only B has. Two lone variants always pair."""
    partners = _partners(a, b)
    parts = [pair for variant in a if variant in partners for pair in _split_by_traits(variant, partners[variant])]
    only_a = [variant for variant in a if variant not in partners] + [left for left, right in parts if not right]
    only_b = [variant for variant in b if variant not in partners.values()]
    return [(left, right) for left, right in parts if right], only_a, only_b
