"""Split a watched step into its parts, and those among the user's lines.

Hooks time the parts exactly. Samples of the stack only divide a part: the time between hooks into the loss,
collectives, making a batch and the rest, and each part among lines.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

from gpubench.analysis.script.messages import Place, Sample
from gpubench.analysis.script.totals import WatchedProcess
from gpubench.analysis.slow_rank import standard_error
from gpubench.result import RankWork
from gpubench.script_result import PARTS, PASSES, Line, Shares

MOST_LINES = 10
LEAST_LINE_SHARE = 0.005

_Key = TypeVar("_Key")
_LineKey = tuple[Place, str, bool]  # a line, the part, and whether it ran in a loader's worker


def _fractions(weights: Mapping[_Key, float]) -> dict[_Key, float]:
    total = sum(weights.values())
    return {key: weight / total for key, weight in weights.items()} if total > 0 else {}


def _division(process: WatchedProcess, hooked: str) -> dict[tuple[str, Place | None], float]:
    """Return how a part's time divides by likely part and line.

    A line that waits for the GPU collects samples for work that was launched elsewhere. So it gets only the time that
    the other lines leave unexplained, and never more than they do.
    """
    samples = {key[1:]: seconds for key, seconds in process.samples.items() if key[0] == hooked}
    active = {key: seconds for key, seconds in samples.items() if key[1] not in process.facts.waits}
    explained = sum(active.values())
    left = min(explained, max(0.0, process.timed.parts.get(hooked, 0.0) - explained)) if explained else 1.0
    waits = _fractions({key: seconds for key, seconds in samples.items() if key not in active})
    waiting = {key: fraction * left for key, fraction in waits.items()}
    return _fractions(active | waiting) or {(hooked, None): 1.0}


def shares_of(process: WatchedProcess, seconds: Mapping[str, float] | None = None) -> Shares:
    """Return the shares of the process's timed steps, or of `seconds` of them."""
    parts = {part: max(0.0, each) for part, each in (seconds or process.timed.parts).items()}
    shares = defaultdict(float, _fractions(parts))
    between_hooks = shares.pop("other", 0.0)
    for (likely, _), fraction in _division(process, "other").items():
        shares[likely] += between_hooks * fraction
    fused = "compute" in process.timed.parts
    if fused:
        shares["compute"] += sum(shares[part] for part in PASSES)
    return {part: shares[part] for part in PARTS if part not in (PASSES if fused else ("compute",))}


def work_of(process: WatchedProcess) -> RankWork:
    """Return a step's mean time outside communication, and its standard error."""
    timed = process.timed
    busy_seconds = timed.seconds - timed.parts.get("communication", 0)
    return RankWork(
        rank=process.facts.rank,
        steps=timed.steps,
        step_seconds=timed.step_seconds,
        work_seconds=timed.step_seconds * (1 - shares_of(process)["communication"]),
        error_seconds=standard_error(timed.steps, busy_seconds, process.busy_squares),
    )


def lines_of(processes: list[WatchedProcess]) -> list[Line]:
    """Return the user's lines that take the most time in these ranks, and any that wait for the GPU."""
    shares: dict[_LineKey, float] = defaultdict(float)
    for process in processes:
        in_workers = _fractions(process.worker_samples)
        for hooked, share in _fractions(process.timed.parts).items():
            for (part, place), fraction in _division(process, hooked).items():
                makers = in_workers if hooked == "input" and in_workers else {None: 1.0}
                for maker, of_wait in makers.items():
                    if line := maker or place:
                        shares[line, part, bool(maker)] += share * fraction * of_wait / len(processes)
    return _largest(shares, {place for process in processes for place in process.facts.waits})


def own_python_share(process: WatchedProcess, place: Place) -> float:
    """Return the share of a step that a line spends in the part `other`."""
    return _fractions(process.timed.parts).get("other", 0.0) * _division(process, "other").get(("other", place), 0.0)


def start_up_lines(samples: Iterable[Sample]) -> list[Line]:
    """Return the lines of a script that took no step, with their shares of its whole time."""
    seconds: dict[tuple[Place | None, str], float] = defaultdict(float)
    for _, part, place, each in samples:
        seconds[place, part] += each
    shares = {(place, part, False): share for (place, part), share in _fractions(seconds).items() if place}
    return _largest(shares, set())


def _largest(shares: Mapping[_LineKey, float], waits: set[Place]) -> list[Line]:
    totals, main = defaultdict(float, dict.fromkeys(waits, 0.0)), dict.fromkeys(waits, ("other", False))
    for (place, part, in_worker), share in sorted(shares.items(), key=lambda item: item[1]):
        totals[place] += share
        main[place] = part, in_worker
    return [
        Line(
            file=place[0],
            line=place[1],
            function=place[2],
            share=share,
            part=main[place][0],
            in_loader_worker=main[place][1],
            waits_for_gpu=place in waits,
        )
        for position, (place, share) in enumerate(sorted(totals.items(), key=lambda item: -item[1]))
        if place in waits or (position < MOST_LINES and share >= LEAST_LINE_SHARE)
    ]
