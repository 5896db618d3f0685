"""Show progress on stderr, on files and of a worker: bars on a terminal, an occasional plain line elsewhere."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from gpubench.metrics import METRICS, metric_value
from gpubench.protocol import AnyEvent, Phase, Ready, Recorded, Stepped
from gpubench.report import style
from gpubench.report.terminal.console import stderr
from gpubench.result import Validation
from gpubench.storage.locks_and_space import readable_size

REFRESHES_PER_SECOND = 2  # drawing shares cores with the benchmark
# A task's plain lines come a tenth of the elapsed time apart, within these bounds, so a day's log stays short.
PLAIN_GAP_SECONDS = (10.0, 300.0)


class _Row(NamedTuple):
    """A task on the screen. Its time left is estimated from what it has gained since it was first shown."""

    task: str
    text: str
    fraction: float | None
    first_shown: tuple[float, float]  # the time, and the fraction that was done


class ProgressDisplay(AbstractContextManager["ProgressDisplay"]):
    """A context manager whose `on_files` is a `Progress` callback, and whose `on_event` takes a worker's events."""

    def __init__(self, title: str, quiet: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self._title, self._quiet, self._clock = title, quiet, clock
        self._console, self._began = stderr(), clock()
        self._rows: dict[str, _Row] = {}  # a terminal has one each for the training, the validation and any other task
        self._printed_at: dict[str, float] = {}  # by task
        self._examples, self._seconds = 0, 0.0  # of the timed blocks
        self._validated_step = -1
        self._sequence_length: int | None = None
        self._live = Live(
            get_renderable=self._frame,
            console=self._console,
            refresh_per_second=REFRESHES_PER_SECOND,
            transient=True,
            redirect_stdout=False,  # else results would be sent to stderr
        )

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def on_files(self, task: str, done: int, total: int | None, unit: str) -> None:
        """Show work on files. A report with no unit is a notice, which is printed once, and stays."""
        if not unit:
            self._rows.pop("task", None)
            self._print(task, task)
            return
        counts = [done] if total is None else [done, total]
        amount = " of ".join(map(readable_size if unit == "bytes" else style.count, counts))
        self._show("task", task, amount if unit == "bytes" else f"{amount} {unit}", done / total if total else None)

    def on_event(self, event: AnyEvent) -> None:
        """Show a worker's event. The layer table of `--summary` prints even when quiet."""
        if isinstance(event, Phase) and event.total and event.done is not None:
            self._show("task", event.name, f"{event.done:,} of {event.total:,}", event.done / event.total)
        elif isinstance(event, Phase):
            self._show("task", event.name)
        elif isinstance(event, Ready):
            self._sequence_length = event.model.sequence_length
            if event.summary:
                style.print_line(self._console, event.summary.rstrip())
        elif isinstance(event, Stepped):
            self._show_steps(event)
        elif isinstance(event, Recorded) and event.record.validation:
            self._show_validation(event.record.validation[-1])

    def _show_steps(self, event: Stepped) -> None:
        if event.timed:
            self._examples += event.block.examples
            self._seconds += event.block.seconds
        figures = [] if event.fraction is None else [f"{event.fraction:.0%}"]
        if self._seconds:
            figures.append(style.rate_text(self._examples / self._seconds, self._sequence_length))
        figures.append(f"loss {style.score(event.block.loss)}")
        self._rows.pop("task", None)
        self._show("training", "Training" if self._seconds else "Warm-up", ", ".join(figures), event.fraction)

    def _show_validation(self, cycle: Validation) -> None:
        """Show the newest cycle if its step is new. A cycle that comes before any step is from an earlier attempt."""
        if "training" in self._rows and cycle.step != self._validated_step:
            scores = {METRICS[name].label: metric_value(cycle, name) for name in ("loss", *METRICS)}
            figures = [f"{name} {style.score(value)}" for name, value in scores.items() if value is not None]
            self._show("validation", "Validation", ", ".join([f"epoch {round(cycle.epoch, 2):g}", *figures]))
        self._validated_step = cycle.step

    def _show(self, place: str, task: str, figures: str = "", fraction: float | None = None) -> None:
        now, before = self._clock(), self._rows.get(place)
        since, done_then = before.first_shown if before and before.task == task else (now, fraction or 0.0)
        text = f"{task}: {figures}" if figures else task
        if fraction and done_then < fraction < 1 and now - since >= 1:
            text += f", {_whole_seconds((now - since) * (1 - fraction) / (fraction - done_then))} left"
        self._rows[place] = _Row(task, text, fraction, (since, done_then))
        if not self._console.is_interactive:
            self._print(task, f"[{self._title}] {text}", repeats=bool(figures))
        elif not self._quiet:
            self._live.start(refresh=True)

    def _print(self, task: str, line: str, *, repeats: bool = False) -> None:
        """Print a task's first line. If it `repeats`, also print later ones, at most one in each gap."""
        now, last = self._clock(), self._printed_at.get(task)
        gap = min(max((now - self._began) / 10, PLAIN_GAP_SECONDS[0]), PLAIN_GAP_SECONDS[1])
        if not self._quiet and (last is None or (repeats and now - last >= gap)):
            self._printed_at[task] = now
            style.print_line(self._console, line)

    def _frame(self) -> Group:
        grid = Table.grid(Column(width=16), Column(overflow="fold"), padding=(0, 2))
        for row in list(self._rows.values()):  # a copy, because another thread draws
            bar = ProgressBar(1.0, row.fraction or 0.0, complete_style="cyan", finished_style="cyan")
            grid.add_row("" if row.fraction is None else bar, Text(style.safe(self._console, row.text)))
        heading = f"{self._title} ({_whole_seconds(self._clock() - self._began)})"
        return Group(Text(style.safe(self._console, heading), "bold"), grid)


def _whole_seconds(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 120 else style.duration(seconds)
