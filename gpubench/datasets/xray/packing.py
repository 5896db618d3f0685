"""Find ChestX-ray14's images, loose or in their archives, and pack them grey into one .npy file.

A journal beside that file lists the images, so that packing can resume after a kill.
"""

import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from PIL import Image

from gpubench.datasets.declaration import DataRequest
from gpubench.datasets.formats.images import DamageError, open_image
from gpubench.datasets.image_folders.scanning import on_all_cores
from gpubench.datasets.locate import files_below
from gpubench.datasets.xray.labels import FULL_IMAGES, IMAGE_SUFFIXES, NIH_KEY, Labels, image_key
from gpubench.errors import GpubenchError
from gpubench.storage.arrays import write_header
from gpubench.storage.atomic import write_bytes
from gpubench.storage.cache.archives import members
from gpubench.storage.cache.packs import cached_folder, newest_pack, stamp
from gpubench.storage.locks_and_space import require_space, sole_writer
from gpubench.storage.progress import Progress

FORMAT = 2
CHECKPOINT_SECONDS = 5.0
SIDE = 264
ROW_BYTES = SIDE * SIDE
PIXELS_FILE = "images.npy"
JOURNAL_FILE = "images.jsonl"
_STAMPS_FILE = "sources.json"  # the stamp of each loose file and archive, from before it was read
_HEADER_BYTES = 128  # of the .npy file, however many rows it has
_ARCHIVED_IMAGE_BYTES = 400_000  # NIH's average, used to estimate the pack's size
MAX_DEPTH = 4  # Kaggle's deepest is sample/sample/images
# NIH's two naming schemes, and the 32-character name that a browser takes from the download URL.
_ARCHIVE = re.compile(r"images([-_ \d].*)?\.(tar|tgz|gz)|[a-z\d]{32}\.gz", re.IGNORECASE)

ReadLabels = Callable[[], Labels]  # called only if needed: opening a cached pack never reads the table


class Entry(Struct, frozen=True, array_like=True):
    """A line of the journal: an image, or a damaged one."""

    source: str  # the loose file or the archive
    member: str = ""  # the name inside the archive
    row: int | None = None
    digest: str = ""  # a hash of the packed pixels
    problem: str = ""  # why a damaged image has no row

    @property
    def key(self) -> str:
        return image_key(self.member or self.source)

    @property
    def origin(self) -> str:
        return f"{self.member} in {self.source}" if self.member else self.source


def read_journal(folder: Path) -> list[Entry]:
    """Return the journal's entries, up to the first damaged one."""
    entries = []
    with suppress(FileNotFoundError, ValueError, msgspec.DecodeError):
        for line in (folder / JOURNAL_FILE).read_bytes().splitlines():
            entries.append(msgspec.json.decode(line, type=Entry))
    return entries


def find_images(folder: Path, labels: ReadLabels) -> tuple[list[str], list[Path]]:
    """Return the images that have NIH-style names or are in the table, and the archives unless all are unpacked.

    Images with NIH-style names count even if unlisted, so that changing the table does not change the pack.
    """
    images, archives = {}, []
    for path in filter(os.path.isfile, files_below(folder.resolve(), MAX_DEPTH)):
        if _is_image(path):
            images[path] = image_key(path)
        elif _ARCHIVE.fullmatch(Path(path).name):
            archives.append(Path(path))
    keys = set(images.values())
    if other_names := {key for key in keys if not NIH_KEY.fullmatch(key)}:
        keys -= other_names - set(labels().keys)
    if archives and keys and (len(keys) >= FULL_IMAGES or keys.issuperset(labels().keys)):
        archives = []
    return [path for path, key in images.items() if key in keys], archives


def _is_image(name: str) -> bool:
    """Return whether a name is an image's. Hidden files, such as macOS's ._ files, are not."""
    return name.lower().endswith(IMAGE_SUFFIXES) and not name.rpartition("/")[2].startswith(".")


def packed(request: DataRequest, name: str, files: list[str], archives: list[Path], labels: ReadLabels) -> Path:
    """Return the folder of packed images. If the files have changed, build another from the old, and delete that."""

    def fill(folder: Path) -> None:
        needed = set(labels().keys)  # read first, so that a bad table is refused before the long work
        stamps = {str(path): stamp([path]) for path in sources}
        write_bytes(folder / _STAMPS_FILE, msgspec.json.encode(list(stamps.values())))
        known = _unchanged(earlier, stamps) if earlier else {}
        _pack(folder, files, archives, set() if request.skip_damaged else needed, known, request.progress)

    def delete_others(*kept: Path | None) -> None:
        for old in set(packs.glob(f"{name}-*")) - {packs / f"{name}-{version}", *kept}:
            with suppress(GpubenchError), sole_writer(old, request.progress):  # the cache may be read-only
                shutil.rmtree(old, ignore_errors=True)

    sources, packs = [*map(Path, files), *archives], request.cache_dir.absolute() / "packs"
    version, earlier = stamp(sources, FORMAT), newest_pack(request.cache_dir, name, _STAMPS_FILE)
    # Reusing the earlier pack needs room for both packs, plus a tenth for new images.
    if earlier and shutil.disk_usage(earlier).free < 1.1 * (earlier / PIXELS_FILE).stat().st_size:
        earlier = None
    delete_others(earlier)
    folder = cached_folder(request.cache_dir, name, version, fill, request.progress)
    delete_others()
    return folder


def _unchanged(earlier: Path, stamps: dict[str, str]) -> dict[str, np.ndarray]:
    """Return, by origin, the earlier pack's images whose files still have the stamps that it recorded."""
    recorded = set(msgspec.json.decode((earlier / _STAMPS_FILE).read_bytes()))
    pixels = np.load(earlier / PIXELS_FILE, mmap_mode="r")
    entries = (entry for entry in read_journal(earlier) if stamps.get(entry.source) in recorded)
    return {entry.origin: pixels[entry.row] for entry in entries if entry.row is not None}


def _pack(
    folder: Path,
    files: list[str],
    archives: list[Path],
    needed: set[str],
    known: dict[str, np.ndarray],
    progress: Progress,
) -> None:
    """Add the images that the pack in `folder` lacks, decoding on every core those that are not `known`.

    A damaged image raises DataError if its key is `needed`. Otherwise it is recorded in the journal.
    """

    def decode(item: tuple[Entry, Path | bytes]) -> tuple[Entry, bytes]:
        entry, image = item
        if entry.origin in known:
            return entry, known[entry.origin].tobytes()
        try:
            grey = open_image(image, entry.origin).convert("L")
        except DamageError as error:
            if entry.key in needed:
                raise
            return replace(entry, problem=error.problem), b""
        return entry, grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR).tobytes()

    def checkpoint() -> None:  # pixels reach the disk before the journal that lists them
        write_header(pack, (rows, SIDE, SIDE, 1), "uint8")
        pack.flush()
        os.fsync(pack.fileno())
        write_bytes(folder / JOURNAL_FILE, msgspec.json.Encoder().encode_lines(entries))

    (path := folder / PIXELS_FILE).touch()
    entries, saved_at = read_journal(folder), time.monotonic()
    rows = sum(entry.row is not None for entry in entries)
    if path.stat().st_size < _HEADER_BYTES + rows * ROW_BYTES:
        entries, rows = [], 0
    os.truncate(path, _HEADER_BYTES + rows * ROW_BYTES)
    archived = sum(archive.stat().st_size for archive in archives) // _ARCHIVED_IMAGE_BYTES
    expected = max(len(files), min(len(files) + archived, FULL_IMAGES))
    require_space(folder, (expected - rows) * ROW_BYTES, "Packing the X-rays")
    with path.open("r+b") as pack:
        for entry, pixels in on_all_cores(decode, _remaining(files, archives, list(entries))):
            if pixels:
                pack.seek(0, os.SEEK_END)
                pack.write(pixels)
                entry = replace(entry, row=rows, digest=hashlib.sha256(pixels).hexdigest()[:16])
                rows += 1
            entries.append(entry)
            if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                checkpoint()
                saved_at = time.monotonic()
            progress("Packing X-rays", rows, None if archives else len(files), "images")
        checkpoint()


def _remaining(files: list[str], archives: list[Path], done: list[Entry]) -> Iterator[tuple[Entry, Path | bytes]]:
    """Yield the images that are not `done` yet. A loose image replaces its archived copy."""
    loose, origins = set(map(image_key, files)), {entry.origin for entry in done}
    finished = {entry.source for entry in done if entry.source != done[-1].source}
    for archive in (path for path in archives if str(path) not in finished):
        for name, contents in members(archive, lambda name: _is_image(name) and image_key(name) not in loose):
            if (entry := Entry(str(archive), name)).origin not in origins:
                yield entry, contents
    yield from ((Entry(path), Path(path)) for path in files if path not in origins)
