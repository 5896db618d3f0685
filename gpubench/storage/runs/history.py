"""Load a folder of runs, and detect those that are abandoned or unreadable."""

import fcntl
import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from gpubench.errors import DataError
from gpubench.result import LOCK_FILE, RESULT_FILE, Failure, Result
from gpubench.storage.runs.results import load_result, result_files
from gpubench.storage.runs.times import time_of

CLOCK_SKEW = timedelta(hours=1)  # how far the clock of the machine that ran may be ahead of this one's
_ABANDONED = Failure("abandoned", "It never finished: its process died, or its folder was copied while it was running.")


@dataclass(frozen=True)
class Unreadable:
    """A result file that cannot be used, and what is known of its run."""

    file: Path
    message: str
    time: datetime
    tag: str | None  # None where it is untagged, or the tag is lost
    group: str | None

    def may_have(self, tag: str | None) -> bool:
        """Return whether the run may be among those that `--tag` selects."""
        return tag is None or self.tag in (None, tag)


class _Identity(Struct):
    """The fields that place a run, which a result of a newer format has too."""

    started_at: str
    group: str
    tag: str | None = None


@dataclass(frozen=True)
class History:
    results: list[Result]  # oldest first; only a live run is "running"
    unreadable: list[Unreadable]


def is_live(run_dir: Path) -> bool:
    """Return whether a process holds the run's lock. Unlike FileLock, this works in a read-only folder."""
    try:
        with (run_dir / LOCK_FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def settled(result: Result) -> Result:
    """Return the result, marked as failed if its status is "running" but no process holds its lock."""
    if result.status != "running" or is_live(Path(result.run_dir)):
        return result
    with suppress(DataError):  # the run may have finished since its result was read
        if (again := load_result(Path(result.run_dir))).id == result.id and again.status != "running":
            return again
    return structs.replace(result, status="failed", error=_ABANDONED)


def _unreadable(file: Path, message: str) -> Unreadable:
    """Describe a result that cannot be loaded. One that is not even JSON is dated by its folder."""
    with suppress(OSError, ValueError, msgspec.DecodeError):
        run = msgspec.json.decode(file.read_bytes(), type=_Identity)
        return Unreadable(file, message, time_of(run.started_at), run.tag, run.group)
    time = datetime.now(UTC)
    with suppress(OSError):
        time = datetime.fromtimestamp(file.parent.lstat().st_mtime, UTC)
    with suppress(ValueError):
        # The name has whole seconds. Round up, so that a damaged run counts as the newer in a tie.
        time = datetime.strptime(file.parent.name[:15], "%Y%m%d-%H%M%S").replace(microsecond=999999, tzinfo=UTC)
    return Unreadable(file, message, time, None, None)


def load_history(path: Path, *, brief: bool = True) -> History:
    """Load a result file, or every run at or below a folder. Of two copies of a run, the finished one is used."""
    results: dict[str, Result] = {}
    unreadable = []
    for file in sorted(result_files(path.absolute()), key=str):
        try:
            result = load_result(file, brief=brief)
        except DataError as error:
            if os.path.lexists(file) or not is_live(file.parent):  # otherwise the run is just starting
                unreadable.append(_unreadable(file, str(error)))
            continue
        if result.id not in results or results[result.id].status != "ok":
            results[result.id] = settled(result)
    return History(sorted(results.values(), key=lambda result: (result.started_at, result.id)), unreadable)


def up_to(now: datetime, history: History) -> History:
    """Return the history with runs dated after `now` moved to `unreadable`.

    Otherwise such a run would always count as the newest.
    """
    results, unreadable = [], list(history.unreadable)
    for result in history.results:
        if (time := time_of(result.started_at)) <= now + CLOCK_SKEW:
            results.append(result)
            continue
        file = Path(result.run_dir, RESULT_FILE)
        message = f"{file} is dated in the future, {result.started_at}: a clock is wrong."
        unreadable.append(Unreadable(file, message, time, result.tag, result.group))
    return History(results, unreadable)
