"""Add up one process's steps, in bounded memory however long it runs."""

from collections import defaultdict
from dataclasses import dataclass, field

from gpubench.analysis.script.messages import Batches, Facts, Place, Step
from gpubench.result import Block

WARMUP_STEPS = 10
BLOCK_SECONDS = 0.25
MOST_BLOCKS = 128


@dataclass
class Totals:
    """Consecutive timed steps."""

    first_step: int = 0
    steps: int = 0
    examples: int = 0
    tokens: int = 0
    parts: dict[str, float] = field(default_factory=dict)  # seconds

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())

    @property
    def step_seconds(self) -> float:
        return self.seconds / self.steps

    def add(self, other: "Totals") -> None:
        self.steps += other.steps
        self.examples += other.examples
        self.tokens += other.tokens
        for part, seconds in other.parts.items():
            self.parts[part] = self.parts.get(part, 0.0) + seconds

    def block(self, scale: float) -> Block:
        examples = round(self.examples * scale)
        return Block(first_step=self.first_step, steps=self.steps, examples=examples, seconds=self.seconds, loss=None)


class WatchedProcess:
    """What one process has reported. Call `finish` before reading it."""

    def __init__(self, warmup_steps: int | None) -> None:
        self.facts = Facts()
        self.worker_samples: dict[Place | None, float] = defaultdict(float)
        self.batch_seconds = self.batch_cpu_seconds = 0.0
        self.counted: list[Step] = []  # the steps that came with FLOPs, or with the reason for none
        # The steps so far, while there are so few that `finish` may have to shorten the default warm-up.
        self._early: list[tuple[Step, bool]] | None = [] if warmup_steps is None else None
        self._start(WARMUP_STEPS if warmup_steps is None else warmup_steps)

    def _start(self, warmup_steps: int) -> None:
        self._warmup_steps = max(1, warmup_steps)  # the first step's time begins with the process
        self.steps = 0
        self.timed = Totals()
        self.blocks: list[Totals] = []
        self.samples: dict[tuple[str, str, Place | None], float] = defaultdict(float)  # in the timed steps
        self.busy_squares = 0.0  # of each timed step's seconds outside communication
        self.timed_span: tuple[float, float] | None = None  # Unix seconds
        self.left_out: dict[str, float] = defaultdict(float)  # seconds of `start-up`, `warm-up` and `pause`
        self.uncounted: str | None = None
        self.has_tokens = True
        self.shapes: set[tuple[int, ...]] = set()

    @property
    def start_up_seconds_in_users_lines(self) -> float:
        """Return 0 for a launcher such as torchrun, which runs no line of the user's."""
        return sum(seconds for _, _, place, seconds in self.facts.start_up_samples if place)

    def add_step(self, step: Step, *, paused: bool = False) -> None:
        if step.flops is not None or step.flops_unknown:
            self.counted.append(step)
        if self._early is not None:
            self._early = [*self._early, (step, paused)] if self.steps + step.steps < 2 * WARMUP_STEPS else None
        self._count(step, paused)

    def finish(self) -> None:
        """Count a very short run again, with its first half as the warm-up."""
        if self._early:
            self._start(self.steps // 2)
            for step, paused in self._early:
                self._count(step, paused)

    def _count(self, step: Step, paused: bool) -> None:
        if self.steps < self._warmup_steps or step.compiled:
            self.left_out["warm-up" if self.steps else "start-up"] += step.seconds
        elif paused:
            self.left_out["pause"] += step.seconds
        else:
            self._time(step)
        self.steps += step.steps

    def _time(self, step: Step) -> None:
        totals = Totals(self.steps, step.steps, step.examples or 0, step.tokens or 0, dict(step.parts))
        self.timed.add(totals)
        self._add_to_blocks(totals)
        for hooked, likely, place, seconds in step.samples:
            self.samples[hooked, likely, place] += seconds
        self.busy_squares += (step.seconds - step.parts.get("communication", 0)) ** 2 / step.steps
        self.timed_span = self.timed_span[0] if self.timed_span else step.began, step.ended
        self.uncounted = self.uncounted or step.uncounted
        self.has_tokens &= step.tokens is not None
        if step.shape is not None and len(self.shapes) < 2:
            self.shapes.add(tuple(step.shape))

    def _add_to_blocks(self, totals: Totals) -> None:
        if self.blocks and self.blocks[-1].seconds < max(BLOCK_SECONDS, self.timed.seconds / MOST_BLOCKS):
            self.blocks[-1].add(totals)
        else:
            self.blocks.append(totals)
        if len(self.blocks) > MOST_BLOCKS:  # join the shortest neighbours, which keeps the resolution even
            at = min(range(MOST_BLOCKS), key=lambda place: self.blocks[place].seconds + self.blocks[place + 1].seconds)
            self.blocks[at].add(self.blocks.pop(at + 1))

    def add_batches(self, batches: Batches) -> None:
        self.batch_seconds += batches.seconds
        self.batch_cpu_seconds += batches.cpu_seconds
        for _, _, place, seconds in batches.samples:
            self.worker_samples[place] += seconds
