"""A growing pack of grey images: an .npy file and a journal, from which packing can resume after a kill."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpubench.datasets.xray.labels import image_key
from gpubench.storage.arrays import write_header
from gpubench.storage.atomic import write_bytes

FORMAT = 2
CHECKPOINT_SECONDS = 5.0
SIDE = 264
ROW_BYTES = SIDE * SIDE
PIXELS_FILE = "images.npy"
JOURNAL_FILE = "images.jsonl"
STAMPS_FILE = "sources.json"  # the stamp of each loose file and archive, from before it was read
_HEADER_BYTES = 128  # of the .npy file, however many rows it has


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


class PixelStore:
    """Collects images. Opening an existing store resumes from its last checkpoint."""

    def __init__(self, folder: Path) -> None:
        self._pixels, self._journal = folder / PIXELS_FILE, folder / JOURNAL_FILE
        self._pixels.touch()
        self.entries = read_journal(folder)
        self.rows = sum(entry.row is not None for entry in self.entries)
        if self._pixels.stat().st_size < _HEADER_BYTES + self.rows * ROW_BYTES:
            self.entries, self.rows = [], 0
        os.truncate(self._pixels, _HEADER_BYTES + self.rows * ROW_BYTES)
        self._saved_at = time.monotonic()

    def add(self, entry: Entry, pixels: bytes) -> None:
        """Add an image, or a damaged one, which has no pixels."""
        if pixels:
            with self._pixels.open("ab") as file:
                file.write(pixels)
            entry = replace(entry, row=self.rows, digest=hashlib.sha256(pixels).hexdigest()[:16])
            self.rows += 1
        self.entries.append(entry)
        if time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS:
            self.checkpoint()

    def checkpoint(self) -> None:
        """Save the images added so far as a valid pack. Pixels reach the disk before the journal that lists them."""
        with self._pixels.open("r+b") as file:
            write_header(file, (self.rows, SIDE, SIDE, 1), "uint8")
            file.flush()
            os.fsync(file.fileno())
        write_bytes(self._journal, msgspec.json.Encoder().encode_lines(self.entries))
        self._saved_at = time.monotonic()
