"""A sweep's plan, kept in the runs folder so that an interrupted sweep can be finished."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from gpubench.analysis.sweep.cells import label_of
from gpubench.config import check_setting
from gpubench.errors import UsageError
from gpubench.storage.atomic import write_record
from gpubench.storage.locks_and_space import sole_owner
from gpubench.storage.runs.store import RunStore, relative_name
from gpubench.storage.versioned import read_versioned

FORMAT = 1
LARGEST = "max"  # a batch size that trials have yet to find


class SweepCell(Struct, frozen=True, kw_only=True):
    """One combination of the values on a sweep's axes."""

    mode: Literal["synthetic", "train"]
    axes: dict[str, Any]  # becomes `Result.cell`
    flags: dict[str, Any]
    resolved: dict[str, Any] = {}  # the settings as resolved when planned; a resume must find the same
    refusal: str | None = None  # why these values cannot go together
    absent: str | None = None  # the error, if its devices were missing when it was planned

    @property
    def repeats(self) -> int:
        return int(check_setting("repeats", self.flags.get("repeats", 1)))

    @property
    def seed(self) -> int:
        """The first repeat's seed. Repeat i uses seed + i, which is how stored runs are matched to repeats."""
        return int(check_setting("seed", self.flags.get("seed", 0)))

    @property
    def seeks_batch(self) -> bool:
        return self.flags.get("batch_size") == LARGEST

    @property
    def label(self) -> str:
        return label_of(self.axes) or self.mode

    @property
    def problem(self) -> str | None:
        return self.refusal or self.absent


class Sweep(Struct, frozen=True, kw_only=True, tag_field="kind", tag="sweep"):
    format: int = FORMAT
    group: str
    cells: list[SweepCell]


def save_sweep(sweep: Sweep, runs_dir: Path) -> None:
    write_record(RunStore(runs_dir).file("sweep", sweep.group), sweep)


def load_sweep(runs_dir: Path, name: str) -> Sweep:
    """Load the sweep with this id, or latest, latest~N, or tag:NAME for the newest with that tag."""
    store = RunStore(runs_dir)
    files = store.files("sweep")
    if (file := store.file("sweep", name)) in files:
        return _read(file)
    if (relative := relative_name(name)) is None:
        raise UsageError(f"No sweep {name!r} in {runs_dir}. Give its id or latest, and --runs-dir if it is elsewhere.")
    fitting = [file for file in files if relative.tag is None or relative.tag in _tags(_read(file))]
    return _read(store.pick(relative, fitting, "sweeps"))


def _tags(sweep: Sweep) -> set[str | None]:
    return {cell.flags.get("tag") or cell.resolved.get("tag") for cell in sweep.cells}


def _read(path: Path) -> Sweep:
    return read_versioned(path, Sweep, FORMAT, "a sweep's plan", "Its runs are unharmed; start a new sweep.")


def locking(runs_dir: Path, group: str) -> AbstractContextManager[None]:
    """Lock the sweep, so that no second process runs it."""
    refusal = f"Sweep {group} is running in another process. Wait for it, or stop it."
    return sole_owner(RunStore(runs_dir).file("sweep", group).with_name(f".{group}.lock"), refusal)
