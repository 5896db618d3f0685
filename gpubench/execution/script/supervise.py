"""Run a command under the watcher and receive its messages, until it exits or --seconds or --steps ends it."""

import math
import os
import selectors
import socket
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from gpubench import watcher
from gpubench.analysis.script.messages import Batches, Facts, Message, Step
from gpubench.analysis.script.totals import WatchedProcess
from gpubench.execution.script.command import UserCommand
from gpubench.result import RunLength
from gpubench.system.monitor.sampler import Sampler

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 15.0  # for a script that was told to stop: its `finally` blocks may save something
# With --seconds, a command that shows no sign of training is ended after the longer of these.
_LEAST_PATIENCE_SECONDS, _PATIENCE_TIMES = 30.0, 10
_PAUSE_SECONDS = 3.0  # if this process stood still for so long, the job was suspended with it
_ORDER_SECONDS = 0.7  # by then every rank has read an order to stop, and can obey at the same step
_MOST_IDLE_PROCESSES = 64  # of those that have ended without a step, such as a loader's workers in each epoch


@dataclass(frozen=True)
class Watched:
    processes: list[WatchedProcess]
    exit_code: int | None  # None if a limit ended it
    signal: int | None


@dataclass
class _Connection:
    process: WatchedProcess
    unread: bytes = b""
    trainer: WatchedProcess | None = None  # for a loader's worker: the process that it feeds


class Listener:
    """Receives the messages of every watched process, and tells those that train when to stop."""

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
        process, message = connection.process, msgspec.json.decode(line, type=Message)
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
        live = {key.data.process for key in self._selector.get_map().values() if key.data}
        idle = [process for process in self.processes if not process.steps and process not in live]
        for process in idle[_MOST_IDLE_PROCESSES:]:
            self.processes.remove(process)

    def order_stop(self) -> None:
        """Tell the ranks to stop at one step, far enough ahead for all to hear of it in time."""
        connected = {key.fileobj: key.data.process for key in self._selector.get_map().values() if key.data}
        training = {link: process for link, process in connected.items() if process.steps}
        ranks = [process for process in training.values() if process.facts.ranks > 1 and process.timed.seconds]
        last = max((rank.steps + math.ceil(_ORDER_SECONDS / rank.timed.step_seconds) + 2 for rank in ranks), default=0)
        for link in training:
            with suppress(OSError):
                link.send(str(last).encode())  # type: ignore[union-attr]

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self._selector.close()


def watch_command(
    words: Sequence[str], length: RunLength, warmup_steps: int | None, sampler: Sampler, *, stdout_to_stderr: bool
) -> Watched:
    # Not in TMPDIR, because a socket's path may have only about 100 characters.
    with tempfile.TemporaryDirectory(prefix="gpubench-watch-", dir="/tmp") as folder:
        address = Path(folder, "socket")
        with closing(Listener(address, warmup_steps)) as listener:
            command = UserCommand(words, _environment(address, length.steps), stdout_to_stderr=stdout_to_stderr)
            sampler.watch(command.process.pid)
            with command.forwarding_signals():
                stopped = _wait(command, listener, length.seconds, sampler)
                if stopped or command.signal:
                    command.end_family()
            deadline = time.monotonic() + 1  # a process that was left running may go on sending
            while listener.poll(0) and time.monotonic() < deadline:
                pass
    for process in listener.processes:
        process.finish()
    return Watched(listener.processes, None if stopped else command.process.returncode, command.signal)


def _environment(address: Path, steps: int | None) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name != watcher.STEPS_VARIABLE}
    paths = [str(Path(watcher.__file__).with_name("site")), *filter(None, [env.get("PYTHONPATH")])]
    env |= {"PYTHONPATH": os.pathsep.join(paths), watcher.SOCKET_VARIABLE: str(address)}
    return env | ({watcher.STEPS_VARIABLE: str(steps)} if steps else {})


def _wait(command: UserCommand, listener: Listener, seconds: float | None, sampler: Sampler) -> bool:
    """Wait for the command's end, and return whether a limit brought it about."""
    began, ordered = time.monotonic(), False
    patience = max(_LEAST_PATIENCE_SECONDS, _PATIENCE_TIMES * seconds) if seconds else math.inf
    left_at = None  # when the first process obeyed a limit
    while not (command.is_over() if left_at else command.process.poll() is not None):
        listener.poll(_POLL_SECONDS)
        if listener.leaving:
            sampler.note_peaks()
            trainers = {each.facts.pid for each in listener.processes if each.steps}
            scripts = {each.facts.pid for each in listener.processes if each.start_up_seconds_in_users_lines}
            command.hold_wrappers(trainers, scripts - trainers)
            left_at = left_at or time.monotonic()
            while listener.leaving:
                listener.hang_up(listener.leaving.pop())
        if left_at and time.monotonic() - left_at > _EXIT_SECONDS:
            break
        if seconds and not ordered and any(process.timed.seconds >= seconds for process in listener.processes):
            listener.order_stop()
            ordered = True
        is_training = any(process.facts.training and not process.facts.fault for process in listener.processes)
        if not is_training and time.monotonic() - began > patience:
            return True
    return left_at is not None
