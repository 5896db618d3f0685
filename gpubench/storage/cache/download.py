"""Download files into a folder and verify their checksums, trying each source in turn."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from urllib.parse import quote, urlsplit

from gpubench.errors import DownloadError, UsageError
from gpubench.storage.atomic import write_error
from gpubench.storage.cache.archives import reading
from gpubench.storage.cache.transfer import SourceDown, SourceError, copy, size_of, without_secrets
from gpubench.storage.folders import user_path
from gpubench.storage.locks_and_space import require_space, sole_writer
from gpubench.storage.progress import Progress, silent


@dataclass(frozen=True)
class RemoteFile:
    name: str
    urls: tuple[str, ...]
    sha256: tuple[str, ...] = ()  # any one is accepted
    md5: str | None = None  # used where no SHA-256 is published
    size: int | None = None  # only for progress and the free-space check

    @property
    def checksums(self) -> tuple[str, ...]:
        return self.sha256 or ((self.md5,) if self.md5 else ())


def fetch(
    files: Sequence[RemoteFile], folder: Path, *, mirrors: Sequence[str] = (), progress: Progress = silent
) -> list[Path]:
    """Download the files that `folder` lacks and return all their paths.

    With `mirrors`, the files' own URLs are never contacted.
    """
    mirrors = [check_mirror(mirror) for mirror in mirrors]
    failures: dict[RemoteFile, list[str]] = {}
    unreliable: set[str] = set()
    try:
        if absent := [file for file in files if not (folder / file.name).exists()]:
            needed = sum(max(0, (file.size or 0) - size_of(_partial(folder / file.name))) for file in absent)
            require_space(folder, needed, "The download")
        for file in (file for file in files if not _has_receipt(file, folder / file.name)):
            with sole_writer(folder / file.name, progress):
                if reasons := _obtain(file, folder, mirrors, unreliable, progress):
                    failures[file] = reasons
    except OSError as error:
        raise write_error(folder, error) from error
    if failures:
        raise DownloadError(_explain(failures, folder, bool(mirrors)))
    return [folder / file.name for file in files]


def check_mirror(mirror: str) -> str:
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


def _partial(path: Path) -> Path:
    return path.with_name(f"{path.name}.part")


def _obtain(
    file: RemoteFile, folder: Path, mirrors: Sequence[str], unreliable: set[str], progress: Progress
) -> list[str]:
    """Download or verify one file. Return why each source failed, or an empty list on success.

    Sources that are down are added to `unreliable`, so that later files try them last.
    """
    path = folder / file.name
    if _has_receipt(file, path):  # another process fetched it while this one waited
        return []
    reasons = []
    if path.exists():
        if _matches(file, path, progress):
            _receipt(file, path).touch()
            return []
        reasons.append(f"{path}: wrong checksum; kept as {_set_aside(path).name}")
        progress(reasons[0], 0, None, "")
    sources = _sources(file, folder, mirrors)
    for source in sorted(sources, key=lambda source: source in unreliable):
        for url in sources[source]:
            try:
                _download(file, url, path, progress)
                return []
            except SourceError as error:
                reasons.append(f"{without_secrets(url)}: {error}")
                if isinstance(error, SourceDown):
                    unreliable.add(source)
                    progress(reasons[-1], 0, None, "")
                    break
    return reasons or ["no address is known"]


def _sources(file: RemoteFile, folder: Path, mirrors: Sequence[str]) -> dict[str, list[str]]:
    """Return the URLs to try, in order, grouped by their mirror or base URL."""
    sources: dict[str, list[str]] = {}
    for mirror in mirrors:
        base = urlsplit(mirror)
        tails = (f"{folder.name}/{file.name}", file.name)  # MNIST and Fashion-MNIST share file names
        sources[mirror] = [base._replace(path=f"{base.path.rstrip('/')}/{quote(t)}").geturl() for t in tails]
    for url in () if mirrors else file.urls:
        sources.setdefault(url.rpartition("/")[0], []).append(url)
    return sources


def _download(file: RemoteFile, url: str, path: Path, progress: Progress) -> None:
    """Download `url` to `path`, resuming a partial file, and verify the checksum."""
    partial = _partial(path)
    if not file.checksums:
        partial.unlink(missing_ok=True)  # without a checksum, a resumed download cannot be verified
    while True:
        resumed = size_of(partial) > 0
        copy(url, partial, file.name, file.size, progress)
        if _matches(file, partial, progress):
            break
        partial.unlink()
        if not resumed:  # after a resume the older bytes may be at fault, so retry from the start
            raise SourceError("wrong checksum")
    with partial.open("rb") as whole:
        os.fsync(whole.fileno())
    partial.replace(path)
    _receipt(file, path).touch()


def _matches(file: RemoteFile, path: Path, progress: Progress) -> bool:
    """Return whether the file has an accepted checksum or, if none is published, is not empty."""
    if not file.checksums:
        return size_of(path) > 0
    progress(f"Verifying {file.name}", 0, None, "")
    digest = hashlib.sha256() if file.sha256 else hashlib.md5(usedforsecurity=False)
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


def _has_receipt(file: RemoteFile, path: Path) -> bool:
    return path.exists() and _receipt(file, path).exists()


def _explain(failures: dict[RemoteFile, list[str]], folder: Path, mirrored: bool) -> str:
    """Return the error message: why each download failed, and how to supply the files by hand."""
    lines = []
    for file, reasons in failures.items():
        lines += [f"No source gave {file.name}:", *(f"  {reason}" for reason in reasons)]
    retry = "another --mirror" if mirrored else "--mirror URL"
    lines.append(f"Try {retry}, or put these files in {folder} and run the command again:")
    for file in failures:
        lines.append(f"  {file.name}")
        lines += [f"    from {without_secrets(url, keep_query=True)}" for url in file.urls[:1]]
        if file.checksums:
            lines.append(f"    {'SHA-256' if file.sha256 else 'MD5'} {' or '.join(file.checksums)}")
    return "\n".join(lines)
