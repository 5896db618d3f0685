"""Split a training step's time into compute, input and communication, and name the bottleneck."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean, stdev
from typing import Any

from msgspec import Struct

from gpubench.analysis import advice
from gpubench.analysis.advice import JobFacts, Suggestion
from gpubench.analysis.operation_shares import Share, shares
from gpubench.analysis.rates import t_quantile
from gpubench.analysis.slow_rank import slow_rank_notice, slowest
from gpubench.result import Batch, Notice, RankWork
from gpubench.script_result import Verdict

# Waiting or communication is the bottleneck from this share of the step on: removing it would gain 1.25x.
BOUND_SHARE = 0.20
# One-sided: a share is tested for being above BOUND_SHARE, or for being below it.
CONFIDENCE = 0.95


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """A step timed with parts of it left out. Each list holds seconds per step, for each of several rounds."""

    job: JobFacts
    input_alone: Sequence[float]  # making one global batch
    compute_alone: Sequence[float]  # every replica on a fixed batch; includes the all-reduce
    together: Sequence[float]
    one_replica: Sequence[float] | None = None  # compute alone, at the same per-replica batch
    ranks: Sequence[RankWork] = ()  # together, where the engine times them
    ranks_without_input: Sequence[RankWork] = ()
    input_cpu_seconds: float  # of the process, per step, with input alone
    flops_per_example: float | None = None  # training: forward and backward
    forward_multiply_adds: float | None = None
    ceiling_flops_per_second: float | None = None  # a matrix multiply on one device
    operation_seconds: Mapping[str, float] = field(default_factory=dict)  # in a traced step of compute alone, by name


class Rate(Struct, frozen=True, kw_only=True):
    examples_per_second: float
    step_seconds: float
    rounds: list[float]  # seconds per step in each


class Part(Struct, frozen=True, kw_only=True):
    """One part of a step. The bounds on its share come from rounds in one process."""

    seconds: float
    share: float
    share_low: float
    share_high: float


class Step(Struct, frozen=True, kw_only=True):
    """A step's time and its parts, which add up to `seconds`."""

    seconds: float
    compute: Part
    input_wait: Part
    communication: Part | None  # None where several replicas ran but one alone could not


class Flops(Struct, frozen=True, kw_only=True):
    per_example: float | None
    forward_multiply_adds: float | None
    achieved_per_second: float | None  # by the real step, over all devices
    compute_alone_per_second: float | None
    ceiling_per_second: float | None  # over all devices
    share_of_ceiling: float | None


class Diagnosis(Struct, frozen=True, kw_only=True):
    format: int = 1
    verdict: Verdict  # never `host-bound`, which is for a script's own Python
    reason: str
    max_gain: float | None  # the rate with free input or communication, if that is the limit, over the rate now
    suggestions: list[Suggestion]
    step: Step
    rates: dict[str, Rate]  # input_alone, compute_alone, together, and one_replica if measured
    flops: Flops
    operations: list[Share] | None = None  # where a compute-bound step's time goes
    ranks: list[RankWork] = []
    slowest_rank: int | None = None  # the one that holds the others back, if any
    input_busy_cores: float | None
    device_kind: str
    replicas: int
    batch: Batch
    warnings: list[Notice]
    config: dict[str, Any]


def diagnose(measured: Measurements) -> Diagnosis:
    job, rates, step = measured.job, _rates(measured), _step(measured)
    verdict, reason = _verdict(step, measured)
    input_seconds = rates["input_alone"].step_seconds
    busy_cores = measured.input_cpu_seconds / input_seconds
    max_gain, operations = None, []  # compute cannot be removed, so it has no gain
    if verdict == "input-bound":
        max_gain = step.seconds / (step.seconds - step.input_wait.seconds)
        suggestions = list(advice.for_input(job, busy_cores))
    elif verdict == "communication-bound" and step.communication:
        # However fast the links get, a step cannot outrun its input.
        max_gain = max(step.seconds / max(step.seconds - step.communication.seconds, input_seconds), 1.0)
        suggestions = list(advice.for_communication(job))
    elif verdict == "compute-bound":
        operations = shares(measured.operation_seconds)
        suggestions = list(advice.for_compute(job, operations))
    else:  # a round has at least two steps, so a slow model was already measured for longer than was asked
        seconds = max(job.config.seconds or 1, round(2 * sum(measured.together)))
        suggestions = [Suggestion(f"--seconds {3 * seconds:g}", "Longer measurements are steadier.")]
    slow = slowest(measured.ranks)
    return Diagnosis(
        verdict=verdict,
        reason=reason,
        max_gain=max_gain,
        suggestions=suggestions,
        step=step,
        rates=rates,
        flops=_flops(measured, rates),
        operations=operations or None,
        ranks=list(measured.ranks),
        slowest_rank=slow[0].rank if slow else None,
        input_busy_cores=busy_cores,
        device_kind=job.devices.kind,
        replicas=job.devices.replicas,
        batch=job.batch,
        warnings=list(_warnings(verdict, step, measured, busy_cores)),
        config=asdict(job.config),
    )


def _rates(measured: Measurements) -> dict[str, Rate]:
    rates, batch = {}, measured.job.batch
    for name in ("input_alone", "compute_alone", "together", "one_replica"):
        if rounds := getattr(measured, name):
            examples = batch.per_replica if name == "one_replica" else batch.global_
            seconds = fmean(rounds)
            rates[name] = Rate(examples_per_second=examples / seconds, step_seconds=seconds, rounds=list(rounds))
    return rates


def _without_communication(measured: Measurements) -> Sequence[float]:
    """Return each round's step time without the all-reduce.

    N replicas on the same cores do N times the arithmetic with no more hardware, so only time beyond N single-replica
    steps counts as communication. A rank that holds the others back sets the pace: the wait for it is its compute.
    """
    if not measured.one_replica:
        return measured.compute_alone
    turns = measured.job.devices.replicas if measured.job.shared_cpu else 1
    slow = slowest(measured.ranks_without_input)
    share = slow[0].work_seconds / slow[0].step_seconds if slow else 0.0
    return [
        max(one * turns, fed * share) for one, fed in zip(measured.one_replica, measured.compute_alone, strict=True)
    ]


def _step(measured: Measurements) -> Step:
    together, fed = measured.together, measured.compute_alone
    pure = _without_communication(measured)
    # Noise can make a partial step seem slower than the whole. Clamp, so that no part is negative.
    whole = fmean(together)
    fed_seconds = min(fmean(fed), whole)
    compute_seconds = min(fmean(pure), fed_seconds)

    def part(seconds: float, rounds: Iterable[float]) -> Part:
        low, high = _share_bounds(rounds, together)
        share = seconds / whole
        low, high = min(max(low, 0.0), share), max(min(high, 1.0), share)
        return Part(seconds=seconds, share=share, share_low=low, share_high=high)

    known = measured.job.devices.replicas == 1 or bool(measured.one_replica)
    return Step(
        seconds=whole,
        compute=part(compute_seconds, map(min, pure, fed)),
        input_wait=part(whole - fed_seconds, map(operator.sub, together, fed)),
        communication=part(fed_seconds - compute_seconds, map(operator.sub, fed, pure)) if known else None,
    )


def _share_bounds(part: Iterable[float], whole: Sequence[float]) -> tuple[float, float]:
    """Return confidence bounds on a part's share. Shares are per round, so drift between rounds cancels."""
    shares = [a / b for a, b in zip(part, whole, strict=True)]
    margin = t_quantile(CONFIDENCE, len(shares) - 1) * stdev(shares) / math.sqrt(len(shares))
    # Five rounds, the fewest, all fall on one given side of the median 1 time in 32: their range has that confidence.
    return max(fmean(shares) - margin, min(shares)), min(fmean(shares) + margin, max(shares))


def _verdict(step: Step, measured: Measurements) -> tuple[Verdict, str]:
    if fmean(measured.compute_alone) * (1 - BOUND_SHARE) > step.seconds:
        return "inconclusive", "Compute alone took longer than compute with input, so something disturbed it."
    suspects: list[tuple[Verdict, str, Part]] = [("input-bound", "Waiting for input", step.input_wait)]
    if step.communication:
        suspects.append(("communication-bound", "Communication", step.communication))
    suspects.sort(key=lambda suspect: -suspect[2].share)
    for verdict, name, part in suspects:
        if part.share_low >= BOUND_SHARE:
            return verdict, f"{name} takes {part.share:.0%} of a step."
    for _, name, part in suspects:
        if part.share_high >= BOUND_SHARE:
            return "inconclusive", (
                f"{name} takes between {part.share_low:.0%} and {part.share_high:.0%} of a step, "
                f"and the line is at {BOUND_SHARE:.0%}."
            )
    if step.communication is None:
        return "inconclusive", "Input is not the limit, but compute and communication were not told apart."
    return "compute-bound", f"Compute takes {step.compute.share:.0%} of a step."


def _flops(measured: Measurements, rates: Mapping[str, Rate]) -> Flops:
    per_example, one_device = measured.flops_per_example, measured.ceiling_flops_per_second
    achieved = per_example * rates["together"].examples_per_second if per_example else None
    alone = per_example * rates["compute_alone"].examples_per_second if per_example else None
    ceiling = one_device * (1 if measured.job.shared_cpu else measured.job.devices.replicas) if one_device else None
    return Flops(
        per_example=per_example,
        forward_multiply_adds=measured.forward_multiply_adds,
        achieved_per_second=achieved,
        compute_alone_per_second=alone,
        ceiling_per_second=ceiling,
        share_of_ceiling=achieved / ceiling if achieved and ceiling else None,
    )


def _warnings(verdict: Verdict, step: Step, measured: Measurements, busy: float) -> Iterator[Notice]:
    job = measured.job
    if notice := slow_rank_notice(measured.ranks):
        yield notice
    if job.shared_cpu:
        yield Notice(
            "shared-cpu",
            f"The {job.devices.replicas} replicas share one CPU. Taking turns on its cores counts as compute, "
            "and only time beyond that as communication, which may therefore be understated.",
        )
    if step.communication is None:
        yield Notice("no-one-replica", "One replica was not measured alone, so compute includes communication.")
    if verdict != "input-bound":
        return
    if fmean(measured.input_alone) < step.input_wait.seconds / 2:
        yield Notice(
            "input-hand-over",
            "Making a batch takes under half of the wait. The rest goes on handing it to the devices, "
            "or on sharing cores with the training step.",
        )
    elif busy < 0.5 and not job.config.input_delay:
        yield Notice(
            "input-idle",
            f"Alone, the input kept only {busy:.2f} cores busy, so it waits for storage, or for cores that other "
            "work holds. If the machine is quiet, put the data and the cache on a local disk.",
        )
    elif busy >= 0.8 * job.cores:
        yield Notice("input-cpu-limited", f"The input fills {busy:.1f} of {job.cores} cores: more threads cannot help.")
