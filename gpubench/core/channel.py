"""A worker's line to its parent: events go out, and a request to stop comes in."""

import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from gpubench.protocol import AnyEvent, Warned
from gpubench.result import Notice


class Interrupted(Exception):
    """All workers have agreed to stop."""


@dataclass(frozen=True)
class Channel:
    send: Callable[[AnyEvent], None]
    stop: threading.Event = field(default_factory=threading.Event)

    def warn(self, code: str, message: str) -> None:
        self.send(Warned(notice=Notice(code, message)))


def open_channel(descriptor: int) -> Channel:
    pipe = os.fdopen(descriptor, "wb")

    def send(event: AnyEvent) -> None:
        pipe.write(msgspec.json.encode(event) + b"\n")
        pipe.flush()

    channel = Channel(send)
    for number in (signal.SIGINT, signal.SIGTERM):  # seen when the block ends, so only set a flag
        signal.signal(number, lambda *_: channel.stop.set())
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    return channel


def _leave_with_parent() -> None:
    """The parent holds stdin open for as long as it lives, however it dies."""
    while os.read(0, 4096):
        pass
    os.killpg(0, signal.SIGKILL)  # the worker leads its own process group
