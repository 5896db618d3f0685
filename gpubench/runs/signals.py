"""Turn SIGINT, SIGTERM and SIGHUP into a request that a run can answer at a good moment."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass
class Caught:
    received: int | None = None  # the first signal's number
    count: int = 0
    abrupt: bool = False

    @contextmanager
    def abruptly(self) -> Iterator[None]:
        """For work with nothing to save: within, a signal raises KeyboardInterrupt at once."""
        self.abrupt = True
        try:
            if self.received:
                raise KeyboardInterrupt
            yield
        finally:
            self.abrupt = False

    def _note(self, number: int, frame: Any) -> None:
        self.received, self.count = self.received or number, self.count + 1
        if self.abrupt:
            raise KeyboardInterrupt


_active: list[Caught] = []


@contextmanager
def catching() -> Iterator[Caught]:
    """Nested uses share one record, so a sweep sees the signal that ended its run."""
    if _active:
        yield _active[0]
        return
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup means it
        numbers.append(signal.SIGHUP)
    _active.append(Caught())
    previous = {number: signal.signal(number, _active[0]._note) for number in numbers}
    try:
        yield _active[0]
    finally:
        _active.clear()
        for number, handler in previous.items():
            signal.signal(number, handler)
