"""Open ChestX-ray14: match its images to their labels, and split them.

There are two caches. The pack depends only on the image files. The small split indexes also depend on the label table
and the split scheme, so changing those does not decode 45 GB again.
"""

import hashlib
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np

from gpubench.dataset_info import Dataset
from gpubench.datasets.declaration import DataRequest
from gpubench.datasets.formats.unread import CSV
from gpubench.datasets.image_folders.indexing import damage_notes, duplicate_notes
from gpubench.datasets.locate import missing
from gpubench.datasets.parts import refuse_holdout
from gpubench.datasets.xray import store
from gpubench.datasets.xray.images import Sources, find_images
from gpubench.datasets.xray.labels import FINDINGS, FULL_IMAGES, NAME, Labels, find_table, read_labels
from gpubench.datasets.xray.packing import pack_images
from gpubench.datasets.xray.splits import list_files, split
from gpubench.datasets.xray.store import JOURNAL_FILE, PIXELS_FILE, STAMPS_FILE, Entry, read_journal
from gpubench.errors import DataError, GpubenchError
from gpubench.storage.cache.packs import cached_dataset, cached_folder, digest_numbers, newest_pack, stamp, write_split
from gpubench.storage.locks_and_space import sole_writer

_INDEX_FORMAT = 2


def open_xrays(request: DataRequest) -> Dataset:
    refuse_holdout(request, NAME)
    table = find_table(request)
    lists = list_files(table.parent, request.split_scheme)
    labels = cache(lambda: read_labels(table))  # a cache hit never reads it
    sources = find_images(table.parent, labels)
    if not (sources.files or sources.archives):
        wanted = f"the images that {table.name} lists, or images_*.tar.gz"
        raise missing(request, NAME, wanted, convert_to="PNG or JPEG images beside the table", read=[CSV])
    family = f"{NAME}-{stamp([], str(table.parent.resolve()))[:8]}"
    pack = _pack(request, f"{family}-images", sources, labels)
    # The journal is part of the key, because the indexes point at one pack and its rows.
    version = stamp([table, *lists, pack / JOURNAL_FILE], _INDEX_FORMAT)
    name = f"{family}-{request.split_scheme}-{'skipping' if request.skip_damaged else 'whole'}"
    build = partial(_index, pack=pack, labels=labels, lists=lists, request=request)
    dataset = cached_dataset(request.cache_dir, name, version, build, request.progress)
    _delete_others(request, name, Path(next(iter(dataset.splits.values())).index).parent.name)
    return dataset


def _delete_others(request: DataRequest, name: str, *kept: str) -> None:
    """Delete the outdated cache folders for `name`: all but those in `kept`."""
    for old in (request.cache_dir / "packs").glob(f"{name}-*"):
        if old.name not in kept:
            with suppress(GpubenchError), sole_writer(old, request.progress):  # the cache may be read-only
                shutil.rmtree(old, ignore_errors=True)


def _pack(request: DataRequest, name: str, sources: Sources, labels: Callable[[], Labels]) -> Path:
    """Return the folder of packed images, building it if the image files have changed."""

    def fill(folder: Path) -> None:
        listed = set(labels().keys)  # read first, so that a bad table is refused before the long work
        pack_images(folder, sources, set() if request.skip_damaged else listed, request.progress, earlier)

    version = stamp([*map(Path, sources.files), *sources.archives], store.FORMAT)
    earlier = newest_pack(request.cache_dir, name, STAMPS_FILE)
    # Reusing the earlier pack needs room for both packs, plus a tenth for new images.
    if earlier and shutil.disk_usage(earlier).free < 1.1 * (earlier / PIXELS_FILE).stat().st_size:
        earlier = None
    _delete_others(request, name, f"{name}-{version}", earlier.name if earlier else "")
    pack = cached_folder(request.cache_dir, name, version, fill, request.progress)
    _delete_others(request, name, pack.name)
    return pack


def _index(folder: Path, pack: Path, labels: Callable[[], Labels], lists: list[Path], request: DataRequest) -> Dataset:
    listed, entries = labels(), sorted(read_journal(pack), key=lambda entry: entry.origin)
    keys = set(listed.keys)
    problems = [entry.problem for entry in entries if entry.problem and entry.key in keys]
    notes = damage_notes(problems, request)
    images = _by_key(entry for entry in entries if not entry.problem and entry.key in keys)
    if not images:
        raise DataError(
            f"No image that the label table lists, such as {listed.names[0]}, can be used: {len(problems):,} of the "
            f"{len(entries):,} found are damaged, and the rest have other names. Check that the two belong together."
        )
    if unlisted := len({entry.key for entry in entries} - keys):
        notes["unlabelled-images"] = f"Images left out because the label table lacks them: {unlisted:,}."
    parts, split_notes = split(listed.take(np.flatnonzero([key in images for key in listed.keys])), lists)
    has_files = not any(entry.member for entry in images.values())
    digest, splits = hashlib.sha256(), {}
    for name, part in parts.items():
        entries = [images[key] for key in part.keys]
        digest.update(name.encode() + part.digest() + "".join(entry.digest for entry in entries).encode())
        splits[name] = write_split(
            folder,
            name,
            labels=part.findings,
            names=part.names,
            groups=part.patients,
            rows=np.array([entry.row for entry in entries]),
            files=[entry.source for entry in entries] if has_files else None,
            digests=digest_numbers(entry.digest for entry in entries),
        )
    notes |= duplicate_notes({name: [images[key].digest for key in part.keys] for name, part in parts.items()})
    used = sum(len(part.keys) for part in parts.values())
    subset = used < max(FULL_IMAGES, len(listed.keys))
    if subset:
        full = "" if len(listed.keys) == FULL_IMAGES else f" (the full set has {FULL_IMAGES:,})"
        notes["subset"] = (
            f"A subset of ChestX-ray14: {used:,} of the {len(listed.keys):,} listed images{full}. "
            "Its scores do not compare with published ones."
        )
    return Dataset(
        name=NAME,
        fingerprint=digest.hexdigest()[:16],
        classes=list(FINDINGS),
        multi_label=True,
        subset=subset,
        splits=splits,
        pack=str(pack / PIXELS_FILE),
        has_files=has_files,
        skipped_damaged=len(problems),
        notes=split_notes | notes,
    )


def _by_key(entries: Iterable[Entry]) -> dict[str, Entry]:
    """Return the first entry of each key. Others of that key must be copies of it."""
    images: dict[str, Entry] = {}
    for entry in entries:
        if (first := images.setdefault(entry.key, entry)).digest != entry.digest:
            raise DataError(
                f"{first.origin} and {entry.origin} are different images under one name. "
                "Move one of them, or its folder, out of the data folder."
            )
    return images
