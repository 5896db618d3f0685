"""Compare two sets of runs: whether B is faster or slower than A, with a confidence interval."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gpubench.analysis.alignment import Variant
from gpubench.analysis.history.differences import differences, likely_cause, mixed
from gpubench.analysis.history.quality_figure import ScoreKind, quality_by_seed, quality_figures, quality_verdict
from gpubench.analysis.history.series import samples, warnings_of
from gpubench.analysis.rates import (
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

MOST_REPEATS = 1000  # as many as --repeats allows
# How far two seeds of one recipe are taken to differ in accuracy, when one seed a side cannot show it. Trained models
# differ by a point or two.
SEED_ALLOWANCE = 0.05
FIRST_REPEATS = 3  # suggested while the noise is unknown: two give an interval too wide to use


class QualityChange:
    """The change in one score, from the value that each seed of A and of B gave."""

    def __init__(self, scoring: ScoreKind, a: Sequence[float], b: Sequence[float], threshold: float) -> None:
        self.scoring, self.a, self.b = scoring, mean(a), mean(b)
        self.change = change = difference(a, b)
        margin = 0.0 if change.low is None and change.value == 0 else change.margin  # equal scores need no interval
        if margin is None and scoring.metric == "accuracy":
            margin = _one_seed_margin(a[0], b[0], scoring.examples)
        self.verdict = quality_verdict(scoring.metric, a, b, threshold, margin)


@dataclass(frozen=True)
class PairedAucs:
    """The paired test of the AUCs, on the examples that both sides scored."""

    examples: int
    groups: int | None  # patients, if the data set has them
    a_runs: list[str]
    b_runs: list[str]
    mean: AucChange
    classes: dict[str, AucChange]


class Comparison:
    """B's throughput and quality against A's.

    A sample (`unit`) is a group if either side has several, because repeats share their day's conditions.
    """

    def __init__(self, a: Variant, b: Variant, thresholds: Thresholds, paired: PairedAucs | None = None) -> None:
        self.a, self.b, self.paired = a, b, paired
        groups = [len({run.group for run in side.runs if run.status == "ok"}) for side in (a, b)]
        self.unit = "group" if max(groups) > 1 else "process"
        a_rates, b_rates = (samples(side.nights, by_group=self.unit == "group") for side in (a, b))
        self.a_rate, self.b_rate = (estimate(rates) if rates else None for rates in (a_rates, b_rates))
        if a.sequence_length and b.sequence_length:  # two language runs are compared by their tokens
            b_rates = [rate * (b.sequence_length / a.sequence_length) for rate in b_rates]
        self.ratio = ratio(a_rates, b_rates) if a_rates and b_rates else None
        unmeasured = "no-rate" if all(groups) else "failed", None
        self.verdict, self.repeats_needed = _speed(a_rates, b_rates, thresholds.rate) if self.ratio else unmeasured

        scorings, obstacle = _comparable_scores(a, b)
        in_a, in_b = quality_by_seed(a.runs), quality_by_seed(b.runs)
        self.quality = [QualityChange(kind, in_a[kind], in_b[kind], thresholds.quality) for kind in scorings]

        self.differences = differences(a.runs, b.runs)
        moved = self.ratio and abs(self.ratio.value - 1) > thresholds.rate
        self.cause = likely_cause(self.differences) if moved else None
        self.caveats = [*_caveats("A", a), *_caveats("B", b)]
        self.notes = [*self.caveats, *_notes(a, b, None if paired else obstacle)]


def _speed(a_rates: Sequence[float], b_rates: Sequence[float], threshold: float) -> tuple[str, int | None]:
    """Return the verdict on the rates and, if it is inconclusive, the fewest samples a side that would settle it.

    That count assumes the observed ratio and noise. It is None if MOST_REPEATS would not do.
    """
    a, b, bounds = logs(a_rates), logs(b_rates), (math.log1p(-threshold), math.log1p(threshold))
    gap = difference(a, b)
    found = direction(gap.value, gap.margin, *bounds)
    if found != "inconclusive":
        return {"up": "faster", "down": "slower"}.get(found, found), None
    if not (known := [variance(side) for side in (a, b) if len(side) > 1]):
        return found, FIRST_REPEATS
    for count in range(max(min(len(a), len(b)) + 1, FIRST_REPEATS), MOST_REPEATS + 1):
        margin = welch_margin(known[0], max(count, len(a)), known[-1], max(count, len(b)))
        if direction(gap.value, margin, *bounds) != "inconclusive":
            return found, count
    return found, None


def _one_seed_margin(a: float, b: float, examples: int) -> float:
    """Return the change in accuracy at which the two binomial intervals are SEED_ALLOWANCE apart."""
    lower, higher = sorted((a, b))
    (_, top), (bottom, _) = wilson_interval(lower, examples), wilson_interval(higher, examples)
    return (top - lower) + (higher - bottom) + SEED_ALLOWANCE


def _caveats(name: str, side: Variant) -> Iterator[str]:
    """Say what was left out of a side, and what it pools."""
    if left_out := [run for run in side.runs if run.status != "ok"]:
        last = left_out[-1]
        reason = f"{last.status}: {last.error.message}" if last.error else f"is {last.status}."
        yield f"{name}: {len(left_out)} of {len(side.runs)} runs left out; {last.id} {reason}"
    if unlike := mixed(side.runs):
        listed = "; ".join(f"{trait} ({first_few(values)})" for trait, values in unlike.items())
        yield f"{name} pools runs that differ in {listed}."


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
