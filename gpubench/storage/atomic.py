"""Write files atomically: a reader sees either the old contents or all of the new."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from gpubench.errors import GpubenchError, RunError, UsageError
from gpubench.storage.scrubbing import scrubbed


def write_error(path: Path, error: OSError) -> GpubenchError:
    """Return the error for a failed write: a RunError for a full disk, otherwise a UsageError."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return RunError(f"No room to write {path}: {error.strerror}. Free some space.", kind="disk-full")
    return UsageError(f"Cannot write {path}: {error.strerror or error}.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn any failure to write into an error that names `path`."""
    try:
        yield
    except OSError as error:
        raise write_error(path, error) from error


def make_folder(path: Path) -> Path:
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and rename it to `path` if the block raises no exception."""
    scratch = make_folder(path.parent) / f".{path.name}.{secrets.token_hex(4)}.tmp"
    try:
        with writing(path):
            yield scratch
            with scratch.open("rb") as file:
                os.fsync(file.fileno())  # otherwise a power cut can leave an empty file under the new name
            scratch.replace(path)
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_bytes(path: Path, contents: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(contents)


def append_lines(path: Path, lines: bytes) -> None:
    """Append in one write, so that processes do not interleave. A line cut by a kill or a full disk is ended first."""
    with path.open("a+b") as file:
        size = file.tell()
        torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write((b"\n" if torn else b"") + lines)


def write_record(path: Path, record: object) -> None:
    """Write a record as indented JSON, without secrets."""
    write_bytes(path, msgspec.json.format(msgspec.json.encode(scrubbed(record))) + b"\n")
