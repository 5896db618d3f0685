"""Save, load and find stored results."""

import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from gpubench.errors import DataError, UsageError
from gpubench.result import FORMAT, RESULT_FILE, Result
from gpubench.storage.atomic import write_bytes


class _Header(Struct):
    format: int


def to_json(result: Result) -> str:
    """One line. Numbers that are not finite become null."""
    return msgspec.json.encode(result).decode()


def save_result(result: Result) -> None:
    write_bytes(Path(result.run_dir) / RESULT_FILE, msgspec.json.format(msgspec.json.encode(result)) + b"\n")


def load_result(path: Path) -> Result:
    """Load a result file or a run folder. `run_dir` becomes where it is now, as folders get copied."""
    file = path / RESULT_FILE if path.is_dir() else path
    try:
        contents = file.read_bytes().removeprefix(b"\xef\xbb\xbf")
        version = msgspec.json.decode(contents, type=_Header).format
        if version > FORMAT:
            raise DataError(
                f"{file} has result format {version}; this gpubench reads up to {FORMAT}. Upgrade gpubench."
            )
        result = msgspec.json.decode(contents, type=Result)
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}.") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DataError(f"{file} is damaged or is not a result: {error}.") from error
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
