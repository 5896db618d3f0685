"""A sweep's plan, kept in the runs folder so that an interrupted sweep can be finished."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import filelock
import msgspec
from msgspec import Struct

from gpubench.config import check_setting
from gpubench.errors import DataError, UsageError
from gpubench.storage.atomic import make_folder, write_bytes, write_error

FORMAT = 1
FOLDER = "sweeps"
LARGEST = "max"  # a batch size that trials have yet to find


class Cell(Struct, frozen=True, kw_only=True):
    mode: Literal["synthetic", "train"]
    axes: dict[str, Any]  # becomes `Result.cell`
    flags: dict[str, Any]
    resolved: dict[str, Any] = {}  # what the flags came to when planned; a resume must agree
    refusal: str | None = None  # why these values cannot go together
    absent: str | None = None  # the devices that were missing when it was planned

    @property
    def repeats(self) -> int:
        return int(check_setting("repeats", self.flags.get("repeats", 1)))

    @property
    def seed(self) -> int:
        """Of the first repeat. A stored run's seed says which repeat it was."""
        return int(check_setting("seed", self.flags.get("seed", 0)))

    @property
    def problem(self) -> str | None:
        return self.refusal or self.absent


class Sweep(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    group: str
    cells: list[Cell]


class _Header(Struct):
    format: int


def sweep_path(runs_dir: Path, group: str) -> Path:
    return runs_dir / FOLDER / f"{group}.json"


def save_sweep(sweep: Sweep, runs_dir: Path) -> None:
    write_bytes(sweep_path(runs_dir, sweep.group), msgspec.json.format(msgspec.json.encode(sweep)) + b"\n")


def load_sweep(runs_dir: Path, group: str) -> Sweep:
    stored = {path.stem: path for path in sorted((runs_dir / FOLDER).glob("*.json"))}
    if group not in stored:
        hint = f"The latest is {list(stored)[-1]}." if stored else "If it is elsewhere, give --runs-dir."
        raise UsageError(f"No sweep {group!r} in {runs_dir}. {hint}")
    path = stored[group]
    try:
        contents = path.read_bytes()
        version = msgspec.json.decode(contents, type=_Header).format
        if version > FORMAT:
            raise DataError(f"{path} has sweep format {version}; this gpubench reads {FORMAT}. Upgrade it.")
        return msgspec.json.decode(contents, type=Sweep)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DataError(f"{path} is damaged: {error}. Its runs are unharmed; start a new sweep.") from error


@contextmanager
def holding(runs_dir: Path, group: str) -> Iterator[None]:
    """Keep a second process from running the same sweep. The lock ends with its process."""
    path = make_folder(runs_dir / FOLDER) / f".{group}.lock"
    lock = filelock.FileLock(path)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(f"Sweep {group} is running in another process. Wait for it, or stop it.") from None
    except OSError as error:
        raise write_error(path, error) from error
    try:
        yield
    finally:
        lock.release()
