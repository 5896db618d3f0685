"""Receive the messages of every watched process, and tell those that train when to stop."""

import math
import selectors
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from gpubench.analysis.script.messages import Batches, Facts, Message, Step
from gpubench.analysis.script.totals import WatchedProcess

_PAUSE_SECONDS = 3.0  # if this process stood still for so long, the job was suspended with it
_ORDER_SECONDS = 0.7  # by then every rank has read an order to stop, and can obey at the same step
_MOST_IDLE_PROCESSES = 64  # of those that have ended without a step, such as a loader's workers in each epoch
_DECODER = msgspec.json.Decoder(Message)


@dataclass
class _Connection:
    process: WatchedProcess
    unread: bytes = b""
    trainer: WatchedProcess | None = None  # for a loader's worker: the process that it feeds


class Listener:
    def __init__(self, path: Path, warmup_steps: int | None) -> None:
        self.processes: list[WatchedProcess] = []
        self.leaving: list[socket.socket] = []  # of the processes that wait for leave to exit
        self._warmup_steps = warmup_steps
        self._pauses: list[tuple[float, float]] = []
        self._polled = time.time()
        self._server = socket.create_server(str(path), family=socket.AF_UNIX, backlog=1024)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._server, selectors.EVENT_READ)

    def poll(self, seconds: float) -> bool:
        """Handle what arrives within this time, and return whether anything did."""
        ready = self._selector.select(seconds)
        before, self._polled = self._polled, time.time()
        if self._polled - before > _PAUSE_SECONDS:
            self._pauses = [*self._pauses[-100:], (before, self._polled)]
        for key, _ in ready:
            if key.fileobj is self._server:
                self.processes.append(process := WatchedProcess(self._warmup_steps))
                self._selector.register(self._server.accept()[0], selectors.EVENT_READ, _Connection(process))
            else:
                self._read(key.fileobj, key.data)  # type: ignore[arg-type]
        return bool(ready)

    def _read(self, link: socket.socket, connection: _Connection) -> None:
        data = b""
        with suppress(ConnectionError):
            data = link.recv(1 << 20)
        if not data:
            self.hang_up(link)
            return
        *lines, connection.unread = (connection.unread + data).split(b"\n")
        for line in lines:
            try:
                self._handle(link, connection, line)
            except msgspec.DecodeError as error:  # the script must not be left without its command
                connection.process.facts.fault = f"A message could not be read: {error}"

    def _handle(self, link: socket.socket, connection: _Connection, line: bytes) -> None:
        process, message = connection.process, _DECODER.decode(line)
        if isinstance(message, Facts):
            for name in msgspec.json.decode(line).keys() - {"kind"}:
                setattr(process.facts, name, getattr(message, name))
            if message.leaving:
                self.leaving.append(link)
        elif isinstance(message, Step):
            paused = any(start < message.ended and message.began < end for start, end in self._pauses)
            process.add_step(message, paused=paused)
        elif isinstance(message, Batches):
            connection.trainer = connection.trainer or (self._parent_of(process) if message.in_worker else process)
            connection.trainer.add_batches(message)

    def _parent_of(self, worker: WatchedProcess) -> WatchedProcess:
        """Return the nearest ancestor that trains, or else the parent: a fork server may stand between the two."""
        by_pid, pids = {process.facts.pid: process for process in self.processes}, [worker.facts.parent_pid]
        with suppress(psutil.Error):
            pids += [ancestor.pid for ancestor in psutil.Process(pids[0]).parents()]
        ancestors = [by_pid[pid] for pid in pids if pid in by_pid] or [worker]
        return next((process for process in ancestors if process.facts.training), ancestors[0])

    def hang_up(self, link: socket.socket) -> None:
        with suppress(KeyError, ValueError):
            self._selector.unregister(link)
        link.close()
        live = {id(key.data.process) for key in self._selector.get_map().values() if key.data}
        idle = [process for process in self.processes if not process.steps and id(process) not in live]
        for process in idle[_MOST_IDLE_PROCESSES:]:
            self.processes.remove(process)

    def order_stop(self) -> None:
        """Tell the ranks to stop at one step, far enough ahead for all to hear of it in time."""
        training = {key.fileobj: key.data.process for key in self._selector.get_map().values() if key.data}
        training = {link: process for link, process in training.items() if process.steps}
        last = 0
        for process in training.values():
            if process.facts.ranks > 1 and process.timed.seconds:
                ahead = math.ceil(_ORDER_SECONDS * process.timed.steps / process.timed.seconds)
                last = max(last, process.steps + ahead + 2)
        for link in training:
            with suppress(OSError):
                link.send(str(last).encode())  # type: ignore[union-attr]

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self._selector.close()
