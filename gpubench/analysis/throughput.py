"""Compute a run's rate and its spread from the timed blocks, and warn when the rate is unreliable."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from gpubench.result import Block, Notice, Throughput

SHORT_RUN_SECONDS = 2.0
# Consecutive blocks are correlated, so a plain significance test would give false alarms. A drift must be
# large, and four standard errors beyond the noise, with four blocks or more on each side.
DRIFT_LEAST_CHANGE = 0.10
DRIFT_STANDARD_ERRORS = 4.0
DRIFT_LEAST_BLOCKS = 4


@dataclass(frozen=True)
class Spread:
    """The standard deviation of the blocks' rates. It understates the spread between processes."""

    examples_per_second: float
    relative: float  # as a share of the rate
    blocks: int
    rate: float
    label: str = "within one process"


def throughput(blocks: Sequence[Block]) -> Throughput | None:
    """Return total examples over total seconds. A mean of the blocks' rates would favour the fast blocks."""
    examples = sum(block.examples for block in blocks)
    seconds = math.fsum(block.seconds for block in blocks)
    if examples <= 0 or seconds <= 0:
        return None
    return Throughput(examples_per_second=examples / seconds, examples=examples, seconds=seconds)


def step_seconds(blocks: Sequence[Block]) -> float | None:
    """Return the mean time of a timed step."""
    total, steps = throughput(blocks), sum(block.steps for block in blocks)
    return total.seconds / steps if total and steps else None


def spread(blocks: Sequence[Block]) -> Spread | None:
    """Return the spread of the blocks' rates, weighted by duration so that an epoch's short last block counts less."""
    timed = [block for block in blocks if block.seconds > 0]
    total = throughput(timed)
    if total is None or len(timed) < 2:
        return None
    rate = total.examples_per_second
    squares = math.fsum(block.seconds * (block.examples / block.seconds - rate) ** 2 for block in timed)
    deviation = math.sqrt(squares / total.seconds * len(timed) / (len(timed) - 1))
    return Spread(deviation, deviation / rate, len(timed), rate)


def rate_notices(blocks: Sequence[Block], paused_seconds: float = 0.0) -> list[Notice]:
    """Return the warnings that a rate is unreliable: it was timed too briefly, it drifted, or the run was suspended."""
    notices = [_drift_notice(blocks)]
    if (total := throughput(blocks)) and total.seconds < SHORT_RUN_SECONDS:
        shown = math.floor(total.seconds * 1000) / 1000  # never rounded up to the limit itself
        message = f"Only {shown:g} s of training was timed; under {SHORT_RUN_SECONDS:g} s, the rate is mostly noise."
        notices.insert(0, Notice("short-run", f"{message} Run for longer with --seconds, --steps or --epochs."))
    if paused_seconds:
        message = f"The run was suspended for {paused_seconds:,.1f} s."
        notices.append(Notice("paused", f"{message} The steps around each pause are left out of the rate."))
    return list(filter(None, notices))


def pause_on_clock_notice(seconds: float, figure: str = "the rate") -> Notice | None:
    if not seconds:
        return None
    return Notice(
        "pause-on-clock",
        f"The run stood still for {seconds:,.1f} s that could not be left out of {figure}. "
        "Run it again where nothing suspends it.",
    )


def _drift_notice(blocks: Sequence[Block]) -> Notice | None:
    """Warn if the rate in the last third of the timed seconds differs from that in the first."""
    ends = list(itertools.accumulate(block.seconds for block in blocks))
    middles = [(end - block.seconds / 2, block) for end, block in zip(ends, blocks, strict=True)]
    early = spread([block for middle, block in middles if middle < ends[-1] / 3])
    late = spread([block for middle, block in middles if middle > ends[-1] * 2 / 3])
    if not (early and late) or min(early.blocks, late.blocks) < DRIFT_LEAST_BLOCKS:
        return None
    standard_errors = [third.examples_per_second / math.sqrt(third.blocks) for third in (early, late)]
    difference = abs(late.rate - early.rate)
    if difference < max(DRIFT_LEAST_CHANGE * early.rate, DRIFT_STANDARD_ERRORS * math.hypot(*standard_errors)):
        return None
    if late.rate < early.rate:
        verb, advice = "fell", "Look for throttling, or for other work on this machine."
    else:
        verb, advice = "rose", "Caches may have been filling, or other work ended; try more --warmup-steps."
    return Notice(
        "rate-drift",
        f"The rate {verb} by {difference / early.rate:.0%} during the run: {early.rate:,.1f} examples/s "
        f"in the first third, {late.rate:,.1f} in the last. {advice}",
    )


def add_block(blocks: list[Block], block: Block, limit: int = 128) -> list[Block]:
    """Return `blocks` plus `block`, merged down to at most `limit`.

    The two neighbours with the shortest total time merge first, which keeps the resolution even over the run.
    """
    kept = [*blocks, block]
    while len(kept) > max(limit, 1):
        at = min(range(len(kept) - 1), key=lambda i: kept[i].seconds + kept[i + 1].seconds)
        kept[at : at + 2] = [_merged(kept[at], kept[at + 1])]
    return kept


def _merged(first: Block, second: Block) -> Block:
    steps = first.steps + second.steps
    loss = None
    if first.loss is not None and second.loss is not None and steps:
        loss = (first.loss * first.steps + second.loss * second.steps) / steps
    return Block(
        first_step=first.first_step,
        steps=steps,
        examples=first.examples + second.examples,
        seconds=first.seconds + second.seconds,
        loss=loss,
    )
