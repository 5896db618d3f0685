"""Read and sample call stacks: which line is the user's, and what its code is busy with."""

from __future__ import annotations

import gc
import os
import re
import sys
import time
from _thread import get_ident
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, Optional

if TYPE_CHECKING:
    from .watch import Watch

Line = Optional[tuple[str, int, str]]  # file, number and function

_OURS = __file__.rpartition(os.sep)[0] + os.sep
_STANDARD_LIBRARY = os.__file__.rpartition(os.sep)[0] + os.sep
_GENERATED = re.compile(r"^<(?!stdin>)|/torchinductor_|/__autograph_generated|/sitecustomize\.py$|/bin/[\w-]+$")
_LAUNCHERS = ("torch", "accelerate", "deepspeed", "lightning", "multiprocessing")
_READS_DATA = re.compile(r"(get|next|load|read|make|fetch|sample)_?(next_)?(batch|data)|collate|__(getitems?|next)__")
_GENERATOR = 0x20  # a flag of code objects
_LIBRARY_PARTS = {
    "/torch/nn/functional.py": "forward",
    "/torch/_functorch/_aot_autograd/runtime_wrappers.py": "forward",  # runs a compiled function
    "/torch/distributed/distributed_c10d.py": "communication",
}

# Each sample costs the script a little, so once the steps have had enough of them, they come less often.
_FIRST_MEAN_SECONDS, _LATER_MEAN_SECONDS, _ENOUGH_SAMPLES = 0.015, 0.05, 200
_GOLDEN_RATIO = 0.6180339887  # spreads the intervals, so that they never keep time with a step
_FLUSH_SECONDS = 0.2
# A sample needs the interpreter's lock. Waiting Python's usual 5 ms for it would pass over short stretches of Python.
_SWITCH_SECONDS = 0.00025
_BUSY_SAMPLES = 4  # another thread that is at a new place this often in a row is competing for that lock

loop_code: set[CodeType] = set()  # the functions that the training loop itself runs in


@lru_cache(maxsize=4096)
def _is_users(file: str) -> bool:
    """Return whether a file is the user's: not a library's, unless that is the package run with `python -m`."""
    if _GENERATED.search(file) or file.startswith(_OURS):
        return False
    for folder in filter(_holds_libraries, map(str, filter(None, sys.path))):
        if file.startswith(folder + os.sep):
            package = (getattr(sys.modules["__main__"], "__package__", None) or "").partition(".")[0]
            return package not in _LAUNCHERS and file.startswith(f"{folder}{os.sep}{package}{os.sep}")
    return not file.startswith(_STANDARD_LIBRARY)


@lru_cache(maxsize=256)
def _holds_libraries(folder: str) -> bool:
    return folder.endswith("-packages") or (folder != sys.path[0] and any(Path(folder).glob("*.dist-info")))


def _is_users_frame(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if file == "<string>":  # `python -c`, or code that a library has generated
        return sys.argv[0] == "-c" and frame.f_globals.get("__name__") == "__main__"
    return _is_users(file)


def _frames(frame: FrameType | None, until: FrameType | None = None) -> list[FrameType]:
    """Return a stack's frames, innermost first."""
    found = []
    while frame is not None and frame is not until:
        found.append(frame)
        frame = frame.f_back
    return found


def users_line(frame: FrameType | None, until: FrameType | None = None) -> Line:
    """Return the innermost line that is the user's, among the frames inside `until`."""
    for each in _frames(frame, until):
        if _is_users_frame(each):
            return each.f_code.co_filename, each.f_lineno or each.f_code.co_firstlineno, each.f_code.co_name
    return None


def _likely_part(frame: FrameType) -> str:
    """Return the part of a step that a stack shows, where no hook marks one: a loss, a collective or a batch."""
    frames = _frames(frame)
    if any(_is_users_frame(each) and _reads_data(each.f_code) for each in frames):
        return "input"
    files = [each.f_code.co_filename for each in frames]
    return next((part for file in files for ending, part in _LIBRARY_PARTS.items() if file.endswith(ending)), "other")


def _reads_data(code: CodeType) -> bool:
    is_generator = code.co_flags & _GENERATOR and code.co_name != "<genexpr>"
    return code not in loop_code and bool(is_generator or _READS_DATA.search(code.co_name))


def call_site(*, of_the_loop: bool = False) -> int:
    """Return a number that is the same whenever the program comes here by the same lines.

    With `of_the_loop`, also note the functions on the way as the loop's own, so that none is taken to read data.
    """
    frames = [frame for frame in _frames(sys._getframe()) if not frame.f_code.co_filename.startswith(_OURS)]
    if of_the_loop:
        loop_code.update(frame.f_code for frame in frames if _is_users(frame.f_code.co_filename))
    return hash(tuple((frame.f_code.co_filename, frame.f_lineno) for frame in frames))


class Sampler:
    """Samples the training thread's stack from another thread, to find the lines that take the time."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._places: dict[int, tuple[Any, int]] = {}  # of each other thread, and for how long it has kept moving
        self._usual_switch_seconds: float | None = sys.getswitchinterval()

    def run(self) -> None:
        """Sample, and write the watch's messages, until it ends."""
        sys.setswitchinterval(_SWITCH_SECONDS)
        offset, sampled, flushed, in_steps = 0.0, time.perf_counter(), 0.0, 0
        try:
            while self._watch.active:
                offset = (offset + _GOLDEN_RATIO) % 1
                in_steps += bool(self._watch.steps)
                mean_seconds = _FIRST_MEAN_SECONDS if in_steps < _ENOUGH_SAMPLES else _LATER_MEAN_SECONDS
                time.sleep(mean_seconds * (0.5 + offset))
                before, sampled = sampled, time.perf_counter()
                self._sample(sampled - before)
                if sampled - flushed > _FLUSH_SECONDS:
                    flushed = sampled
                    self._watch.send_start_up()
                    self._watch.link.flush()
        except Exception as error:
            self._watch.fail(error)
        self._restore_switch_interval()

    def _sample(self, seconds: float) -> None:
        watch, frames = self._watch, _current_frames()
        part, samples = watch.part, watch.stretch.samples
        del frames[get_ident()]
        frame = frames.pop(watch.thread, None)
        self._notice_busy_threads(frames)
        if frame is None or (watch.is_loader_worker and part != "input"):
            return
        likely = _likely_part(frame) if part == "other" else part
        if likely == "input":  # a background thread may be making the batch that this one waits for
            frame = next((other for other in frames.values() if _likely_part(other) == "input"), frame)
        key = part, likely, users_line(frame, until=watch.outermost_frame)
        samples[key] = samples.get(key, 0.0) + seconds

    def _notice_busy_threads(self, frames: dict[int, FrameType]) -> None:
        """Restore Python's switch interval if the script's threads compete, since it would then change their speed."""
        places = {}
        for thread, frame in frames.items():
            place, (before, moves) = (frame.f_code, frame.f_lasti), self._places.get(thread, (None, 0))
            places[thread] = place, moves + 1 if place != before else 0
        self._places = places
        if any(moves >= _BUSY_SAMPLES for _, moves in places.values()):
            self._restore_switch_interval()

    def _restore_switch_interval(self) -> None:
        if self._usual_switch_seconds and sys.getswitchinterval() <= _SWITCH_SECONDS:
            sys.setswitchinterval(self._usual_switch_seconds)
        self._usual_switch_seconds = None


def _current_frames() -> dict[int, FrameType]:
    """Return each thread's frame. A garbage collection during this call can deadlock Python 3.11."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if collecting:
            gc.enable()
