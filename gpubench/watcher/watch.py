"""The state of one watched process: which part of a step it is in, and the steps that it reports."""

from __future__ import annotations

import json
import os
import socket
import sys
import time
from _thread import allocate_lock, get_ident, start_new_thread
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

from . import SOCKET_VARIABLE, STEPS_VARIABLE
from .clock import Clock
from .stacks import Sampler

_ANSWER_SECONDS = 5.0


class Link:
    """The connection to the gpubench command: lines of JSON go out, and the step to stop at comes back.

    Messages are queued, and written by the sampling thread, so that no training step waits for them.
    """

    def __init__(self) -> None:
        self.last_step = float(os.environ.get(STEPS_VARIABLE, "inf"))
        self._queue: deque[dict[str, Any]] = deque()
        self._lock = allocate_lock()
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(None)  # whatever default the script has set
        self.socket.connect(os.environ[SOCKET_VARIABLE])

    def send(self, kind: str, **fields: Any) -> None:
        self._queue.append({"kind": kind, **fields})

    def flush(self) -> None:
        """Write what is queued, and read any order to stop."""
        with self._lock:
            lines = [json.dumps(self._queue.popleft()) + "\n" for _ in range(len(self._queue))]
            if lines:
                self.socket.sendall("".join(lines).encode(), getattr(socket, "MSG_NOSIGNAL", 0))
            with suppress(BlockingIOError):
                if order := self.socket.recv(64, socket.MSG_DONTWAIT):
                    self.last_step = min(self.last_step, int(order))

    def ask_to_leave(self) -> None:
        """Say that this process is about to exit, and wait until the command has stopped the wrappers around it."""
        self.send("facts", leaving=True)
        self.flush()
        with self._lock, suppress(OSError):
            self.socket.settimeout(_ANSWER_SECONDS)
            while self.socket.recv(64):  # the answer is the end of the connection
                pass


def gpu_masks() -> dict[str, str]:
    """Return the variables by which this process numbers its GPUs."""
    return {name: value for name, value in os.environ.items() if name.endswith("_VISIBLE_DEVICES")}


class Stretch:
    """The time up to an update of the weights, by part of the step and by sampled line."""

    def __init__(self) -> None:
        self.parts: dict[str, float] = {}
        self.samples: dict[Any, float] = {}  # seconds, by the part that hooks marked, the likely part, and the line
        self.began = self.ended = time.time()


def listed(samples: dict[Any, float]) -> list[list[Any]]:
    return [[*key, seconds] for key, seconds in list(samples.items())]


class Watch:
    def __init__(self) -> None:
        self.active = self.finished = False  # neither, in a forked child that has not used a framework yet
        self.is_loader_worker = False
        self.thread = get_ident()  # the one that trains
        self.part = "other"
        self.in_call = False  # of the framework. The calls that it makes in turn belong to the same part
        self.stretch, self.clock = Stretch(), Clock()
        self.steps = 0
        self.outermost_frame: FrameType | None = None  # a forked worker's stack goes on into its parent's lines
        self.before_end: list[Callable[[], None]] = []
        self._facts: dict[str, Any] = {}

    def begin(self) -> None:
        self.link = Link()
        self.active = True
        self.note(pid=os.getpid(), parent_pid=os.getppid(), python=sys.version.split()[0])
        start_new_thread(Sampler(self).run, ())  # not through `threading`, where the script would see it

    def forget_parent(self) -> None:
        """Start afresh in a forked child. It is watched only once it uses a framework: see `is_on`."""
        if self.active:
            self.link.socket.close()
        finished = self.finished
        Watch.__init__(self)
        self.finished = finished

    def is_on(self) -> bool:
        """Return whether the calling thread is watched. In a forked child, the first call begins the watch."""
        if not (self.active or self.finished):
            try:
                self.begin()
                if util := sys.modules.get("multiprocessing.util"):  # its children exit without `atexit`
                    util.Finalize(None, self.end, exitpriority=0)
            except Exception as error:
                self.fail(error)
        return self.active and get_ident() == self.thread

    def is_in_script(self) -> bool:
        """Return whether a call comes from the watched thread, and from outside any call that is timed already."""
        return not self.in_call and self.is_on()

    def switch(self, part: str, in_call: bool = False) -> tuple[str, bool]:
        """Begin another part of the step, and return the arguments that switch back."""
        previous = self.part, self.in_call
        if part != self.part:
            self.clock.mark(self.stretch.parts, self.part)
        self.part, self.in_call = part, in_call
        return previous

    def cut(self) -> Stretch:
        """End the current stretch, and return it."""
        self.clock.mark(self.stretch.parts, self.part)
        ended, self.stretch = self.stretch, Stretch()
        ended.ended = self.stretch.began
        return ended

    def note(self, **facts: Any) -> None:
        """Report the facts about this process that are new."""
        if new := {name: value for name, value in facts.items() if self._facts.get(name) != value}:
            self._facts.update(new)
            self.link.send("facts", **new)

    def report(self, stretches: Sequence[Stretch], steps: int = 1, **counts: Any) -> None:
        """Report a finished step, once its times are known."""
        self.steps += steps

        def send() -> None:
            parts: Counter[str] = Counter()
            for stretch in stretches:
                parts.update(stretch.parts)
            samples = [sample for stretch in stretches for sample in listed(stretch.samples)]
            span = {"began": stretches[0].began, "ended": stretches[-1].ended}
            self.link.send("step", steps=steps, parts=parts, samples=samples, **span, **counts)

        self.clock.then(send)

    def send_start_up(self) -> None:
        """Report all samples so far while there is no step, since there may never be one."""
        if not (self.steps or self.is_loader_worker):
            self.link.send("facts", start_up_samples=listed(self.stretch.samples))

    def stop(self) -> None:
        """End the script, as `sys.exit` would. Call it between steps, where no checkpoint is half written."""
        self.clock.settle(wait=True)
        self.active, self.finished = False, True
        self.link.ask_to_leave()
        raise SystemExit(0)

    def end(self) -> None:
        if not self.active:
            return
        try:
            for action in self.before_end:
                action()
            self.clock.settle(wait=True)
            self.send_start_up()
            self.link.flush()
        except Exception as error:
            self.fail(error)
        self.active, self.finished = False, True

    def fail(self, error: Exception) -> None:
        """Stop watching, and let the script go on."""
        was_active, self.active, self.finished = self.active, False, True
        if was_active:
            with suppress(Exception):
                self.link.send("facts", fault=f"{type(error).__name__}: {error}"[:300])
                self.link.flush()


watch = Watch()
