"""Read a whole folder of runs quickly, tell live runs from dead ones, and date the files that are damaged."""

import fcntl
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from msgspec import structs

from gpubench.errors import DataError
from gpubench.result import LOCK_FILE, Failure, Result
from gpubench.storage.results import load_result, result_files

_ABANDONED = Failure("abandoned", "It never finished: its process died, or its folder was copied while it was running.")


@dataclass(frozen=True)
class Unreadable:
    """A result file that cannot be used, and the best guess at when and under which tag it ran."""

    file: Path
    message: str
    time: datetime
    tag: str | None  # None where it is untagged, or the tag is lost
    group: str | None


@dataclass(frozen=True)
class History:
    results: list[Result]  # oldest first; only a live run is "running"
    unreadable: list[Unreadable]


def is_live(run_dir: Path) -> bool:
    """Whether a process holds the run's lock. Unlike FileLock this works in a read-only folder."""
    try:
        with (run_dir / LOCK_FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def settled(result: Result) -> Result:
    """The result, but failed if it says "running" and no process runs it."""
    if result.status != "running" or is_live(Path(result.run_dir)):
        return result
    with suppress(DataError):  # it may have ended between the reading and the look at its lock
        if (again := load_result(Path(result.run_dir))).id == result.id and again.status != "running":
            return again
    return structs.replace(result, status="failed", error=_ABANDONED)


def _salvage(text: str, key: str) -> str | None:
    match = re.search(rf'"{key}":\s*"([^"\\]*)"', text)
    return match[1] if match else None


def _guess_time(file: Path, text: str) -> datetime:
    """A copy can change a file's date, so that comes last."""
    with suppress(ValueError):
        return datetime.fromisoformat(_salvage(text, "started_at") or "").astimezone(UTC)
    with suppress(ValueError):
        # The name drops the fraction of its second, and a doubt must count as newer.
        return datetime.strptime(file.parent.name[:15], "%Y%m%d-%H%M%S").replace(microsecond=999999, tzinfo=UTC)
    with suppress(OSError):
        return datetime.fromtimestamp(file.lstat().st_mtime, UTC)
    return datetime.now(UTC)


def _unreadable(file: Path, message: str) -> Unreadable:
    text = ""
    with suppress(OSError), file.open("rb") as contents:
        text = contents.read(1024).decode(errors="replace")  # a result opens with what names it
    return Unreadable(file, message, _guess_time(file, text), _salvage(text, "tag"), _salvage(text, "group"))


def load_history(folder: Path, *, brief: bool = True) -> History:
    """Every run at or below `folder`. A run that was copied in twice counts once, by its finished copy."""
    results: dict[str, Result] = {}
    unreadable = []
    for file in sorted(result_files(folder.absolute()), key=str):
        try:
            result = load_result(file, brief=brief)
        except DataError as error:
            unreadable.append(_unreadable(file, str(error)))
            continue
        if result.id not in results or results[result.id].status != "ok":
            results[result.id] = settled(result)
    return History(sorted(results.values(), key=lambda result: (result.started_at, result.id)), unreadable)
