"""Check every image by decoding it once, so that training never meets an unreadable one, and store its digest."""

import hashlib
import io
import os
import re
import shutil
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct
from PIL import Image

from gpubench.datasets.declaration import DataRequest
from gpubench.datasets.formats.images import DamageError, open_image
from gpubench.datasets.formats.tfrecords import parse_example, read_records
from gpubench.datasets.locate import as_text
from gpubench.storage.atomic import make_folder, replacing, write_bytes
from gpubench.storage.cache.archives import reading
from gpubench.storage.cache.packs import cached_folder, newest_pack, stamp
from gpubench.system.machine import usable_cores

MAX_FILE_BYTES = 500 * 10**6  # a file is held in memory
JPEG_MAGIC = b"\xff\xd8\xff"
PNG_MAGIC = b"\x89PNG\r\n\x1a\n"
_JPEG_SEGMENT = re.compile(rb"\xff+([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # its marker and length
_PNG_BIT_DEPTH = 24  # its offset in the file
# Unsupported image formats. They count as images, so that they are reported instead of ignored.
UNREAD_SUFFIXES = (".avif", ".dcm", ".heic", ".heif", ".jp2", ".jxl", ".pbm", ".pgm", ".ppm")
_SCAN_FILE = "findings.json"
_SCAN_FORMAT = 3

Item = TypeVar("Item")
Found = TypeVar("Found")


class Checked(Struct, frozen=True, array_like=True, gc=False):
    """The result of checking one image: the digest of its bytes, or the problem with it."""

    digest: str = ""
    problem: str = ""
    copy: str = ""  # the file for TensorFlow to read instead
    label: int = 0  # as stored in the shard, before the label base is subtracted
    lost: bool = False  # a record at or after damage that ends its shard


def scan_files(
    request: DataRequest, name: str, root: Path, paths: list[Path], *, shards: bool = False
) -> tuple[Callable[[], dict[Path, list[Checked]]], str]:
    """Check the images, or `shards`, that are new, changed or damaged since the last scan of `root`.

    Return a function that reads what was found for each image in each file, and the scan's stamp.
    """
    paths = sorted(paths, key=str)  # as in the stamp, so that another order of the same files finds the same scan
    closed = {path for path in paths if not os.access(path, os.R_OK)}
    version = stamp((path for path in paths if path not in closed), _SCAN_FORMAT, shards, sorted(closed))
    name, root_mark = f"{name}-scan", f"root-{stamp([], _SCAN_FORMAT, shards, str(root))}"
    unit = "shards" if shards else "images"

    def read(folder: Path) -> list[tuple[str, list[Checked]]]:
        return msgspec.json.decode((folder / _SCAN_FILE).read_bytes(), type=list[tuple[str, list[Checked]]])

    def fill(folder: Path) -> None:
        copies, stamps = folder / "converted", {path: "" if path in closed else stamp([path]) for path in paths}
        last = newest_pack(request.cache_dir, name, root_mark)
        known = {key: checks for key, checks in (read(last) if last else ()) if all(check.digest for check in checks)}
        found = {path: [_kept(check, copies) for check in known[key]] for path, key in stamps.items() if key in known}
        fresh = [path for path in paths if path not in found]
        checked = map(_check_shard, fresh) if shards else on_all_cores(lambda path: [_check_file(path, copies)], fresh)
        for done, (path, checks) in enumerate(zip(fresh, checked, strict=True), start=1):
            found[path] = checks
            request.progress(f"Checking {unit}", done, len(fresh), unit)
        write_bytes(folder / _SCAN_FILE, msgspec.json.encode([(stamps[path], found[path]) for path in paths]))
        (folder / root_mark).touch()

    folder = cached_folder(request.cache_dir, name, version, fill, request.progress)
    return lambda: {path: checks for path, (_, checks) in zip(paths, read(folder), strict=True)}, version


def _kept(check: Checked, copies: Path) -> Checked:
    """Return an earlier scan's finding with its converted image in `copies`, so that that scan may be deleted."""
    return Checked(check.digest, copy=str(shutil.copy(check.copy, make_folder(copies)))) if check.copy else check


def on_all_cores(function: Callable[[Item], Found], items: Iterable[Item]) -> Iterator[Found]:
    """Like `map`, but in a thread per core and with little read-ahead.

    Threads are enough, because decoding and hashing release the GIL.
    """
    cores = usable_cores()
    pending: deque[Future[Found]] = deque()
    with ThreadPoolExecutor(cores) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 4 * cores:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _check_file(path: Path, copies: Path) -> Checked:
    """Check an image file. If TensorFlow would refuse or misread it, write a PNG copy into `copies`."""
    name = as_text(path)
    if not os.access(path, os.R_OK):
        return _unusable(name, "cannot be opened: it is a broken link, or reading it is not permitted")
    with reading(path):  # a failure may be temporary, so it must not be cached as damage
        if path.stat().st_size > MAX_FILE_BYTES:
            return _unusable(name, f"is larger than the limit of {MAX_FILE_BYTES:,} bytes")
        data = path.read_bytes()
    try:
        image = _decoded(data, name)
    except DamageError as error:
        if path.suffix.lower() in UNREAD_SUFFIXES:
            return _unusable(name, "is not JPEG, PNG, BMP, GIF, TIFF or WebP")
        return Checked(problem=error.problem)
    digest, native = digest_of(data), _needs_no_conversion(data)
    if native and name == str(path):
        return Checked(digest)
    copy = copies / f"{digest}.png"
    if native:  # TensorFlow can decode it, but cannot open a path that is not UTF-8
        write_bytes(copy, data)
    else:
        image.info.clear()  # a CMYK colour profile would be wrong for the converted pixels
        with replacing(copy) as scratch:
            image.save(scratch, "PNG", compress_level=1)
    return Checked(digest, copy=str(copy))


def _check_shard(path: Path) -> list[Checked]:
    return list(on_all_cores(lambda numbered: _check_record(path, *numbered), enumerate(read_records(path))))


def _check_record(path: Path, position: int, record: bytes | str) -> Checked:
    """Check a shard's image. It must be JPEG or PNG, because a record cannot be replaced by a copy."""
    if isinstance(record, str):
        return Checked(problem=f"The shard {path} is damaged: {record}.", lost=True)
    name = f"{position} of {path}"
    try:
        data, label = parse_example(record, name)
        if not data.startswith((JPEG_MAGIC, PNG_MAGIC)):
            return _unusable(f"in record {name}", "is neither JPEG nor PNG")
        _decoded(data, f"in record {name}")
    except DamageError as error:
        return Checked(problem=error.problem)
    return Checked(digest_of(data), label=label)


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _unusable(name: str, cause: str) -> Checked:
    return Checked(problem=f"The image {name} {cause}.")


def _decoded(data: bytes, name: str) -> Image.Image:
    image = open_image(data, name)
    if data.startswith(JPEG_MAGIC) and not _has_jpeg_end_marker(data):
        raise DamageError(f"The image {name} is damaged: it is cut short.")
    if data.startswith(PNG_MAGIC):
        try:  # Pillow decodes past a wrong checksum or a missing end, and TensorFlow does not
            Image.open(io.BytesIO(data), formats=["PNG"]).verify()
        except (OSError, SyntaxError, ValueError, struct.error):
            raise DamageError(f"The image {name} is damaged: it is cut short or fails a checksum.") from None
    return image


def _has_jpeg_end_marker(data: bytes) -> bool:
    """Return whether a JPEG has its end marker.

    Pillow decodes one without it, even a half-copied file padded with zeros.
    """
    at = 2
    # Skip the header segments, because an embedded thumbnail has an end marker of its own.
    while (segment := _JPEG_SEGMENT.match(data, at)) and segment[1] != b"\xda":
        at = segment.start(2) + int.from_bytes(segment[2])
    return data.rfind(b"\xff\xd9", at) >= 0


def _needs_no_conversion(data: bytes) -> bool:
    """Return whether TensorFlow decodes the image correctly without conversion."""
    if data.startswith(PNG_MAGIC):
        return data[_PNG_BIT_DEPTH] == 8
    return data.startswith(JPEG_MAGIC) and Image.open(io.BytesIO(data), formats=["JPEG"]).mode in ("L", "RGB")
