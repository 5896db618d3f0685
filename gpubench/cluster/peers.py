"""Exchange heartbeats between a cluster's hosts, so that when one fails the others stop instead of hanging."""

import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpubench.cluster.membership import Cluster
from gpubench.cluster.messages import Abort, Beat, Data, Goodbye, Message, printable
from gpubench.cluster.rendezvous import rendezvous
from gpubench.errors import RunError
from gpubench.result import Failure

_BEAT_SECONDS = 1.0
_LINGER_SECONDS = 1.0


class Peers:
    """The connections during a run. Each worker is connected to the chief, which relays failures to the rest."""

    def __init__(self, cluster: Cluster, *, agree: dict[str, Any], share: dict[str, Any], timeout: float) -> None:
        """Connect to the other hosts, as `rendezvous` does. `shared` gets every worker's `share`, the chief's first."""
        self._links, self.shared = rendezvous(cluster, agree, share, timeout)
        self.cluster = cluster
        self._timeout = timeout
        self._failure: Failure | None = None
        self._data: queue.Queue[tuple[int, Any]] = queue.Queue()
        self._left, self._failing = threading.Event(), threading.Lock()
        self._listeners = [threading.Thread(target=self._listen, args=[index], daemon=True) for index in self._links]
        for thread in (*self._listeners, threading.Thread(target=self._beat, daemon=True)):
            thread.start()

    def failure(self) -> Failure | None:
        """Return the first failure of another worker, if there has been one. Never blocks."""
        return self._failure

    def gather(self, value: Any, receive: Callable[[int, Any], object]) -> None:
        """Send a value to the chief, which calls `receive` with each other worker's index and value as they come."""
        if self.cluster.index:
            self._send(Data(value))
            return
        for _ in self.cluster.addresses[1:]:
            receive(*self._next_data())

    def broadcast(self, value: Any) -> Any:
        """Return the chief's value."""
        if self.cluster.index:
            return self._next_data()[1]
        self._send(Data(value))
        return value

    def _send(self, message: Message) -> None:
        for link in self._links.values():
            link.send(message)

    def _next_data(self) -> tuple[int, Any]:
        """Wait for as long as every worker is alive."""
        while True:
            with suppress(queue.Empty):
                return self._data.get(timeout=_BEAT_SECONDS / 5)
            if self._failure:
                raise RunError(self._failure.message, kind=self._failure.kind)

    def leave(self, failure: Failure | None = None) -> None:
        """Tell the others whether this worker finished or failed, and give them a moment to disconnect first.

        Closing with unread bytes resets a connection, which can lose a message still on its way.
        """
        self._left.set()
        if failure is None:
            self._send(Goodbye())
        else:
            what = f"failed ({failure.kind}): {printable(failure.message, 4000)}"
            self._send(Abort(self._failure_of(self.cluster.index, "peer-failed", what)))
        deadline = time.monotonic() + _LINGER_SECONDS
        for listener in self._listeners:
            listener.join(deadline - time.monotonic())

    def _beat(self) -> None:
        while not self._left.wait(min(_BEAT_SECONDS, self._timeout / 5)):
            self._send(Beat())

    def _listen(self, index: int) -> None:
        """Follow one worker until it leaves, and relay the run's first failure."""
        failure = self._ending_of(index)
        with self._failing:
            if failure and self._failure is None and not self._left.is_set():
                self._send(Abort(failure))  # to the failed peer too: if it was only suspended, it learns why
                self._failure = failure
        self._links[index].close()

    def _ending_of(self, index: int) -> Failure | None:
        """Take in a worker's data until its last message. Return its failure, or None if it finished."""
        try:
            while not isinstance(message := self._links[index].receive(self._timeout), Goodbye | Abort):
                if isinstance(message, Data):
                    self._data.put((index, message.value))
        except TimeoutError:
            what = f"has been silent for {self._timeout:g} s. Check its host and the network."
            return self._failure_of(index, "peer-silent", what)
        except OSError:
            what = "went away without a word: it was killed, or its host or the network failed."
            return self._failure_of(index, "peer-died", what)
        return message.failure if isinstance(message, Abort) else None

    def _failure_of(self, index: int, kind: str, what: str) -> Failure:
        return Failure(kind, f"W{self.cluster.name(index)[1:]} {what}")
