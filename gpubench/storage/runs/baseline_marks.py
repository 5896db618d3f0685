"""Store the marks made by `check --accept` and `--retire`.

They are kept in the runs folder, so a copy includes them.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msgspec import Struct, structs

from gpubench.storage.atomic import write_record
from gpubench.storage.locks_and_space import sole_writer
from gpubench.storage.runs.times import in_utc
from gpubench.storage.versioned import read_versioned

MARKS_FILE = "marks.json"
FORMAT = 1


class Mark(Struct, frozen=True, kw_only=True):
    """A user's decision on a series: `accept` starts a new baseline at a night, and `retire` ends the series after one.

    A mark stores the night's start time, not the time of marking, so the clocks of two machines need not agree.
    """

    action: Literal["accept", "retire"]
    series: str
    night: str  # the night's `started_at`
    label: str = ""  # only for people who read the file

    def restarts(self, started_at: str) -> bool:
        """Return whether a night belongs to the new baseline. A retired series that runs again starts one too."""
        return started_at >= self.night if self.action == "accept" else started_at > self.night


class _Stored(Struct):
    format: int
    marks: list[Mark]


def _in_utc(mark: Mark) -> Mark:
    """Return the mark with its time in the format that loaded results use."""
    with suppress(ValueError):
        return structs.replace(mark, night=in_utc(mark.night))
    return mark


def load_marks(runs_dir: Path) -> list[Mark]:
    """Return the folder's marks, oldest first."""
    file = runs_dir / MARKS_FILE
    if not os.path.exists(file):  # noqa: PTH110 - Path.exists can raise
        return []
    advice = "Mend it, or delete it and repeat each --accept and --retire."
    return [_in_utc(mark) for mark in read_versioned(file, _Stored, FORMAT, "a list of marks", advice).marks]


def add_marks(runs_dir: Path, marks: Sequence[Mark]) -> None:
    """Append marks to the file, under a lock. A repeated mark moves to the end."""
    file = runs_dir / MARKS_FILE
    with sole_writer(file):
        write_record(file, _Stored(FORMAT, [*(old for old in load_marks(runs_dir) if old not in marks), *marks]))
