"""Copy the bytes at a URL into a partial file, resuming where that file ends."""

import re
from collections.abc import Iterator
from http import HTTPStatus
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from gpubench import __version__
from gpubench.storage.locks_and_space import readable_size
from gpubench.storage.progress import Progress

if TYPE_CHECKING:
    import requests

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


class SourceDown(SourceError):
    """The server or the connection failed, so the server's other addresses are not worth trying."""


def without_secrets(url: str, *, keep_query: bool = False) -> str:
    """Return the URL without its credentials, its fragment and, by default, its query."""
    parts = urlsplit(url)
    query = parts.query if keep_query else ""
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query=query, fragment="").geturl()


def size_of(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def copy(url: str, partial: Path, name: str, size_hint: int | None, progress: Progress) -> None:
    """Append the rest of `url` to `partial`, resuming for as long as each attempt gains bytes, or raise SourceError."""
    while True:
        before = size_of(partial)
        try:
            return _copy_once(url, partial, name, size_hint, progress)
        except SourceDown:
            if size_of(partial) <= before:
                raise


def _copy_once(url: str, partial: Path, name: str, size_hint: int | None, progress: Progress) -> None:
    # Sizes are only hints, but a reply far beyond one is some other file, and could fill the disk.
    most_bytes = 2 * size_hint + (16 << 20) if size_hint else float("inf")
    parts, start = urlsplit(url), size_of(partial)
    if parts.scheme == "file":
        total, chunks = 0, _file_chunks(Path(unquote(parts.path)), start)
    else:
        start, total, chunks = _request(url, start)
    first = next(chunks, b"")
    if _WEB_PAGE.match(first):  # checked before opening the partial file, to keep its contents
        raise SourceError("sent a web page, not the file")
    if not first and not start:
        raise SourceError("sent an empty reply")
    with partial.open("ab" if start else "wb") as file:
        for chunk in chain([first], chunks):
            file.write(chunk)
            if max(file.tell(), total) > most_bytes:
                file.truncate(start)
                raise SourceError(f"sent far more than the expected {readable_size(size_hint or 0)}")
            progress(f"Downloading {name}", file.tell(), total or size_hint, "bytes")
    if size_of(partial) < total:
        raise SourceDown("the connection broke before the end")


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
        raise SourceDown(_NO_REPLY.get(type(error).__name__, other)) from None
    status = response.status_code
    if status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and start:
        return start, start, iter(())  # the partial file is complete or wrong; the checksum decides
    span = re.fullmatch(rf"bytes {start}-\d+/(\d*)\*?", response.headers.get("Content-Range", ""))
    if status == HTTPStatus.PARTIAL_CONTENT and span:
        return start, int(span[1] or 0), _reply_chunks(response)
    if status == HTTPStatus.OK:  # also from a server that ignores Range
        return 0, response.raw.length_remaining or 0, _reply_chunks(response)
    raise (SourceDown if status in _TRANSIENT_STATUSES else SourceError)(f"HTTP {status}")


def _reply_chunks(response: "requests.Response") -> Iterator[bytes]:
    # Some servers label a .gz file as gzip-encoded. The published hashes are of the packed bytes.
    response.raw.headers.discard("Content-Encoding")
    try:
        with response:
            yield from response.iter_content(_CHUNK_BYTES)
    except OSError:
        raise SourceDown("the connection broke before the end") from None
