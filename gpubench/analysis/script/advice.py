"""Name what limits a script's steps, and suggest changes, each with the most that it could gain."""

from collections.abc import Iterator

from gpubench.analysis.bottleneck import BOUND_SHARE
from gpubench.analysis.hardware.cards import rated_flops
from gpubench.analysis.script.messages import Facts
from gpubench.analysis.script.parts import own_python_share
from gpubench.analysis.script.totals import WatchedProcess
from gpubench.analysis.slow_rank import LEAST_STEPS
from gpubench.result import Result
from gpubench.script_result import PASSES, Change, Script, Shares, Verdict

WORTH_SHARE = 0.1  # of a step; a smaller part is not worth a change
LINE_SHARE = 0.05
_WAITING_SHARE = 0.5  # a loader with less CPU time than this, for each second of work, is waiting for something
_SATURATED_PERCENT = 85
_IDLE_GPU = 0.7
_LOOP_PARTS = ("input", "backward", "optimizer", "compute")


def _compute_share(shares: Shares) -> float:
    return sum(shares.get(part, 0) for part in (*PASSES, "compute"))


def verdict_of(shares: Shares, steps: int, gpu_busy: float | None) -> tuple[Verdict, str]:
    """Return the verdict and its reason. `gpu_busy` is the share of the time in which the GPUs ran kernels."""
    if steps < LEAST_STEPS:
        return "inconclusive", f"Fewer than {LEAST_STEPS} steps were timed."
    # The script's own lines may launch kernels too, as in augmentation. Those make no GPU wait for the host.
    idle = 1.0 if gpu_busy is None else 1 - gpu_busy
    host = shares["other"] + shares["checkpoint"]
    suspects: list[tuple[float, Verdict, str]] = [
        (min(shares["input"], idle), "input-bound", "Waiting for input"),
        (min(host, idle), "host-bound", "The script's own Python"),
        (shares["communication"], "communication-bound", "Communication"),
    ]
    share, verdict, name = max(suspects)
    if share >= BOUND_SHARE:
        return verdict, f"{name} takes {share:.0%} of a step."
    if gpu_busy is not None and max(shares["input"], host) >= BOUND_SHARE:
        return "compute-bound", f"The GPU is busy for {gpu_busy:.0%} of the time."
    evaluation = f", and evaluation {shares['evaluation']:.0%}" if shares["evaluation"] >= 0.005 else ""
    return "compute-bound", f"Compute takes {_compute_share(shares):.0%} of a step{evaluation}."


def suggestions(
    result: Result, script: Script, process: WatchedProcess, gpu_busy: float | None, lag: float | None
) -> list[Change]:
    """Return what to try, the largest possible gain first.

    `process` is the rank that sets the pace, and `lag` the share of a step that the other ranks wait for it.
    """
    found = list(_for_host(script, process))
    if (share := script.shares["input"]) >= WORTH_SHARE:
        code, reason = _for_input(script, process, result)
        where = next((f" Its costliest line is {line.place}." for line in script.lines if line.part == "input"), "")
        found.insert(0, _change(code, reason + where, share))
    if result.devices and result.devices.kind == "gpu":
        found += _for_gpu(script, process.facts, result.devices.name, gpu_busy)
    if lag:
        reason = f"The other ranks wait for rank {process.facts.rank}. See its lines, its data and its device."
        found.append(_change("slow-rank", reason, lag))
    elif (share := script.shares["communication"]) >= WORTH_SHARE:
        reason = "Sum gradients less often: use a larger batch, or accumulate under no_sync()."
        found.append(_change("communicate-less", reason, share))
    return sorted(found, key=lambda change: -(change.max_gain or 1))


def _change(code: str, reason: str, share: float | None) -> Change:
    """Return a change that could at best remove this share of a step."""
    return Change(code=code, reason=reason, max_gain=None if share is None or share >= 1 else 1 / (1 - share))


def _for_input(script: Script, process: WatchedProcess, result: Result) -> tuple[str, str]:
    """Return the code and the reason of the change that suits a loop which waits for its batches."""
    workers, cores = process.facts.loader_workers, max(1, (result.machine.cores or 1) // len(script.ranks))
    if workers is None:
        how = "Use parallel calls and prefetching" if process.facts.keras else "Make them in a DataLoader's workers"
        return "prefetch", f"The loop waits while its batches are made. {how}."
    if workers == 0:
        reason = f"The DataLoader makes batches between steps. Give it workers: num_workers={min(cores, 8)}."
        return "loader-workers", reason
    if process.batch_seconds / workers < script.shares["input"] * process.timed.seconds / 2:
        return "loader-start", "The loader's workers are mostly idle. If epochs are short, try persistent_workers=True."
    saturated = (result.resources.host_cpu_percent or 0) >= _SATURATED_PERCENT
    if process.batch_cpu_seconds < _WAITING_SHARE * process.batch_seconds and not saturated:
        return "loader-waits", "The loader's workers wait, as for storage. Raise num_workers, or use a local disk."
    if workers < cores and not saturated:
        return "loader-workers", f"The loader's workers are busy. Raise num_workers from {workers} to {cores}."
    return "loader-cores", "The loader's workers keep the cores busy. Make each example cheaper, or get more cores."


def _for_host(script: Script, process: WatchedProcess) -> Iterator[Change]:
    for line in script.lines:
        place = line.file, line.line, line.function
        if (share := own_python_share(process, place)) >= LINE_SHARE and not line.waits_for_gpu:
            what, fix = line.place, "If it logs or measures, run it less often."
            if any(hooked in _LOOP_PARTS and at == place for hooked, _, at in process.samples):  # such as `fit`
                what, fix = f"The library's own Python under {what}", "Log less often, or use a larger batch."
            yield _change("less-often", f"{what} takes {share:.0%} of a step. {fix}", share)
    for part, verb in (("evaluation", "Evaluate"), ("checkpoint", "Save")):
        if (share := script.shares[part]) >= WORTH_SHARE:
            yield _change(f"{part}-less-often", f"{verb} less often: it takes {share:.0%} of the time.", share)


def _for_gpu(script: Script, facts: Facts, card: str, gpu_busy: float | None) -> Iterator[Change]:
    compute = _compute_share(script.shares)
    # Without a wait the host would run ahead, which can fill only the time in which the GPU is idle.
    idle = script.shares["input"] + script.shares["other"] if gpu_busy is None else 1 - gpu_busy
    if waits := [line.place for line in script.lines if line.waits_for_gpu]:
        reason = (
            f"Each step waits for the GPU at {', '.join(waits)}. Read values such as the loss every so many steps, "
            "and copy batches from pinned memory with non_blocking=True."
        )
        yield _change("gpu-waits", reason, idle)
    if facts.loader_unpinned and idle >= LINE_SHARE:
        yield _change("pin-memory", "Give the DataLoader pin_memory=True, so that copies overlap with compute.", idle)
    now, half = rated_flops(card, "fp32", tf32=facts.tf32), rated_flops(card, "fp16")
    if facts.precision == "fp32" and compute >= WORTH_SHARE and now and half and half > now:
        how = 'keras.mixed_precision.set_global_policy("mixed_float16")' if facts.keras else "torch.autocast"
        reason = f"The model computes in fp32. Half precision uses the tensor cores: see {how}."
        yield _change("half-precision", reason, compute * (1 - now / half))
    if gpu_busy is not None and gpu_busy < _IDLE_GPU and compute >= 1 - WORTH_SHARE * 2:
        reason = "The GPU idles between small kernels. Try a larger batch, or compile the model."
        yield _change("larger-batch", reason, idle)
