"""The connection to the gpubench command: lines of JSON go out, and the step to stop at comes back."""

from __future__ import annotations

import json
import os
import socket
from _thread import allocate_lock
from collections import deque
from contextlib import suppress
from typing import Any

from . import SOCKET_VARIABLE, STEPS_VARIABLE

_ANSWER_SECONDS = 5.0


class Link:
    """Messages are queued, and written by the sampling thread, so that no training step waits for them."""

    def __init__(self) -> None:
        self.last_step = float(os.environ.get(STEPS_VARIABLE, "inf"))
        self._queue: deque[dict[str, Any]] = deque()
        self._lock = allocate_lock()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)  # whatever default the script has set
        self._socket.connect(os.environ[SOCKET_VARIABLE])

    def send(self, kind: str, **fields: Any) -> None:
        self._queue.append({"kind": kind, **fields})

    def flush(self) -> None:
        """Write what is queued, and read any order to stop."""
        with self._lock:
            lines = [json.dumps(self._queue.popleft()) + "\n" for _ in range(len(self._queue))]
            if lines:
                self._socket.sendall("".join(lines).encode(), getattr(socket, "MSG_NOSIGNAL", 0))
            with suppress(BlockingIOError):
                if order := self._socket.recv(64, socket.MSG_DONTWAIT):
                    self.last_step = min(self.last_step, int(order))

    def ask_to_leave(self) -> None:
        """Say that this process is about to exit, and wait until the command has stopped the wrappers around it."""
        self.send("facts", leaving=True)
        self.flush()
        with self._lock, suppress(OSError):
            self._socket.settimeout(_ANSWER_SECONDS)
            while self._socket.recv(64):  # the answer is the end of the connection
                pass

    def close(self) -> None:
        self._socket.close()


def gpu_masks() -> dict[str, str]:
    """Return the variables by which this process numbers its GPUs."""
    return {name: value for name, value in os.environ.items() if name.endswith("_VISIBLE_DEVICES")}
