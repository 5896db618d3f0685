"""Cache prepared data sets (packs). Each is built once, checked on every use, and rebuilt if the check fails."""

import hashlib
import os
import shutil
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from gpubench.dataset_info import Dataset, Split
from gpubench.errors import DataError
from gpubench.storage.arrays import load_arrays, save_arrays
from gpubench.storage.atomic import make_folder, write_bytes, writing
from gpubench.storage.locks_and_space import sole_writer
from gpubench.storage.progress import Progress, silent

FORMAT = 1
MANIFEST = "manifest.json"
DATASET_FILE = "dataset.json"
_COLUMN_TYPES = {"names": "str", "files": "str", "groups": "int64", "rows": "int64"}
_PROBES = 16
_PROBE_BYTES = 4096


class _Manifest(Struct, frozen=True):
    format: int
    folder: str
    files: dict[str, tuple[int, int, int]]  # by relative path: see _signature


def stamp(paths: Iterable[Path], *extra: object) -> str:
    """Return a cache key: a hash of the files' paths, sizes and modification times, and of each extra's `repr`."""
    digest = hashlib.sha256(repr((FORMAT, extra)).encode())
    for path in sorted(str(path.absolute()) for path in paths):
        try:
            stat = os.stat(path)  # noqa: PTH116 - a Path apiece is slow over a million files
        except OSError as error:
            raise DataError(f"Cannot read {path}: {error.strerror}.") from error
        digest.update(os.fsencode(f"{path}\0{stat.st_size}\0{stat.st_mtime_ns}\0"))
    return digest.hexdigest()[:16]


def cached_folder(
    cache_dir: Path, name: str, version: str, fill: Callable[[Path], None], progress: Progress = silent
) -> Path:
    """Return the pack of this name and version, calling `fill(folder)` first unless it is finished and intact.

    The folder may hold the files of an interrupted build of the same version, which `fill` may resume.
    """
    folder = cache_dir.absolute() / "packs" / f"{name}-{version}"
    if _is_intact(folder):  # takes no lock, so that a read-only cache works
        return folder
    with sole_writer(folder, progress), writing(folder):
        if not _is_intact(folder):
            _discard_if_finished(folder)
            fill(make_folder(folder))
            _write_manifest(folder)
    return folder


def cached_dataset(
    cache_dir: Path, name: str, version: str, build: Callable[[Path], Dataset], progress: Progress = silent
) -> Dataset:
    """Return the data set that `build(folder)` prepares, which is done once for each name and version."""

    def fill(folder: Path) -> None:
        try:
            write_bytes(folder / DATASET_FILE, msgspec.json.encode(build(folder)))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)  # the build does not resume, and its files may be large
            raise

    folder = cached_folder(cache_dir, name, stamp([], version, Dataset.__struct_fields__), fill, progress)
    return msgspec.json.decode((folder / DATASET_FILE).read_bytes(), type=Dataset)


def newest_pack(cache_dir: Path, name: str, holding: str) -> Path | None:
    """Return the latest intact pack, of any version, that was built under this name and has the file `holding`."""
    with suppress(OSError):  # another process may be deleting one
        files = (cache_dir.absolute() / "packs").glob(f"{name}-*/{holding}")
        newest_first = sorted(files, key=lambda file: file.stat().st_mtime_ns, reverse=True)
        return next(filter(_is_intact, (file.parent for file in newest_first)), None)
    return None


def _discard_if_finished(folder: Path) -> None:
    """Delete a finished pack. It is renamed first, or a half-deleted one would look like an interrupted build."""
    discarded = folder.with_name(f".{folder.name}.discarded")
    shutil.rmtree(discarded, ignore_errors=True)
    if (folder / MANIFEST).exists():
        shutil.rmtree(folder.rename(discarded))


def _write_manifest(folder: Path) -> None:
    """Write the manifest, which marks the pack as finished."""
    for path in filter(Path.is_file, folder.iterdir()):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # the files must reach the disk before the manifest does
    names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    manifest = _Manifest(FORMAT, str(folder), {name: _signature(folder, name) for name in names})
    write_bytes(folder / MANIFEST, msgspec.json.encode(manifest))


def _is_intact(folder: Path) -> bool:
    """Return whether a pack is finished, and has been neither moved nor changed since."""
    with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
        manifest = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=_Manifest)
        return manifest == _Manifest(FORMAT, str(folder), {name: _signature(folder, name) for name in manifest.files})
    return False


def _signature(folder: Path, name: str) -> tuple[int, int, int]:
    """Return a file's size, modification time and a checksum of evenly spaced samples.

    Reading whole files would make every start slow.
    """
    path = folder / name
    stat, crc = path.stat(), 0
    if os.sep not in name:  # files in subfolders are not sampled: there can be thousands
        with path.open("rb") as file:
            for offset in range(0, stat.st_size, max(_PROBE_BYTES, stat.st_size // _PROBES)):
                file.seek(offset)
                crc = zlib.crc32(file.read(_PROBE_BYTES), crc)
    return stat.st_size, stat.st_mtime_ns, crc


def write_split(folder: Path, name: str, labels: ArrayLike, digests: ArrayLike = (), **columns: Any) -> Split:
    """Write the index that `Split` describes, without the columns that are None, and the `digests` beside it."""
    labels = np.asarray(labels)
    arrays = {key: np.asarray(values, _COLUMN_TYPES[key]) for key, values in columns.items() if values is not None}
    split = Split(examples=len(labels), index=str(folder.absolute() / f"{name}.npz"))
    save_arrays(Path(split.index), {"labels": labels.astype(np.int32) if labels.ndim == 1 else labels, **arrays})
    save_arrays(digests_file(split), {"digests": digests})
    return split


def digest_numbers(digests: Iterable[str]) -> np.ndarray:
    """Return the first 64 bits of each hex digest. Across ImageNet, a false match has a chance under 1 in 10**8."""
    return np.frombuffer(bytes.fromhex("".join(digest[:16] for digest in digests)), "<i8")


def digests_file(split: Split) -> Path:
    """Return the file beside a split's index that identifies its examples, so that copies of them can be found."""
    return Path(split.index).with_suffix(".digests.npz")


def read_index(split: Split) -> dict[str, np.ndarray]:
    """Return the columns of a split's index, by name."""
    return load_arrays(Path(split.index))
