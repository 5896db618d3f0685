"""Show the progress of work on files: a bar on a terminal, an occasional plain line elsewhere."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.table import Column

from gpubench.report.style import printable
from gpubench.report.terminal.console import say, stderr
from gpubench.storage.locks_and_space import readable_size
from gpubench.storage.progress import Progress, silent

LINE_EVERY_SECONDS = 10.0
_FIGURES_COLUMNS = 42


@contextmanager
def file_progress(quiet: bool, clock: Callable[[], float] = time.monotonic) -> Iterator[Progress]:
    """Yield the function that reports progress. A report with no unit is a notice, and is printed once."""
    if quiet:
        yield silent
        return
    bar = _new_bar()
    said_at: dict[str, float] = {}

    def report(task: str, done: int, total: int | None, unit: str) -> None:
        now = clock() if unit else 0.0
        if unit and stderr().is_interactive:
            _show(bar, printable(task), done, total, _amount(done, total, unit))
        elif task not in said_at:
            said_at[task] = now
            bar.live.stop()
            say(task if total is None else f"{task} ({_amount(total, None, unit)})")
        elif now - said_at[task] >= LINE_EVERY_SECONDS:
            said_at[task] = now
            say(f"{task}: {_amount(done, total, unit)}")

    try:
        yield report
    finally:
        bar.live.stop()


def _amount(done: int, total: int | None, unit: str) -> str:
    counts = [done] if total is None else [done, total]
    if unit == "bytes":
        return " of ".join(map(readable_size, counts))
    return " of ".join(f"{count:,}" for count in counts) + f" {unit}"


def _new_bar() -> bars.Progress:
    # A long file name is cut, so that the bar and the figures keep their room.
    name = Column(no_wrap=True, max_width=max(stderr().width - _FIGURES_COLUMNS, 12))
    return bars.Progress(
        bars.TextColumn("{task.description}", markup=False, table_column=name),
        bars.BarColumn(bar_width=None),
        bars.TextColumn("{task.fields[amount]}", markup=False),
        bars.TimeRemainingColumn(),
        console=stderr(),
        transient=True,
        redirect_stdout=False,
    )


def _show(bar: bars.Progress, task: str, done: int, total: int | None, amount: str) -> None:
    if bar.tasks and bar.tasks[0].description != task:  # a fresh one, so that the time left is of this task alone
        bar.remove_task(bar.task_ids[0])
    if not bar.tasks:
        bar.add_task(task, total=total, completed=done, amount=amount)
    bar.update(bar.task_ids[0], completed=done, total=total, amount=amount)
    bar.live.start(refresh=True)
