"""Compare two sets of runs: whether B is faster or slower than A, with a confidence interval."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from gpubench.analysis.alignment import Variant
from gpubench.analysis.history.differences import Difference, differences, likely_cause, mixed
from gpubench.analysis.history.quality_figure import ScoreKind, quality_by_seed, quality_figures, quality_verdict
from gpubench.analysis.history.series import samples, warnings_of
from gpubench.analysis.rates import (
    Estimate,
    difference,
    direction,
    estimate,
    logs,
    mean,
    ratio,
    variance,
    welch_margin,
    wilson_interval,
)
from gpubench.errors import first_few
from gpubench.options import Thresholds
from gpubench.scoring.classification.paired import AucChange

Unit = Literal["group", "process"]
MOST_REPEATS = 1000  # as many as --repeats allows
# How far two seeds of one recipe are taken to differ in accuracy, when one seed a side cannot show it. Trained models
# differ by a point or two.
SEED_ALLOWANCE = 0.05
FIRST_REPEATS = 3  # suggested while the noise is unknown: two give an interval too wide to use


@dataclass(frozen=True)
class QualityChange:
    scoring: ScoreKind
    a: float
    b: float
    change: Estimate  # B minus A
    verdict: str  # better, worse, same or inconclusive


@dataclass(frozen=True)
class PairedAucs:
    """The paired test of the AUCs, on the examples that both sides scored."""

    examples: int
    groups: int | None  # patients, if the data set has them
    a_runs: list[str]
    b_runs: list[str]
    mean: AucChange
    classes: dict[str, AucChange]


@dataclass(frozen=True, eq=False)
class Comparison:
    a: Variant
    b: Variant
    unit: Unit  # what one sample is
    a_rate: Estimate | None
    b_rate: Estimate | None
    ratio: Estimate | None  # of tokens/s if both sides are language runs, else of examples/s
    verdict: str  # faster, slower, same, inconclusive, failed, or no-rate
    repeats_needed: int | None  # samples on each side; None unless inconclusive, or if MOST_REPEATS would not do
    quality: list[QualityChange]
    differences: list[Difference]
    notes: list[str]
    caveats: list[str]  # those of the notes that say what was left out or pooled
    cause: str | None  # a change in gpubench itself that may explain the new throughput
    paired: PairedAucs | None


def _repeats_needed(a: Sequence[float], b: Sequence[float], below: float, above: float) -> int | None:
    """Return the fewest samples a side that would give a verdict, at the observed ratio and noise."""
    known = [variance(side) for side in (a, b) if len(side) > 1]
    if not known:
        return FIRST_REPEATS
    gap = mean(b) - mean(a)
    for count in range(max(min(len(a), len(b)) + 1, FIRST_REPEATS), MOST_REPEATS + 1):
        margin = welch_margin(known[0], max(count, len(a)), known[-1], max(count, len(b)))
        if direction(gap, margin, below, above) != "inconclusive":
            return count
    return None


def _speed(a: Sequence[float], b: Sequence[float], threshold: float) -> tuple[str, int | None]:
    """Return the verdict on the rates and, if it is inconclusive, the repeats needed."""
    bounds = math.log1p(-threshold), math.log1p(threshold)
    gap = difference(logs(a), logs(b))
    found = direction(gap.value, gap.margin, *bounds)
    if found == "inconclusive":
        return found, _repeats_needed(logs(a), logs(b), *bounds)
    return {"up": "faster", "down": "slower"}.get(found, found), None


def _one_seed_margin(a: float, b: float, examples: int) -> float:
    """Return the change in accuracy at which the two binomial intervals are SEED_ALLOWANCE apart."""
    lower, higher = sorted((a, b))
    (_, top), (bottom, _) = wilson_interval(lower, examples), wilson_interval(higher, examples)
    return (top - lower) + (higher - bottom) + SEED_ALLOWANCE


def _quality(scoring: ScoreKind, a: Sequence[float], b: Sequence[float], threshold: float) -> QualityChange:
    change = difference(a, b)
    margin = 0.0 if change.low is None and change.value == 0 else change.margin  # equal scores need no interval
    if margin is None and scoring.metric == "accuracy":
        margin = _one_seed_margin(a[0], b[0], scoring.examples)
    verdict = quality_verdict(scoring.metric, a, b, threshold, margin)
    return QualityChange(scoring, mean(a), mean(b), change, verdict)


def _caveats(name: str, side: Variant) -> list[str]:
    runs, found = side.runs, []
    if left_out := [run for run in runs if run.status != "ok"]:
        last = left_out[-1]
        reason = f"{last.status}: {last.error.message}" if last.error else f"is {last.status}."
        found.append(f"{name}: {len(left_out)} of {len(runs)} runs left out; {last.id} {reason}")
    if unlike := mixed([run for run in runs if run.status == "ok"]):
        listed = "; ".join(f"{trait} ({first_few(values)})" for trait, values in unlike.items())
        found.append(f"{name} pools runs that differ in {listed}.")
    return found


def _notes(a: Variant, b: Variant, obstacle: str | None) -> Iterator[str]:
    for name, side in (("A", a), ("B", b)):
        yield from (f"{name} warned: {text}" for text in warnings_of(run for run in side.runs if run.status == "ok"))
    if (a.runs[0].mode == "eval") != (b.runs[0].mode == "eval"):
        yield "One side is an eval run, whose throughput is of inference, not of training."
    if obstacle:
        yield f"Quality is not compared: {obstacle}."


def _comparable_scores(a: Variant, b: Variant) -> tuple[list[ScoreKind], str | None]:
    """Return the scores that both sides have and that measure the same thing, or else why there are none."""
    in_a, in_b = quality_figures(a.runs), quality_figures(b.runs)
    if not (shared := [scoring for scoring in in_a if scoring in in_b]):
        scored = ["; ".join(map(str, side)) or "no score" for side in (in_a, in_b)]
        return [], f"A has {scored[0]}, B has {scored[1]}" if in_a or in_b else None
    if a.key.workload.fingerprint != b.key.workload.fingerprint or a.runs[0].data.name != b.runs[0].data.name:
        return [], "the two sides were scored on different data"
    if len({(job.loss, job.tokenizer, job.sequence_length) for job in (a.key.workload, b.key.workload)}) > 1:
        shared = [scoring for scoring in shared if scoring.metric != "loss"]
    return shared, None if shared else "the losses differ in their function, tokenizer or sequence length"


def compare(a: Variant, b: Variant, thresholds: Thresholds, paired: PairedAucs | None = None) -> Comparison:
    """Compare B's throughput and quality with A's.

    A sample is a group if either side has several, because repeats share their day's conditions. Otherwise it is a run.
    """
    groups = [sum(any(run.status == "ok" for run in night.runs) for night in side.nights) for side in (a, b)]
    unit: Unit = "group" if max(groups) > 1 else "process"
    a_rates, b_rates = (samples(side.nights, by_group=unit == "group") for side in (a, b))
    measured = bool(a_rates and b_rates)
    longer = b.sequence_length / a.sequence_length if a.sequence_length and b.sequence_length else 1
    b_scaled = [rate * longer for rate in b_rates]  # scaled to A's sequence length, which compares tokens/s
    unmeasured = "no-rate" if all(groups) else "failed"
    verdict, repeats = _speed(a_rates, b_scaled, thresholds.rate) if measured else (unmeasured, None)
    scorings, obstacle = _comparable_scores(a, b)
    in_a, in_b = quality_by_seed(a.runs), quality_by_seed(b.runs)
    change = ratio(a_rates, b_scaled) if measured else None
    changes, caveats = differences(a.runs, b.runs), _caveats("A", a) + _caveats("B", b)
    return Comparison(
        a=a,
        b=b,
        unit=unit,
        a_rate=estimate(a_rates) if a_rates else None,
        b_rate=estimate(b_rates) if b_rates else None,
        ratio=change,
        verdict=verdict,
        repeats_needed=repeats,
        quality=[_quality(scoring, in_a[scoring], in_b[scoring], thresholds.quality) for scoring in scorings],
        differences=changes,
        notes=[*caveats, *_notes(a, b, None if paired else obstacle)],
        caveats=caveats,
        cause=likely_cause(changes) if change and abs(change.value - 1) > thresholds.rate else None,
        paired=paired,
    )
