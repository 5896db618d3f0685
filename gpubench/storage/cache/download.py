"""Download files into a folder and verify their checksums, trying each address in turn and resuming partial files."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from itertools import chain, count
from pathlib import Path
from posixpath import dirname
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from gpubench import __version__
from gpubench.errors import DownloadError, UsageError
from gpubench.storage.atomic import writing
from gpubench.storage.cache.archives import reading
from gpubench.storage.folders import user_path
from gpubench.storage.locks_and_space import readable_size, require_space, sole_writer
from gpubench.storage.progress import Progress, silent

RETRIES = 2
LONGEST_PAUSE_SECONDS = 30  # caps a server's Retry-After
CONNECT_SECONDS = 10.0
SILENCE_SECONDS = 20.0
_CHUNK_BYTES = 1 << 16
_TRANSIENT_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_NO_REPLY = {  # by the name of requests' exception
    "SSLError": "TLS failed; a private authority's certificate goes in REQUESTS_CA_BUNDLE",
    "ProxyError": "the proxy failed; check HTTPS_PROXY, HTTP_PROXY and NO_PROXY",
    "ConnectTimeout": "timed out with no answer",
    "ConnectionError": "could not connect, or was cut off or timed out with no answer",
}
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body)", re.IGNORECASE)


class SourceError(Exception):
    """A failure of one URL. It never quotes a library's message, which may contain a password."""


@dataclass(frozen=True)
class RemoteFile:
    name: str
    urls: tuple[str, ...]
    checksums: tuple[str, ...] = ()  # any one is accepted: SHA-256, or MD5 where none is published
    size: int | None = None  # only for progress and the free-space check

    @property
    def algorithm(self) -> str:
        return "md5" if len(self.checksums[0]) == 32 else "sha256"


def fetch(
    files: Sequence[RemoteFile], folder: Path, *, mirrors: Sequence[str] = (), progress: Progress = silent
) -> list[Path]:
    """Download the files that `folder` lacks and return all their paths.

    With `mirrors`, the files' own URLs are never contacted.
    """
    mirrors = [_check_mirror(mirror) for mirror in mirrors]
    failures: dict[RemoteFile, list[str]] = {}
    failed: set[str] = set()
    with writing(folder):
        if absent := [file for file in files if not (folder / file.name).exists()]:
            needed = sum(max(0, (file.size or 0) - _size_of(folder / f"{file.name}.part")) for file in absent)
            require_space(folder, needed, "The download")
        for file in files:
            path = folder / file.name
            if path.exists() and _receipt(file, path).exists():
                continue
            with sole_writer(path, progress):
                if reasons := _obtain(file, _on_mirrors(mirrors, path) or file.urls, path, failed, progress):
                    failures[file] = reasons
    if failures:
        raise DownloadError(_explain(failures, folder))
    return [folder / file.name for file in files]


def _check_mirror(mirror: str) -> str:
    """Validate a --mirror value and return it as a URL.

    The error does not quote the value, because it may contain a password.
    """
    with suppress(ValueError, OSError):
        parts = urlsplit(mirror)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in parts.path:
            return mirror
        if parts.scheme == "file" and parts.netloc in ("", "localhost"):
            return mirror
        if mirror and not parts.scheme and user_path(mirror).is_dir():
            return user_path(mirror).absolute().as_uri()
    raise UsageError(
        "--mirror must be a base URL such as https://host/path, http://host:8000 or file:///path, or a "
        "folder that exists. Percent-encode any /, ?, # or @ in a password or a path."
    )


def _on_mirrors(mirrors: Sequence[str], path: Path) -> list[str]:
    """Return a file's addresses on the mirrors: in its data set's folder first, as two sets share their file names."""
    tails = (quote(f"{path.parent.name}/{path.name}"), quote(path.name))
    bases = map(urlsplit, mirrors)
    return [base._replace(path=f"{base.path.rstrip('/')}/{tail}").geturl() for base in bases for tail in tails]


def _obtain(file: RemoteFile, urls: Sequence[str], path: Path, failed: set[str], progress: Progress) -> list[str]:
    """Download or verify one file. Return why each address failed, or an empty list on success.

    The folder of an address that fails is added to `failed`, so that later files try it last.
    """
    reasons = []
    if path.exists():  # put there by hand, or by another process while this one waited
        if _matches(file, path, progress):
            _receipt(file, path).touch()
            return []
        reasons.append(f"{path}: wrong checksum; kept as {_set_aside(path).name}")
        progress(reasons[0], 0, None, "")
    for url in sorted(urls, key=lambda url: dirname(url) in failed):
        progress(f"Trying {_without_secrets(url)}", 0, None, "")
        try:
            _download(file, url, path, progress)
            return []
        except SourceError as error:
            reasons.append(f"{_without_secrets(url)}: {error}")
            failed.add(dirname(url))
    return reasons or ["no address is known"]


def _download(file: RemoteFile, url: str, path: Path, progress: Progress) -> None:
    """Download `url` to `path`, resuming a partial file, and verify the checksum."""
    partial = path.with_name(f"{path.name}.part")
    if not file.checksums:
        partial.unlink(missing_ok=True)  # without a checksum, a resumed download cannot be verified
    while True:
        resumed = _size_of(partial) > 0
        _copy(file, url, partial, progress)
        if _matches(file, partial, progress):
            break
        partial.unlink()
        if not resumed:  # after a resume the older bytes may be at fault, so retry from the start
            raise SourceError("wrong checksum")
    with partial.open("rb") as whole:
        os.fsync(whole.fileno())
    partial.replace(path)
    _receipt(file, path).touch()


def _copy(file: RemoteFile, url: str, partial: Path, progress: Progress) -> None:
    """Append the rest of `url` to `partial`, resuming for as long as each attempt gains bytes, or raise SourceError."""
    while True:
        before = _size_of(partial)
        try:
            return _copy_once(file, url, partial, progress)
        except SourceError:
            if _size_of(partial) <= before:
                raise


def _copy_once(file: RemoteFile, url: str, partial: Path, progress: Progress) -> None:
    # Sizes are only hints, but a reply far beyond one is some other file, and could fill the disk.
    most_bytes = 2 * file.size + (16 << 20) if file.size else float("inf")
    parts, start = urlsplit(url), _size_of(partial)
    if parts.scheme == "file":
        total, chunks = 0, _file_chunks(Path(unquote(parts.path)), start)
    else:
        start, total, chunks = _request(url, start)
    first = next(chunks, b"")
    if _WEB_PAGE.match(first):  # checked before opening the partial file, to keep its contents
        raise SourceError("sent a web page, not the file")
    if not first and not start:
        raise SourceError("sent an empty reply")
    with partial.open("ab" if start else "wb") as saved:
        for chunk in chain([first], chunks):
            saved.write(chunk)
            if max(saved.tell(), total) > most_bytes:
                saved.truncate(start)
                raise SourceError(f"sent far more than the expected {readable_size(file.size or 0)}")
            progress(f"Downloading {file.name}", saved.tell(), total or file.size, "bytes")
    if _size_of(partial) < total:
        raise SourceError("the connection broke before the end")


def _file_chunks(path: Path, start: int) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            file.seek(start)
            yield from iter(lambda: file.read(_CHUNK_BYTES), b"")
    except OSError as error:
        raise SourceError(error.strerror or "cannot be read") from None


def _request(url: str, start: int) -> tuple[int, int, Iterator[bytes]]:
    """Ask for the bytes from `start` on. Return where the reply starts, the file's size or 0, and its chunks."""
    import requests
    from urllib3 import Retry

    retry = Retry(
        RETRIES,
        other=0,
        status_forcelist=_TRANSIENT_STATUSES,
        backoff_factor=2,
        raise_on_status=False,
        retry_after_max=LONGEST_PAUSE_SECONDS,
    )
    headers = {"User-Agent": f"gpubench/{__version__}", "Accept-Encoding": "identity"}
    if start:
        headers["Range"] = f"bytes={start}-"
    try:
        with requests.Session() as session:
            for scheme in ("http://", "https://"):
                session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
            response = session.get(url, headers=headers, stream=True, timeout=(CONNECT_SECONDS, SILENCE_SECONDS))
    except (OSError, ValueError) as error:
        other = f"{type(error).__name__}; check the address, the proxy and REQUESTS_CA_BUNDLE"
        raise SourceError(_NO_REPLY.get(type(error).__name__, other)) from None
    status = response.status_code
    if status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and start:
        return start, start, iter(())  # the partial file is complete or wrong; the checksum decides
    span = re.fullmatch(rf"bytes {start}-\d+/(\d*)\*?", response.headers.get("Content-Range", ""))
    if status == HTTPStatus.PARTIAL_CONTENT and span:
        return start, int(span[1] or 0), _reply_chunks(response)
    if status == HTTPStatus.OK:  # also from a server that ignores Range
        return 0, response.raw.length_remaining or 0, _reply_chunks(response)
    raise SourceError(f"HTTP {status}")


def _reply_chunks(response: Any) -> Iterator[bytes]:
    # Some servers label a .gz file as gzip-encoded. The published hashes are of the packed bytes.
    response.raw.headers.discard("Content-Encoding")
    try:
        with response:
            yield from response.iter_content(_CHUNK_BYTES)
    except OSError:
        raise SourceError("the connection broke before the end") from None


def _matches(file: RemoteFile, path: Path, progress: Progress) -> bool:
    """Return whether the file has an accepted checksum or, if none is published, is not empty."""
    if not file.checksums:
        return _size_of(path) > 0
    progress(f"Verifying {file.name}", 0, None, "")
    digest = hashlib.new(file.algorithm, usedforsecurity=False)
    with reading(path), path.open("rb") as contents:
        return hashlib.file_digest(contents, lambda: digest).hexdigest() in file.checksums


def _set_aside(path: Path) -> Path:
    """Rename a file with a wrong checksum and return its new path. It may be the user's only copy."""
    names = (path.with_name(f"{path.name}.rejected-{number}") for number in count(1))
    return path.rename(next(name for name in names if not name.exists()))


def _receipt(file: RemoteFile, path: Path) -> Path:
    """Return the empty file whose name records that this size and time passed the check, to avoid repeating it."""
    stat = path.stat()
    return path.with_name(f".{path.name}.verified-{stat.st_size}-{stat.st_mtime_ns}-{''.join(file.checksums)[:16]}")


def _size_of(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _without_secrets(url: str) -> str:
    """Return the URL without its credentials, its query and its fragment."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()


def _explain(failures: dict[RemoteFile, list[str]], folder: Path) -> str:
    """Return the error message: why each download failed, and how to supply the files by hand."""
    lines = []
    for file, reasons in failures.items():
        lines += [f"No source gave {file.name}:", *(f"  {reason}" for reason in reasons)]
    lines.append(f"Try another source with --mirror URL, or put these files in {folder} and run the command again:")
    for file in failures:
        lines += [f"  {file.name}", *(f"    from {url}" for url in file.urls[:1])]
        lines += [f"    {file.algorithm} {checksum}" for checksum in file.checksums]
    return "\n".join(lines)
