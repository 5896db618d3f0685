"""Save, load and find stored results."""

import os
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec import NODEFAULT, structs

from gpubench.errors import DataError, UsageError
from gpubench.result import FORMAT, RESULT_FILE, Result
from gpubench.storage.atomic import write_bytes
from gpubench.storage.versioned import read_versioned

# Blocks and validation cycles are nine tenths of a result, and no verdict needs them.
_Brief = msgspec.defstruct(
    "_Brief",
    [
        (one.name, one.type, one.default if one.default_factory is NODEFAULT else one.default_factory())
        for one in structs.fields(Result)
        if one.name not in ("blocks", "validation")
    ],
    kw_only=True,
)


def to_json(result: Result) -> str:
    """One line. Numbers that are not finite become null."""
    return msgspec.json.encode(result).decode()


def save_result(result: Result) -> None:
    write_bytes(Path(result.run_dir) / RESULT_FILE, msgspec.json.format(msgspec.json.encode(result)) + b"\n")


def load_result(path: Path, *, brief: bool = False) -> Result:
    """Load a result file or a run folder; if `brief`, without its blocks and validation cycles.

    `run_dir` becomes where it is now, as folders get copied.
    """
    file = path / RESULT_FILE if path.is_dir() else path
    try:
        result = Result(**structs.asdict(read_versioned(file, _Brief if brief else Result, FORMAT)))
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}.") from error
    except ValueError as error:
        raise DataError(f"{file} is damaged or is not a result: {error}.") from error
    try:
        datetime.fromisoformat(result.started_at)
    except ValueError:
        raise DataError(f"{file} is damaged: started_at is {result.started_at!r}, not a time.") from None
    return structs.replace(result, run_dir=str(file.parent.absolute()))


def result_files(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        if RESULT_FILE in files:
            folders.clear()
            yield Path(parent, RESULT_FILE)


def load_results(folder: Path) -> tuple[list[Result], list[str]]:
    """Every run at or below `folder`, oldest first, and a message for each that could not be read."""
    results, problems = {}, []
    for file in sorted(result_files(folder)):
        try:
            result = load_result(file)
            results[result.id] = result  # a run that was copied in twice is still one run
        except DataError as error:
            problems.append(str(error))
    return sorted(results.values(), key=lambda result: (result.started_at, result.id)), problems


def find_run(reference: str, runs_dir: Path) -> Result:
    """The run that `reference` names: its folder, its result file, or its id in `runs_dir`."""
    for path in (Path(reference).expanduser(), runs_dir / reference):
        if path.is_file() or (path / RESULT_FILE).is_file():
            return load_result(path)
    raise UsageError(f"No run {reference!r}: it is neither a run folder nor an id in {runs_dir}.")
