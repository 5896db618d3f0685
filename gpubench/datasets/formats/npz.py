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
            yield self.whole()
            return
        row_bytes = self.size_bytes // self.shape[0]
        step = max(_BLOCK_BYTES // row_bytes, 1)
        with _opened(self.file) as archive, archive.open(f"{self.name}.npy") as member:
            member.read(self.offset)
            for first in range(0, self.shape[0], step):
                rows = min(step, self.shape[0] - first)
                yield np.frombuffer(member.read(rows * row_bytes), self.dtype).reshape(rows, *self.shape[1:])

    def whole(self) -> np.ndarray:
        if self.size_bytes > MAX_HELD_BYTES:
            size, limit = readable_size(self.size_bytes), readable_size(MAX_HELD_BYTES)
            raise DataError(f"{self} holds {size}; the limit for targets, and for arrays in Fortran order, is {limit}.")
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
    except (OSError, zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, TokenError) as error:
        raise DataError(f"Cannot read {file} as an .npz file, such as np.savez writes: {error}.") from error
