"""Read tar archives in one pass, within a size limit. Links, devices and sparse files are ignored."""

import gzip
import os
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

from gpubench.errors import DataError
from gpubench.storage.atomic import writing
from gpubench.storage.locks_and_space import readable_size, require_space
from gpubench.storage.progress import Progress, silent

MAX_READ_BYTES = 500 * 10**6  # what is read at once is held in memory
# Images compress little, so a limit on the expansion ratio stops a decompression bomb early.
MAX_EXPANSION = 100
ALWAYS_ALLOWED_BYTES = 10**9
_GZIP_MAGIC = b"\x1f\x8b"


def _maybe_gzipped(file: BufferedReader) -> IO[bytes]:
    """Return a stream that decompresses `file` if it is gzipped.

    The contents decide, because browsers may decompress a .gz file and keep its name.
    """
    return cast(IO[bytes], gzip.GzipFile(fileobj=file)) if file.peek().startswith(_GZIP_MAGIC) else file


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any failure to read or decompress `path` into an error that names it."""
    try:
        yield
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, RecursionError) as error:
        raise DataError(f"{path} is damaged or cut short ({error}). Get a fresh copy.") from error
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from error


def read_limited(path: Path, limit_bytes: int, what: str) -> bytes:
    """Return the contents of a file, decompressed if it is gzipped. Refuse more than the limit for `what`."""
    with reading(path), path.open("rb") as file:
        contents = _maybe_gzipped(file).read(limit_bytes + 1)
    if len(contents) > limit_bytes:
        raise DataError(f"{path} holds over {readable_size(limit_bytes)}, which is the limit for {what}.")
    return contents


def first_bytes(path: Path) -> bytes:
    """Return enough of a file's start to tell its format, or nothing if it is no readable file."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return b""
    with reading(path), path.open("rb") as file:
        return file.read(12)


class _CheckedStream:
    """A stream for tarfile that limits read sizes and records whether tar's end marker was read.

    tarfile trusts the size that a header declares, and treats a damaged header as the end of the archive.
    """

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self.seek, self.tell = stream, stream.seek, stream.tell
        self.at_end_marker = False

    def read(self, size: int) -> bytes:
        if not 0 <= size <= MAX_READ_BYTES:
            raise tarfile.ReadError(f"a header claims {size:,} bytes, and the limit is {MAX_READ_BYTES:,}")
        data = self.stream.read(size)
        self.at_end_marker = data == bytes(tarfile.BLOCKSIZE)
        return data


def _regular_files(archive: Path, progress: Progress) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    """Yield the header of each regular file. The archive's checksum is verified only when the iterator is exhausted."""
    with archive.open("rb") as file:
        size, source = archive.stat().st_size, _CheckedStream(_maybe_gzipped(file))
        limit = max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * size)
        too_large = DataError(
            f"{archive} unpacks to over {readable_size(limit)}, the limit for an archive of its size. "
            "If you trust it, unpack it and use --data-dir."
        )
        with tarfile.TarFile(fileobj=cast(Any, source)) as tar:
            for member in iter(tar.next, None):
                cast(Any, tar).members.clear()  # tarfile would keep every header
                if not 0 <= member.size <= limit - member.offset_data:
                    raise too_large
                if member.isfile() and not member.issparse():
                    yield tar, member
                progress(f"Reading {archive.name}", file.tell(), size, "bytes")
        if not source.at_end_marker:
            raise tarfile.ReadError("it ends without tar's end marker")
        while source.stream.read(1 << 20):  # gzip checks its CRC at the very end
            if source.tell() > limit:
                raise too_large
        progress(f"Reading {archive.name}", size, size, "bytes")


def members(archive: Path, keep: Callable[[str], bool], progress: Progress = silent) -> Iterator[tuple[str, bytes]]:
    """Yield the name, without `./`, and the contents of each file whose name `keep` accepts, in the archive's order."""
    with reading(archive):
        for tar, member in _regular_files(archive, progress):
            name = str(PurePosixPath(member.name))
            if keep(name) and (contents := tar.extractfile(member)):
                yield name, contents.read()


def unpack(archive: Path, folder: Path, progress: Progress = silent) -> None:
    """Write the archive's regular files below `folder`. The caller marks the folder as complete."""
    with reading(archive):
        require_space(folder, archive.stat().st_size, f"Unpacking {archive.name}")
        for tar, member in _regular_files(archive, progress):
            try:
                with writing(folder / member.name):
                    tar.extract(member, folder, set_attrs=False, filter="data")
            except tarfile.FilterError as error:
                raise DataError(f"{archive} is refused: {error}.") from error
