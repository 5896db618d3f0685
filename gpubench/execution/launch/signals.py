"""Handle signals and time limits while a run lasts.

Python delivers signals to the main thread only, so on any other thread no handler is installed.
"""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from gpubench.storage.progress import Progress

_DUPLICATE_SECONDS = 0.3  # `timeout` signals the command and then its process group; count the two as one


@dataclass
class Caught:
    """The requests to stop that have arrived. A run checks this when it can stop cleanly."""

    received: int | None = None  # the first signal's number
    count: int = 0
    abrupt: bool = False
    _first_at: float = 0.0

    @contextmanager
    def abruptly(self) -> Iterator[None]:
        """Make a signal raise KeyboardInterrupt at once, for work that has nothing to save."""
        self.abrupt = True
        try:
            if self.received:
                raise KeyboardInterrupt
            yield
        finally:
            self.abrupt = False

    def _record(self, number: int, frame: Any) -> None:
        if self.received is None:
            self.received, self.count, self._first_at = number, 1, time.monotonic()
        elif time.monotonic() - self._first_at > _DUPLICATE_SECONDS:
            self.count += 1
        if self.abrupt:
            raise KeyboardInterrupt


_outermost: ContextVar[Caught | None] = ContextVar("caught", default=None)  # this thread's first `catching`


@contextmanager
def handling(number: int, handler: Callable[[int, Any], None], *, unless_ignored: bool = False) -> Iterator[bool]:
    """Install a signal handler for the block, and yield whether that was done."""
    previous = signal.getsignal(number)
    if threading.current_thread() is not threading.main_thread() or (unless_ignored and previous == signal.SIG_IGN):
        yield False
        return
    signal.signal(number, handler)
    try:
        yield True
    finally:
        signal.signal(number, previous)


@contextmanager
def catching() -> Iterator[Caught]:
    """Record SIGINT, SIGTERM and SIGHUP instead of dying of them.

    Nested uses on one thread share a record, so a sweep sees the signal that ended its run.
    """
    caught = _outermost.get() or Caught()
    token = _outermost.set(caught)
    try:
        with (
            handling(signal.SIGINT, caught._record),
            handling(signal.SIGTERM, caught._record),
            handling(signal.SIGHUP, caught._record, unless_ignored=True),  # under nohup, leave it ignored
        ):
            yield caught
    finally:
        _outermost.reset(token)


def stop_requested() -> bool:
    """Return whether the enclosing `catching` has recorded a signal."""
    return bool((caught := _outermost.get()) and caught.received)


@contextmanager
def suspending_too(signal_workers: Callable[[int], None]) -> Iterator[None]:
    """Make Ctrl-Z suspend the workers with this process, and resume them with it.

    Each worker has its own process session, which the terminal's signals do not reach.
    """

    def suspend(number: int, frame: Any) -> None:
        signal_workers(signal.SIGSTOP)
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        try:
            signal.raise_signal(signal.SIGTSTP)  # returns after `fg` or `bg`
        finally:
            signal.signal(signal.SIGTSTP, suspend)
            signal_workers(signal.SIGCONT)

    with handling(signal.SIGTSTP, suspend, unless_ignored=True):
        yield


@contextmanager
def within(seconds: float | None, error: Exception, progress: Progress) -> Iterator[Progress]:
    """Raise `error` in the block if it lasts longer than `seconds`.

    On the main thread an alarm interrupts the block. Elsewhere the error comes from the next call of the `progress`
    that this yields.
    """
    deadline = time.monotonic() + (seconds or math.inf)

    def expire(number: int, frame: Any) -> None:
        raise error

    def checked_progress(task: str, done: int, total: int | None, unit: str) -> None:
        if time.monotonic() > deadline:
            raise error
        progress(task, done, total, unit)

    with ExitStack() as stack:
        if seconds and stack.enter_context(handling(signal.SIGALRM, expire)):
            stack.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_REAL, min(seconds, 1e8))
        yield checked_progress
