"""The messages between a cluster's hosts, and the connection that carries them: JSON lines of bounded size."""

import socket
import threading
import time
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

import msgspec
from msgspec import Struct

from gpubench.result import Failure

MAX_LINE_BYTES = 1 << 20
_SEND_SECONDS = 5.0
_LONGEST_POLL_SECONDS = 1.0


class Message(Struct, frozen=True, tag=True, tag_field="gpubench-1"):
    """The base of all messages. The tag field's name holds the protocol's version, so other versions do not decode."""


class Hello(Message, frozen=True):
    """A worker's first message. `agree` must equal the chief's; `share` is passed on to every worker."""

    cluster: str
    index: int
    patience_seconds: float  # how much longer this worker will wait
    agree: dict[str, Any]
    share: dict[str, Any]


class Start(Message, frozen=True):
    """The chief's answer once all workers have joined: each worker's `share`, the chief's first."""

    shared: list[dict[str, Any]]


class Abort(Message, frozen=True):
    failure: Failure


class Beat(Message, frozen=True):
    """A heartbeat: the sender is still alive."""


class Data(Message, frozen=True):
    """A value that `Peers.gather` or `Peers.broadcast` carries."""

    value: Any


class Goodbye(Message, frozen=True):
    """The sender finished without error."""


_decoder = msgspec.json.Decoder(Hello | Start | Abort | Beat | Data | Goodbye)


def encode(value: Any) -> bytes:
    return msgspec.json.encode(value, enc_hook=str)


def printable(text: str, limit: int = 5000) -> str:
    """Return another host's text, shortened and without control characters, so that it is safe to print."""
    shown = "".join(char if char.isprintable() or char == "\n" else "?" for char in text[:limit])
    return shown + ("..." if len(text) > limit else "")


class Link:
    """One connection to another host. One thread may receive on it, and any may send."""

    def __init__(self, connection: socket.socket, max_line_bytes: int = MAX_LINE_BYTES) -> None:
        connection.settimeout(_SEND_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self.fileno = connection, connection.fileno
        self._max_line_bytes = max_line_bytes
        self._unread = b""
        self._sending = threading.Lock()

    def send(self, message: Message) -> None:
        # Ignore send errors. A peer that has closed may have sent Goodbye first, which only `receive` can tell.
        with self._sending, suppress(OSError):
            self._socket.sendall(encode(message) + b"\n")

    def receive(self, seconds: float) -> Message:
        """Return the next message. Raise TimeoutError after `seconds`, and another OSError if none can come."""
        poll_seconds = min(_LONGEST_POLL_SECONDS, seconds / 5)
        while b"\n" not in self._unread:
            if seconds <= 0:
                raise TimeoutError("the port is open, but silent")
            began = time.monotonic()
            if wait([self._socket], poll_seconds):
                self._unread += (chunk := self._socket.recv(1 << 16))
                if not chunk or len(self._unread) > self._max_line_bytes:
                    break
            # Capped, so that suspending and resuming the whole job does not look like a silent peer.
            seconds -= min(time.monotonic() - began, 2 * poll_seconds)
        line, _, self._unread = self._unread.partition(b"\n")
        try:
            message = _decoder.decode(line)
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise ConnectionError("the port is open, but gpubench did not answer") from None
        if isinstance(message, Abort):
            return Abort(Failure(printable(message.failure.kind, 40), printable(message.failure.message)))
        return message

    def close(self) -> None:
        with self._sending:
            self._socket.close()
