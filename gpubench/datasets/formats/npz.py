"""Read the arrays of an .npz file: their shapes without their contents, and their rows a block at a time."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError

import numpy as np

from gpubench.errors import DataError
from gpubench.storage.locks_and_space import readable_size

MAX_HELD_BYTES = 4 * 10**9  # for what is held in memory whole
_BLOCK_BYTES = 1 << 24


@dataclass(frozen=True)
class StoredArray:
    """One array of an .npz file, as its header describes it."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran_order: bool
    offset: int  # of the contents, behind the header

    def __str__(self) -> str:
        return f"{self.name} in {self.file}"

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def blocks(self) -> Iterator[np.ndarray]:
        """Yield consecutive rows. An array in Fortran order has no consecutive rows on disk, so it comes whole."""
        if self.fortran_order:
            yield self.whole("in Fortran order", "Save np.ascontiguousarray() of it.")
            return
        row_bytes = self.size_bytes // self.shape[0]
        step = max(_BLOCK_BYTES // row_bytes, 1)
        with _opened(self.file) as archive, archive.open(f"{self.name}.npy") as member:
            member.read(self.offset)
            for first in range(0, self.shape[0], step):
                rows = min(step, self.shape[0] - first)
                yield np.frombuffer(member.read(rows * row_bytes), self.dtype).reshape(rows, *self.shape[1:])

    def whole(self, kind: str, advice: str, most_bytes: int = MAX_HELD_BYTES) -> np.ndarray:
        """Return the array. `kind` and `advice` word the error for one that is too large to hold."""
        if self.size_bytes > most_bytes:
            size, limit = readable_size(self.size_bytes), readable_size(most_bytes)
            raise DataError(f"{self} holds {size}; the limit for an array {kind} is {limit}. {advice}")
        with _opened(self.file) as archive, archive.open(f"{self.name}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)


def list_arrays(file: Path) -> list[StoredArray]:
    """Return the file's arrays. Only their headers are read."""
    arrays = []
    with _opened(file) as archive:
        for name in (name for name in archive.namelist() if name.endswith(".npy")):
            with archive.open(name) as member:
                first_version = np.lib.format.read_magic(member) == (1, 0)
                read = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
                shape, fortran_order, dtype = read(member)
                arrays.append(StoredArray(file, name.removesuffix(".npy"), shape, dtype, fortran_order, member.tell()))
    return arrays


@contextmanager
def _opened(file: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(file) as archive:
            yield archive
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror or error}.") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, TokenError) as error:
        raise DataError(
            f"{file} is damaged, or is not an .npz file ({error}). Write it with "
            "np.savez(FILE, x_train=..., y_train=..., x_test=..., y_test=...)."
        ) from error
