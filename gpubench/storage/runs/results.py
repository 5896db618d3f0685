"""Save and load results, and list their files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import NODEFAULT, structs

from gpubench.errors import DataError
from gpubench.result import FORMAT, LOG_FILE, RESULT_FILE, Result
from gpubench.storage.atomic import write_record
from gpubench.storage.runs.times import in_utc
from gpubench.storage.scrubbing import scrub, scrubbed
from gpubench.storage.versioned import read_versioned

_OTHER_WORKERS_LOG = re.compile(r"worker-\d+\.log")
_RUN_NAME = re.compile(r"\d{8}-\d{6}-.")

# A result without its blocks and validation cycles, which are most of its size and unused by `check`.
_Brief = msgspec.defstruct(
    "_Brief",
    [
        (field.name, field.type, field.default if field.default_factory is NODEFAULT else field.default_factory())
        for field in structs.fields(Result)
        if field.name not in ("blocks", "validation")
    ],
    kw_only=True,
)


def to_json(result: Result) -> str:
    """Return the result as one line of JSON. Numbers that are not finite become null."""
    return msgspec.json.encode(scrubbed(result)).decode()


def save_result(result: Result) -> None:
    write_record(Path(result.run_dir) / RESULT_FILE, result)


def load_result(path: Path, *, brief: bool = False) -> Result:
    """Load a result file or a run folder; with `brief`, leave out its blocks and validation cycles.

    `run_dir` is set to the folder's present location, because folders get copied.
    """
    file = path / RESULT_FILE if os.path.isdir(path) else path  # noqa: PTH112 - Path.is_dir can raise
    result = Result(**structs.asdict(read_versioned(file, _Brief if brief else Result, FORMAT, "a result")))
    try:
        started_at = in_utc(result.started_at)
    except ValueError:
        raise DataError(f"{file} is damaged: started_at is {result.started_at!r}, not a time.") from None
    # The process that stored it may not have known the secrets that this one does.
    failure = result.error and structs.replace(result.error, message=scrub(result.error.message))
    return structs.replace(result, started_at=started_at, run_dir=str(file.parent.absolute()), error=failure)


def result_files(path: Path) -> Iterator[Path]:
    """Yield `path` if it is a file, or else the result file of each run at or below it, following symbolic links.

    A run folder without a result, an unreadable folder and a broken link each yield the path that the result would
    have. Loading that path fails, so the run is reported instead of being silently skipped.
    """
    if os.path.isdir(path):  # noqa: PTH112
        yield from _result_files(path, [Path(os.path.realpath(path))])
    elif os.path.lexists(path):
        yield path


def _result_files(folder: Path, roots: list[Path]) -> Iterator[Path]:
    try:
        with os.scandir(folder) as listing:
            entries = {entry.name: entry for entry in listing}
    except NotADirectoryError:
        return
    except OSError:
        yield folder / RESULT_FILE
        return
    if RESULT_FILE in entries:
        yield folder / RESULT_FILE
        return
    found: list[Path] = []
    for name, entry in sorted(entries.items()):
        if entry.is_symlink():
            target = Path(os.path.realpath(entry))
            if not any(target.is_relative_to(root) or root.is_relative_to(target) for root in roots):
                roots.append(target)
                found += _result_files(folder / name, roots)
            elif not os.access(target, os.F_OK) and _RUN_NAME.match(name):
                found.append(folder / name / RESULT_FILE)
        elif entry.is_dir() and name != "lost+found":  # only root may list lost+found
            found += _result_files(folder / name, roots)
    of_other_host = any(map(_OTHER_WORKERS_LOG.fullmatch, entries))  # only the chief's host stores the result
    was_a_run = LOG_FILE in entries or (_RUN_NAME.match(folder.name) and not of_other_host)
    yield from found or ([folder / RESULT_FILE] if was_a_run else [])
