"""Find the largest batch that fits on a GPU, by trial in fresh processes."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import structs

from gpubench.analysis.estimate.memory import USABLE_SHARE
from gpubench.engine_specs import ENGINES
from gpubench.errors import DataError, RunError, UsageError
from gpubench.execution.fitting import MAX_BATCH, Tracer
from gpubench.execution.launch.scratch import scratch_folder
from gpubench.execution.launch.signals import stop_requested
from gpubench.execution.sweep.plan import plan_of
from gpubench.execution.sweep.state import SweepCell
from gpubench.planning import Plan
from gpubench.result import Result

# Each trial starts a process, so stop once the answer is known to one part in this many.
RESOLUTION = 64
_LINEAR_SHARE = 0.8  # of usable memory; on a fuller card cuDNN takes smaller workspaces, so growth is not linear
_MOST_GROWTH = 32  # from one trial to the next
TRIAL_WARMUP_STEPS = 2
TRIAL_STEPS = 6
_RETRY_SMALLER = ("out-of-memory", "worker-died")


def search(fits: Callable[[int], bool], start: int, predict: Callable[[], int | None] = lambda: None) -> int:
    """Return the largest batch that was seen to fit, or 0 if none does.

    `predict` guesses the answer from the trials so far. It chooses only what to try, so a bad guess costs only time.
    """
    low, high, batch = 0, MAX_BATCH + 1, min(start, MAX_BATCH)
    while True:
        low, high = (batch, high) if fits(batch) else (low, batch)
        if low == MAX_BATCH or (high <= MAX_BATCH and high - low <= max(1, low // RESOLUTION)):
            return low
        batch = _next_batch(low, high, predict())


def _next_batch(low: int, high: int, guess: int | None) -> int:
    """Return a batch above `low`, which fits, and below `high`, which does not.

    With no guess, it doubles until a trial fails and then bisects. After the guess, it moves away in growing steps.
    """
    blind = min(2 * low, MAX_BATCH) if high > MAX_BATCH else (low + high) // 2
    if guess is None:
        return blind
    if guess <= low:
        return min(low + max(1, low // RESOLUTION, 2 * (low - guess)), blind)
    if guess >= high and high <= MAX_BATCH:
        return max(high - max(1, high // (RESOLUTION + 1), 2 * (guess - high)), blind)
    return min(guess, _MOST_GROWTH * low, MAX_BATCH)


def predicted_batch(peaks: dict[int, int], memory_bytes: int) -> int | None:
    """Return the batch that would fill the card, on a line through two trials' peak bytes. None if it is flat."""
    usable, batches = USABLE_SHARE * memory_bytes, sorted(filter(peaks.get, peaks))
    if len(batches) < 2 or not usable:
        return None
    first = batches[0]
    last = max((batch for batch in batches[1:] if peaks[batch] < _LINEAR_SHARE * usable), default=batches[1])
    example_bytes = (peaks[last] - peaks[first]) / (last - first)
    return last + int((usable - peaks[last]) / example_bytes) if example_bytes > 0 else None


def largest_batch(cell: SweepCell, plan: Plan, run_trial: Callable[..., Result], say: Callable[[str], None]) -> int:
    """Return the cell's largest batch per replica. Raise RunError if none works, and KeyboardInterrupt for a signal."""
    peaks: dict[int, int] = {}  # the bytes of each batch that fitted, or 0 if unknown
    failures: dict[int, RunError] = {}

    def fits(batch: int) -> bool:
        # Trials must stay out of the history, so they run in a temporary folder.
        with scratch_folder(keep_after=()) as scratch:
            result = run_trial(_trial(cell, batch, scratch), title=f"Trying batch {batch}")
        if result.status == "interrupted" or stop_requested():
            raise KeyboardInterrupt
        if result.error is None or _fitted_anyway(result.error.kind, result.steps):
            peaks[batch] = result.resources.framework_peak_bytes or 0
            return True
        message = f"The trial of batch {batch} failed: {result.error.reason}"  # its log has been deleted
        failures[batch] = RunError(message, kind=result.error.kind)
        if not peaks and result.error.kind not in _RETRY_SMALLER:
            raise failures[batch]
        return False

    memory_bytes = min((gpu.memory_bytes or 0 for gpu in plan.gpus), default=0)
    guess = None
    if "tracing" in ENGINES[plan.config.engine].capabilities:
        with suppress(DataError, RunError, UsageError):  # not every model can be traced
            guess = Tracer.of_plan(plan).examples_that_fit(plan.config, plan.devices.replicas, memory_bytes)
    found = search(fits, guess or plan.config.batch_size, lambda: guess or predicted_batch(peaks, memory_bytes))
    if not found:
        raise failures[1]
    if failures and (nearest := failures[min(failures)]).kind != "out-of-memory":
        say(f"The largest batch, {found}, was not limited by GPU memory. {nearest}")
    return found


def _fitted_anyway(kind: str, steps: int | None) -> bool:
    """Return whether a failed trial still shows that its batch fits in memory.

    A loss can only overflow after a step has run. A usage error after the last step means that a record stream's
    buffers left every step untimed.
    """
    return kind == "non-finite-loss" or (kind == "usage" and steps == TRIAL_STEPS)


def _trial(cell: SweepCell, batch: int, scratch: Path) -> Plan:
    """Return a plan for a few steps at this batch. It keeps the cell's mode, as data and scoring use memory too."""
    flags = {name: value for name, value in cell.flags.items() if name not in ("epochs", "seconds")}
    flags |= {"batch_size": batch, "steps": TRIAL_STEPS, "warmup_steps": TRIAL_WARMUP_STEPS}
    plan = plan_of(structs.replace(cell, flags=flags), scratch)
    scored = None if plan.config.no_eval else plan.config.global_batch_size
    config = dataclasses.replace(plan.config, eval_examples=scored, benchmark_log_dir=None, profile=None)
    return dataclasses.replace(plan, config=config)
