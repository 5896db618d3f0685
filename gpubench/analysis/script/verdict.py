"""Name what limits a script's steps, and the rank that holds the others back."""

from gpubench.analysis.bottleneck import BOUND_SHARE
from gpubench.analysis.script.parts import shares_of
from gpubench.analysis.script.totals import WatchedProcess
from gpubench.analysis.slow_rank import LEAST_STEPS, slowest, standard_error
from gpubench.result import RankWork
from gpubench.script_result import PASSES, Shares, Verdict


def compute_share(shares: Shares) -> float:
    return sum(shares.get(part, 0) for part in (*PASSES, "compute"))


def _work_of(process: WatchedProcess) -> RankWork:
    """Return a step's mean time outside communication, and its standard error."""
    steps, seconds = process.timed.steps, process.timed.seconds
    return RankWork(
        rank=process.facts.rank,
        steps=steps,
        step_seconds=seconds / steps,
        work_seconds=seconds / steps * (1 - shares_of(process)["communication"]),
        error_seconds=standard_error(
            steps, seconds - process.timed.parts.get("communication", 0), process.busy_squares
        ),
    )


def slowest_rank(ranks: list[WatchedProcess]) -> tuple[WatchedProcess, float] | None:
    """Return the rank that the others wait for, if any, and the share of a step that they wait."""
    if not (found := slowest([_work_of(rank) for rank in ranks])):
        return None
    return next(rank for rank in ranks if rank.facts.rank == found[0].rank), found[1]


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
    return "compute-bound", f"Compute takes {compute_share(shares):.0%} of a step{evaluation}."
