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
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct
from PIL import Image

from gpubench.dataset_info import Dataset
from gpubench.datasets.declaration import DataRequest
from gpubench.datasets.formats.images import JPEG_MAGIC, PNG_MAGIC, DamageError, open_image
from gpubench.datasets.formats.tfrecords import parse_example, read_records
from gpubench.datasets.locate import as_text
from gpubench.storage.atomic import make_folder, replacing, write_bytes
from gpubench.storage.cache.archives import reading
from gpubench.storage.cache.packs import cached_dataset, cached_folder, newest_pack, stamp
from gpubench.system.machine import usable_cores

MAX_FILE_BYTES = 500 * 10**6  # a file is held in memory
_JPEG_SEGMENT = re.compile(rb"\xff+([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # its marker and length
_PNG_BIT_DEPTH = 24  # its offset in the file
_SCAN_FILE = "findings.json"
_FORMAT = 6  # of the scan, and of the indexes that are built from it

Item = TypeVar("Item")
Found = TypeVar("Found")


class Checked(Struct, frozen=True, array_like=True, gc=False):
    """The result of checking one image: the digest of its bytes, or the problem with it."""

    digest: str = ""
    problem: str = ""
    copy: str = ""  # the file for TensorFlow to read instead
    label: int = 0  # as stored in the shard, before the label base is subtracted
    lost: bool = False  # a record at or after damage that ends its shard


Findings = dict[Path, list[Checked]]  # for each image in each file


def open_checked(
    request: DataRequest,
    name: str,
    paths: list[Path],
    build: Callable[[Path, Findings], Dataset],
    choices: object,
    *,
    shards: bool = False,
) -> Dataset:
    """Check the images, or `shards`, and return the data set that `build(folder, findings)` makes of them.

    The findings are cached on their own, so that another split, or other `choices` of the reader's, decode nothing.
    After a change, only the new and changed files are checked.
    """
    paths = sorted(paths, key=str)  # as in the stamp, so that another order of the same files finds the same scan
    closed = {path for path in paths if not os.access(path, os.R_OK)}
    version = stamp((path for path in paths if path not in closed), _FORMAT, shards, sorted(closed))

    def scan(folder: Path) -> None:
        stamps = {path: None if path in closed else stamp([path]) for path in paths}
        # Named after the files' folder, so that the last scan of these files is found among those of other data.
        stamps_file = f"sources-{stamp([], _FORMAT, shards, os.path.commonpath([paths[0], paths[-1]]))}.json"
        copies, unit = folder / "converted", "shards" if shards else "images"
        last = newest_pack(request.cache_dir, f"{name}-scan", stamps_file)
        found = _unchanged(last / stamps_file, stamps, copies) if last else {}
        fresh = [path for path in paths if path not in found]
        checked = map(_check_shard, fresh) if shards else on_all_cores(partial(_check_file, copies=copies), fresh)
        for place, checks in enumerate(checked):
            found[fresh[place]] = checks
            request.progress(f"Checking {unit}", place + 1, len(fresh), unit)
        write_bytes(folder / stamps_file, msgspec.json.encode([stamps[path] for path in paths]))
        write_bytes(folder / _SCAN_FILE, msgspec.json.encode([found[path] for path in paths]))

    def index(folder: Path) -> Dataset:
        return build(folder, dict(zip(paths, _read_scan(scanned), strict=True)))

    scanned = cached_folder(request.cache_dir, f"{name}-scan", version, scan, request.progress)
    key = stamp([], version, choices, request.split_seed, request.holdout, request.label_base, request.skip_damaged)
    return cached_dataset(request.cache_dir, name, key, index, request.progress)


def _read_scan(folder: Path) -> list[list[Checked]]:
    return msgspec.json.decode((folder / _SCAN_FILE).read_bytes(), type=list[list[Checked]])


def _unchanged(stamps_file: Path, stamps: dict[Path, str | None], copies: Path) -> Findings:
    """Return an earlier scan's findings for the files that still have the stamps that it recorded."""
    known = dict(zip(msgspec.json.decode(stamps_file.read_bytes()), _read_scan(stamps_file.parent), strict=True))
    found = {path: known[key] for path, key in stamps.items() if key and key in known}
    for path, (check, *_) in found.items():
        if check.copy:  # copied here, so that the earlier scan may be deleted
            found[path] = [Checked(check.digest, copy=str(shutil.copy(check.copy, make_folder(copies))))]
    return found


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


def _check_file(path: Path, copies: Path) -> list[Checked]:
    """Check an image file. If TensorFlow would refuse or misread it, write a PNG copy into `copies`."""
    name = as_text(path)
    if not (os.access(path, os.R_OK) and path.is_file()):
        return [Checked(problem=f"The image {name} is missing or a broken link, or reading it is not permitted.")]
    with reading(path):  # a failure may be temporary, so it must not be cached as damage
        if path.stat().st_size > MAX_FILE_BYTES:
            return [Checked(problem=f"The image {name} is larger than the limit of {MAX_FILE_BYTES:,} bytes.")]
        data = path.read_bytes()
    try:
        image = _decoded(data, name)
    except DamageError as error:
        return [Checked(problem=error.problem)]
    digest, native = digest_of(data), _needs_no_conversion(data)
    if native and name == str(path):
        return [Checked(digest)]
    copy = copies / f"{digest}.png"
    if native:  # TensorFlow can decode it, but cannot open a path that is not UTF-8
        write_bytes(copy, data)
    else:
        image.info.clear()  # a CMYK colour profile would be wrong for the converted pixels
        with replacing(copy) as scratch:
            image.save(scratch, "PNG", compress_level=1)
    return [Checked(digest, copy=str(copy))]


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
            return Checked(problem=f"The image in record {name} is neither JPEG nor PNG.")
        _decoded(data, f"in record {name}")
    except DamageError as error:
        return Checked(problem=error.problem)
    return Checked(digest_of(data), label=label)


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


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
