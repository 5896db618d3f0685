"""Decode and resize X-rays on every core, and add them to a store in a fixed order."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from gpubench.datasets.formats.images import DamageError, open_image
from gpubench.datasets.image_folders.scanning import on_all_cores
from gpubench.datasets.xray.images import Sources, is_image
from gpubench.datasets.xray.labels import FULL_IMAGES, image_key
from gpubench.datasets.xray.store import PIXELS_FILE, ROW_BYTES, SIDE, STAMPS_FILE, Entry, PixelStore, read_journal
from gpubench.storage.atomic import write_bytes
from gpubench.storage.cache.archives import members
from gpubench.storage.cache.packs import stamp
from gpubench.storage.locks_and_space import require_space
from gpubench.storage.progress import Progress

_ARCHIVED_IMAGE_BYTES = 400_000  # NIH's average, used to estimate the pack's size


def pack_images(folder: Path, sources: Sources, needed: set[str], progress: Progress, earlier: Path | None) -> None:
    """Fill the store in `folder`, copying unchanged images from the `earlier` pack.

    A damaged image raises DataError if its key is `needed`. Otherwise it is recorded in the journal.
    """
    store = PixelStore(folder)
    archived = sum(path.stat().st_size for path in sources.archives) // _ARCHIVED_IMAGE_BYTES
    expected = len(sources.files) + min(archived, max(0, FULL_IMAGES - len(sources.files)))
    require_space(folder, (expected - store.rows) * ROW_BYTES, "Packing the X-rays")
    stamps = {str(path): stamp([path]) for path in (*map(Path, sources.files), *sources.archives)}
    write_bytes(folder / STAMPS_FILE, msgspec.json.encode(list(stamps.values())))
    unchanged = _unchanged_pixels(earlier, stamps) if earlier else {}

    def decode(item: tuple[Entry, Path | bytes]) -> tuple[Entry, bytes]:
        entry, image = item
        if entry.origin in unchanged:
            return entry, unchanged[entry.origin].tobytes()
        try:
            grey = open_image(image, entry.origin).convert("L")
        except DamageError as error:
            if entry.key in needed:
                raise
            return Entry(entry.source, entry.member, problem=error.problem), b""
        return entry, grey.resize((SIDE, SIDE), Image.Resampling.BILINEAR).tobytes()

    for entry, pixels in on_all_cores(decode, _remaining(sources, list(store.entries))):
        store.add(entry, pixels)
        progress("Packing X-rays", store.rows, None if sources.archives else len(sources.files), "images")
    store.checkpoint()


def _unchanged_pixels(earlier: Path, stamps: dict[str, str]) -> dict[str, np.ndarray]:
    """Return the earlier pack's images whose source file is unchanged, by their origin. They stay on disk."""
    unchanged = set(msgspec.json.decode((earlier / STAMPS_FILE).read_bytes()))
    entries = [entry for entry in read_journal(earlier) if entry.digest and stamps.get(entry.source) in unchanged]
    pixels = np.load(earlier / PIXELS_FILE, mmap_mode="r")
    return {entry.origin: pixels[entry.row] for entry in entries}


def _remaining(sources: Sources, packed: list[Entry]) -> Iterator[tuple[Entry, Path | bytes]]:
    """Yield the images that are not `packed` yet. A loose image replaces its archived copy."""
    loose, done = set(map(image_key, sources.files)), {entry.origin for entry in packed}
    finished = {entry.source for entry in packed if entry.source != packed[-1].source}
    for archive in (path for path in sources.archives if str(path) not in finished):
        for name, contents in members(archive, lambda name: is_image(name) and image_key(name) not in loose):
            if (entry := Entry(str(archive), name)).origin not in done:
                yield entry, contents
    yield from ((Entry(path), Path(path)) for path in sources.files if path not in done)
