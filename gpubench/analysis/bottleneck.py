"""Split a training step's time into compute, input and communication, and name the bottleneck."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any, Literal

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
# Five rounds all fall on one given side of the median 1 time in 32, so their range meets that confidence.
UNANIMOUS_ROUNDS = 5


@dataclass(frozen=True, kw_only=True)
class Measurements:
    """A step timed with parts of it left out. Each list holds seconds per step, for each of several rounds."""

    input_alone: Sequence[float]  # making one global batch
    compute_alone: Sequence[float]  # every replica on a fixed batch; includes the all-reduce
    together: Sequence[float]
    one_replica: Sequence[float] | None = None  # compute alone, at the same per-replica batch
    ranks: Sequence[RankWork] = ()  # together, where the engine times them
    ranks_without_input: Sequence[RankWork] = ()
    global_batch: int
    replicas: int = 1
    device_kind: Literal["cpu", "gpu"] = "cpu"
    shared_cpu: bool = False  # the replicas run on the same cores
    input_cpu_seconds: float | None = None  # of the process, per step, with input alone
    cores: int | None = None
    flops_per_example: float | None = None  # training: forward and backward
    forward_multiply_adds: float | None = None
    ceiling_flops_per_second: float | None = None  # a matrix multiply on one device
    operation_seconds: Mapping[str, float] = field(default_factory=dict)  # in a traced step of compute alone, by name
    config: Mapping[str, Any] = field(default_factory=dict)
    facts: JobFacts = field(default_factory=JobFacts)

    @property
    def per_replica(self) -> int:
        return self.global_batch // self.replicas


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


def diagnose(measurements: Measurements) -> Diagnosis:
    rates = _rates(measurements)
    step = _step(measurements)
    verdict, reason = _verdict(step, measurements)
    cpu_seconds = measurements.input_cpu_seconds
    busy_cores = None if cpu_seconds is None else cpu_seconds / rates["input_alone"].step_seconds
    operations = shares(measurements.operation_seconds) if verdict == "compute-bound" else []
    slow = slowest(measurements.ranks)
    return Diagnosis(
        verdict=verdict,
        reason=reason,
        max_gain=_max_gain(verdict, step, rates["input_alone"].step_seconds),
        suggestions=list(_suggestions(verdict, measurements, busy_cores, operations)),
        step=step,
        rates=rates,
        flops=_flops(measurements, rates),
        operations=operations or None,
        ranks=list(measurements.ranks),
        slowest_rank=slow[0].rank if slow else None,
        input_busy_cores=busy_cores,
        device_kind=measurements.device_kind,
        replicas=measurements.replicas,
        batch=Batch(per_replica=measurements.per_replica, global_=measurements.global_batch),
        warnings=list(_warnings(verdict, step, measurements, busy_cores)),
        config=dict(measurements.config),
    )


def _rates(measured: Measurements) -> dict[str, Rate]:
    rates = {}
    for name in ("input_alone", "compute_alone", "together", "one_replica"):
        if rounds := getattr(measured, name):
            examples = measured.per_replica if name == "one_replica" else measured.global_batch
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
    turns = measured.replicas if measured.shared_cpu else 1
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

    known = measured.replicas == 1 or bool(measured.one_replica)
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
    low, high = fmean(shares) - margin, fmean(shares) + margin
    if len(shares) >= UNANIMOUS_ROUNDS:
        return max(low, min(shares)), min(high, max(shares))
    return low, high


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


def _max_gain(verdict: Verdict, step: Step, input_seconds: float) -> float | None:
    """Return the speed-up from removing the bottleneck entirely. Compute cannot be removed, so it has none."""
    if verdict == "input-bound":
        return step.seconds / (step.seconds - step.input_wait.seconds)
    if verdict == "communication-bound" and step.communication:
        # However fast the links get, a step cannot outrun its input.
        return max(step.seconds / max(step.seconds - step.communication.seconds, input_seconds), 1.0)
    return None


def _suggestions(
    verdict: Verdict, measured: Measurements, busy_cores: float | None, operations: list[Share]
) -> Iterator[Suggestion]:
    if verdict == "input-bound":
        yield from advice.for_input(measured.config, measured.facts, measured.cores, busy_cores)
    elif verdict == "communication-bound":
        yield from advice.for_communication(
            measured.config, measured.per_replica, measured.replicas, measured.shared_cpu
        )
    elif verdict == "compute-bound":
        on_gpu = measured.device_kind == "gpu"
        yield from advice.for_compute(measured.config, measured.facts, measured.per_replica, on_gpu, operations)
    elif seconds := measured.config.get("seconds"):
        # A round has at least two steps, so a slow model was already measured for longer than was asked.
        seconds = max(seconds, round(2 * sum(measured.together)))
        yield Suggestion(f"--seconds {3 * seconds:g}", "Longer measurements are steadier.")


def _flops(measured: Measurements, rates: Mapping[str, Rate]) -> Flops:
    per_example, one_device = measured.flops_per_example, measured.ceiling_flops_per_second
    achieved = per_example * rates["together"].examples_per_second if per_example else None
    alone = per_example * rates["compute_alone"].examples_per_second if per_example else None
    ceiling = one_device * (1 if measured.shared_cpu else measured.replicas) if one_device else None
    return Flops(
        per_example=per_example,
        forward_multiply_adds=measured.forward_multiply_adds,
        achieved_per_second=achieved,
        compute_alone_per_second=alone,
        ceiling_per_second=ceiling,
        share_of_ceiling=achieved / ceiling if achieved and ceiling else None,
    )


def _warnings(verdict: Verdict, step: Step, measured: Measurements, busy: float | None) -> Iterator[Notice]:
    if notice := slow_rank_notice(measured.ranks):
        yield notice
    if measured.shared_cpu and measured.replicas > 1:
        yield Notice(
            "shared-cpu",
            f"The {measured.replicas} replicas share one CPU. Taking turns on its cores counts as compute, "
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
    elif busy is not None and busy < 0.5 and not measured.config.get("input_delay"):
        yield Notice(
            "input-idle",
            f"Alone, the input kept only {busy:.2f} cores busy, so it waits for storage, or for cores that other "
            "work holds. If the machine is quiet, put the data and the cache on a local disk.",
        )
    elif busy is not None and measured.cores and busy >= 0.8 * measured.cores:
        yield Notice(
            "input-cpu-limited",
            f"Alone, the input kept {busy:.1f} of {measured.cores} cores busy: more threads cannot help.",
        )
