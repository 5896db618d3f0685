"""Find what a runs folder holds, by name: runs, groups, sweeps and hardware reports.

A name is a path, an id, or a relative name: `latest`, `latest~N`, `tag:NAME`, `hardware` or `hardware~N`.
A file or a run that really has such a name wins.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from gpubench.errors import DataError, UsageError, unknown_name
from gpubench.result import RESULT_FILE, Result
from gpubench.storage import folders
from gpubench.storage.runs.history import History, Unreadable, load_history, up_to
from gpubench.storage.runs.results import load_result, result_files
from gpubench.storage.runs.times import time_of

Kind = Literal["sweep", "hardware"]  # what is stored as one file, beside the runs' folders
FOLDERS: dict[Kind, str] = {"sweep": "sweeps", "hardware": "hardware"}
TRAINED = ("train",)
# The settings that may name a run, and the modes of the runs that can serve.
RUN_SETTINGS = {"config": ("train", "synthetic"), "weights": TRAINED}
_FILE_NAMES: dict[Kind, str] = {"sweep": "*.json", "hardware": "*-hardware-*.json"}

_Item = TypeVar("_Item")


class RelativeName(NamedTuple):
    text: str
    back: int = 0  # the N of latest~N
    tag: str | None = None


def relative_name(text: str, newest: str = "latest") -> RelativeName | None:
    """Parse a relative name, in which the word `newest` stands for the newest. Return None for any other text."""
    match = re.fullmatch(rf"{newest}(?:~([0-9]{{1,9}}))?|tag:(.*)", text, re.DOTALL)
    return RelativeName(text, int(match[1] or 0), match[2]) if match else None


@dataclass(frozen=True)
class Selection:
    results: list[Result]  # oldest first, never empty
    paths: list[Path]  # the files and folders that were named
    folders: list[Path]  # those of them that are folders of runs
    skipped: list[str]  # a message for each result that could not be read


@dataclass(frozen=True)
class RunStore:
    runs_dir: Path  # where ids are looked up; its runs are read at most once
    brief: bool = True  # leave the blocks and validation cycles out of a folder's runs, which is much faster

    @cached_property
    def history(self) -> History:
        return load_history(self.runs_dir, brief=self.brief)

    def path(self, name: str) -> Path | None:
        """Return the file or folder of this name: as it is typed, or else in the runs folder."""
        if not name:
            raise UsageError("A name is empty. Name a result file, a run, a group or a folder.")
        return next(filter(os.path.lexists, (folders.user_path(name), self.runs_dir / name)), None)

    def run(self, name: str, modes: Collection[str] = TRAINED) -> Result:
        """Load one run, named by its folder, its result file, its id, or a relative name among runs of `modes`."""
        path = self.path(self.pinned(name, modes))
        if path is None or _is_folder_of_runs(path):
            raise UsageError(f"No run {name!r}: it is neither a run folder nor an id in {self.runs_dir}.")
        return load_result(path)

    def pinned(self, name: str, modes: Collection[str] = TRAINED) -> str:
        """Return the folder of the newest run that a relative name stands for. Any other name is returned as it is."""
        if (relative := relative_name(name)) is None or self.path(name):
            return name
        run = self._relative_runs(relative, modes)[-1]
        self._refuse_newer_damage(relative, run, {other.group for other in self.history.results} - {run.group})
        return run.run_dir

    def select(self, names: Sequence[str], warn: Callable[[str], None], tag: str | None = None) -> Selection:
        """Return the runs that `names` stand for, or with none, all in the runs folder. Warn of unreadable ones."""
        paths = {name: self.path(name) for name in names}
        found = [load_history(path, brief=self.brief) if path else self._by_id(name) for name, path in paths.items()]
        found = found or [self.history]
        distinct = {result.id: result for history in found for result in history.results}
        results = sorted(distinct.values(), key=lambda result: (result.started_at, result.id))
        skipped = {file.message: file for history in found for file in history.unreadable}
        results = _usable(results, [*skipped.values()], ", ".join(names) or self.runs_dir, tag, warn)
        named = [path for path in paths.values() if path]
        return Selection(results, named, list(filter(_is_folder_of_runs, named)), list(skipped))

    def past(self, now: datetime, tag: str | None, warn: Callable[[str], None]) -> History:
        """Return the runs folder's runs up to `now`, of any tag. Raise if none has `tag`. Warn of unreadable ones."""
        history = up_to(now, self.history)
        _usable(history.results, [file for file in history.unreadable if file.may_have(tag)], self.runs_dir, tag, warn)
        return history

    def file(self, kind: Kind, stored_id: str) -> Path:
        """Return where the sweep or hardware report with this id is stored."""
        return self.runs_dir / FOLDERS[kind] / f"{stored_id}.json"

    def files(self, kind: Kind) -> list[Path]:
        """Return the files of the sweeps or hardware reports, oldest first."""
        return _files_in(self.runs_dir / FOLDERS[kind], kind)

    def hardware_files(self, names: Sequence[str]) -> list[Path]:
        """Return the files that `names` stand for if they are hardware reports, or [] if they are something else.

        A folder that has reports and no runs stands for its newest report. With no names, that is the runs folder.
        """
        files = [self._hardware_file(name) for name in names or [str(self.runs_dir)]]
        if any(files) and None in files:
            other = names[files.index(None)]
            raise UsageError(f"{other!r} is not a hardware report, and those cannot be mixed with runs. Name one kind.")
        return [file for file in files if file]

    def _hardware_file(self, name: str) -> Path | None:
        path = self.path(name) or self.file("hardware", name)
        if os.path.isfile(path):  # noqa: PTH113 - Path.is_file can raise
            return path if _is_hardware_report(path) else None
        if any(result_files(path)):
            return None
        if (relative := relative_name(name, "hardware")) and relative.tag is None:
            return self.pick(relative, self.files("hardware"), "hardware reports")
        files = RunStore(path).files("hardware") or _files_in(path, "hardware")
        return files[-1] if files else None

    def _by_id(self, name: str) -> History:
        """Return the runs that an id or a relative name stands for, and the unreadable ones that may be among them."""
        runs, lost = [run for run in self.history.results if name in (run.id, run.group)], self.history.unreadable
        if not runs and (relative := relative_name(name)):
            runs = self._relative_runs(relative)
            groups, tags = {None, *(run.group for run in runs)}, {relative.tag} - {None}
            return History(runs, [file for file in lost if file.group in groups or file.tag in tags])
        if not runs and name not in (file.group for file in lost):
            raise UsageError(
                f"{name!r} is not a file or a folder, nor the id of a run or group in {self.runs_dir}. "
                "`gpubench report` alone lists the runs there."
            )
        return History(runs, [file for file in lost if file.group in (None, name)])

    def _relative_runs(self, name: RelativeName, modes: Collection[str] = ()) -> list[Result]:
        """Return the runs of a tag, or those of one group, oldest first. With `modes`, other modes do not count.

        `latest~N` counts groups, so that the repeats of one command are one step.
        """
        runs = [run for run in up_to(datetime.now(UTC), self.history).results if not modes or run.mode in modes]
        noun = f"{' or '.join(modes)} runs".strip()
        if name.tag is not None:
            return _tagged(runs, name.tag, f"{noun} in {self.runs_dir}")
        group = self.pick(name, list(dict.fromkeys(run.group for run in reversed(runs)))[::-1], noun)
        found = [run for run in runs if run.group == group]
        self._refuse_newer_damage(name, found[-1], {run.group for run in self.history.results})
        return found

    def pick(self, name: RelativeName, oldest_first: Sequence[_Item], noun: str) -> _Item:
        """Return the item that is `name.back` places before the newest."""
        if name.back >= len(oldest_first):
            furthest = f"{name.text.partition('~')[0]}~{len(oldest_first) - 1}".removesuffix("~0")
            hint = f"The oldest is {furthest}." if oldest_first else "If they are elsewhere, give --runs-dir."
            raise UsageError(f"{name.text} names none of the {noun} in {self.runs_dir}. {hint}")
        return oldest_first[-1 - name.back]

    def _refuse_newer_damage(self, name: RelativeName, run: Result, counted: Collection[str]) -> None:
        """Raise if the name may mean a run that cannot be read: an older one must not stand in for it unnoticed."""
        for file in self.history.unreadable:
            may_fit = file.group is None or (file.group not in counted and name.tag in (None, file.tag))
            if may_fit and file.time > time_of(run.started_at):
                raise DataError(f"Cannot tell which run {name.text} is. {file.message} Name a run by its id.")


def with_run_folders(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flags with relative names replaced by folders. This comes first: each new run would move `latest`."""
    store = RunStore(folders.runs_dir(flags.get("runs_dir")))
    named = [name for name in RUN_SETTINGS if isinstance(flags.get(name), str)]
    return {**flags, **{name: store.pinned(flags[name], RUN_SETTINGS[name]) for name in named}}


def _usable(
    runs: list[Result], skipped: list[Unreadable], source: object, tag: str | None, warn: Callable[[str], None]
) -> list[Result]:
    """Warn of the `skipped` files, and return the runs that `tag` selects. Raise if there are none."""
    if not runs and len(skipped) == 1:
        raise DataError(skipped[0].message)
    for file in skipped:
        warn(f"Skipped: {file.message}")
    if not runs:
        raise UsageError(
            f"No readable results in {source}. Run `gpubench train` first, or point --runs-dir at a folder of runs."
        )
    return runs if tag is None else _tagged(runs, tag, f"runs in {source}")


def _is_folder_of_runs(path: Path) -> bool:
    return path.is_dir() and not os.path.lexists(path / RESULT_FILE)


def _tagged(runs: list[Result], tag: str, noun: str) -> list[Result]:
    if tag not in (tags := {run.tag for run in runs if run.tag}):
        hint = unknown_name("tag", tag, tags) if tags else "None has a tag; --tag gives a run one."
        raise UsageError(f"tag:{tag} names none of the {noun}. {hint}")
    return [run for run in runs if run.tag == tag]


def _files_in(folder: Path, kind: Kind) -> list[Path]:
    """Return a folder's files of one kind: by the second in their ids, and within one by the time of writing."""
    with suppress(OSError):
        files = folder.glob(_FILE_NAMES[kind])
        return sorted(files, key=lambda file: (file.stem.rpartition("-")[0], file.lstat().st_mtime_ns))
    return []


def _is_hardware_report(file: Path) -> bool:
    """Tell a report by its `kind`, or by `verdict` if it was stored without one. A damaged file is told by its name."""
    with suppress(OSError, ValueError, RecursionError):
        keys = json.loads(file.read_bytes())
        return isinstance(keys, dict) and keys.get("kind", "hardware" if "verdict" in keys else "run") == "hardware"
    return file.match(_FILE_NAMES["hardware"])
