"""Join the ranks of a watched job into its throughput and its diagnosis."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from msgspec import structs

from gpubench.analysis.hardware.cards import rated_flops
from gpubench.analysis.script import advice
from gpubench.analysis.script.parts import lines_of, shares_of, start_up_lines, work_of
from gpubench.analysis.script.totals import WatchedProcess
from gpubench.analysis.slow_rank import slowest
from gpubench.analysis.throughput import rate_notices, throughput
from gpubench.result import Batch, Devices, Notice, Result
from gpubench.script_result import Period, Rank, Script

_SAME_FLOPS = 0.01
_SHORT_STEP_SECONDS = 0.002  # watching takes about 0.1 ms of each step


def ranks_of(processes: Sequence[WatchedProcess]) -> list[WatchedProcess]:
    """Return the processes that trained, in rank order. Of several with one rank, it is the one timed longest."""
    trained = sorted((each for each in processes if each.steps), key=lambda each: (each.timed.seconds, each.steps))
    by_rank = {process.facts.rank: process for process in trained}
    return [by_rank[rank] for rank in sorted(by_rank)]


def diagnosed(result: Result, processes: Sequence[WatchedProcess]) -> Result:
    """Return a script's result, which has its devices and resources, with all that its steps show."""
    script, ranks = result.script, ranks_of(processes)
    assert script is not None
    warnings = [*result.warnings, *_notices(processes, ranks)]
    result = structs.replace(result, steps=ranks[0].steps if ranks else 0, warnings=warnings)
    if not ranks or not all(rank.timed.steps for rank in ranks):
        busiest = max(processes, key=lambda each: each.start_up_seconds_in_users_lines, default=None)
        lines = start_up_lines(busiest.facts.start_up_samples if busiest else [])
        return structs.replace(result, script=structs.replace(script, lines=lines, reason="No step was timed."))
    result, unavailable = _with_throughput(result, ranks)
    return structs.replace(result, script=_diagnosis(structs.replace(script, unavailable=unavailable), result, ranks))


def _notices(processes: Sequence[WatchedProcess], ranks: list[WatchedProcess]) -> Iterator[Notice]:
    for fault in {process.facts.fault for process in processes if process.facts.fault}:
        yield Notice("watcher-stopped", f"The script ran on unwatched after this: {fault}.")
    if not ranks:
        why = (
            "Steps are found in PyTorch loops and in Keras' fit. If the script needs long to begin, raise --seconds."
            if processes
            else "No Python process could be watched: that needs Python 3.9, without -I, -E or -S, outside a container."
        )
        yield Notice("no-steps", f"The command took no training step that could be seen. {why}")
    elif not all(rank.timed.steps for rank in ranks):
        yield Notice("short-run", "All steps were warm-up or compiled. Run for longer, or lower --warmup-steps.")
    elif ranks[0].timed.step_seconds < _SHORT_STEP_SECONDS:
        yield Notice("short-steps", "Steps are so short that watching slows them, and counts as the script's Python.")
    if len(ranks) < sum(bool(process.steps) for process in processes):
        yield Notice("several-jobs", "Several separate processes trained. The figures are those of the longest.")


def _per_step(ranks: list[WatchedProcess], count: str) -> float:
    return sum(getattr(rank.timed, count) / rank.timed.steps for rank in ranks)


def _with_throughput(result: Result, ranks: list[WatchedProcess]) -> tuple[Result, dict[str, str]]:
    """Add the rates over all ranks, by the first rank's clock, as they keep in step. Also say why any is unknown."""
    first, paused = ranks[0], ranks[0].left_out["pause"]
    why = next(filter(None, (rank.uncounted for rank in ranks)), "")
    if len(ranks) < first.facts.ranks:
        why = f"only {len(ranks)} of the job's {first.facts.ranks} ranks ran on this host"
    examples = _per_step(ranks, "examples")
    scale = 0 if why else examples / _per_step([first], "examples")
    blocks = [totals.block(scale) for totals in first.blocks]
    times = structs.replace(result.time, train_seconds=first.timed.seconds, paused_seconds=paused or None)
    result = structs.replace(result, blocks=blocks, time=times)
    if (rate := throughput(blocks)) is None:
        notice = Notice("examples-unknown", f"There is no throughput, only a step's time: {why}.")
        return structs.replace(result, warnings=[*result.warnings, notice]), {"examples_per_second": why}
    counts = _counts_per_example(ranks, result.devices)
    known = {name: count * rate.examples_per_second for name, count in counts.items() if not isinstance(count, str)}
    replicas = result.devices.replicas if result.devices else 1
    result = structs.replace(
        result,
        throughput=structs.replace(rate, **known),
        batch=Batch(per_replica=round(examples / replicas), global_=round(examples)),
        warnings=[*result.warnings, *rate_notices(blocks, paused)],
    )
    return result, {name: reason for name, reason in counts.items() if isinstance(reason, str)}


def _flops_per_example(process: WatchedProcess) -> float | str:
    """Return the count, or why there is none. The first step is passed over, as it may begin with an evaluation."""
    steps = process.counted[1:]
    if not steps:
        return "Keras' compiled step hides its operations" if process.facts.keras else "too few steps"
    if reason := next(filter(None, (step.flops_unknown or step.uncounted for step in steps)), None):
        return reason
    counts = [(step.flops or 0) / (step.examples or 1) for step in steps]
    shapes = process.shapes | {tuple(step.shape) for step in steps if step.shape is not None}
    if len(shapes) > 1 or max(counts) > (1 + _SAME_FLOPS) * min(counts):
        return "the work for an example differs from step to step"
    return counts[0] or "the model has no matrix products"


def _counts_per_example(ranks: list[WatchedProcess], devices: Devices | None) -> dict[str, float | str]:
    """Return tokens/s, FLOP/s and MFU at one example a second, or for each that is unknown the reason."""
    facts, flops = ranks[0].facts, _flops_per_example(ranks[0])
    tokens: float | str = "the model was not seen to take a matrix of token ids"
    if all(rank.has_tokens for rank in ranks):
        tokens = _per_step(ranks, "tokens") / _per_step(ranks, "examples")
    mfu: float | str = flops if isinstance(flops, str) else "no single peak is known for this device and precision"
    # cuDNN's convolutions take TF32 by default, whatever matrix products do, so fp32 has no one peak unless both do.
    has_peak = facts.precision in ("fp16", "bf16") or (facts.precision == "fp32" and facts.tf32)
    peak = rated_flops(devices.name, str(facts.precision), tf32=facts.tf32) if devices and has_peak else None
    if devices and peak and not isinstance(flops, str):
        mfu = flops / (peak * devices.replicas)
    return {"tokens_per_second": tokens, "flops_per_second": flops, "mfu": mfu}


def _diagnosis(script: Script, result: Result, ranks: list[WatchedProcess]) -> Script:
    """Add the parts of a step, the verdict and the advice: those of a rank that the others wait for, if any."""
    slow, lag = slowest([work_of(rank) for rank in ranks]) or (None, None)
    limiting = [rank for rank in ranks if not slow or rank.facts.rank == slow.rank]
    each = [shares_of(rank) for rank in limiting]
    shares = {part: fmean(found.get(part, 0) for found in each) for part in each[0]}
    busy = [gpu.utilization_percent / 100 for gpu in result.resources.gpus if gpu.utilization_percent is not None]
    gpu_busy = fmean(busy) if busy and len(ranks) == 1 else None  # a rank that waits for others looks busy too
    verdict, reason = advice.verdict_of(shares, min(rank.timed.steps for rank in ranks), gpu_busy)
    if verdict == "compute-bound" and ranks[0].facts.input_hidden and gpu_busy is None:
        reason += " That includes any wait for input, which steps_per_execution or a strategy hides."
    host = result.machine.host
    script = structs.replace(
        script,
        verdict=verdict,
        reason=f"Rank {slow.rank} holds the others back. {reason}" if slow else reason,
        step_seconds=ranks[0].timed.step_seconds,
        shares=shares,
        lines=lines_of(limiting),
        periods=[
            Period(seconds=block.seconds, steps=block.steps, shares=shares_of(limiting[0], block.parts))
            for block in limiting[0].blocks
        ],
        ranks=[
            Rank(rank=rank.facts.rank, host=host, step_seconds=rank.timed.step_seconds, shares=shares_of(rank))
            for rank in ranks
        ],
        slowest_rank=slow.rank if slow else None,
    )
    if verdict == "inconclusive":
        return script
    return structs.replace(script, suggestions=advice.suggestions(result, script, limiting[0], gpu_busy, lag))
