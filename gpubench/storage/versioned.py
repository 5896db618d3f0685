"""Decode a stored JSON object only if this gpubench knows its format."""

from pathlib import Path
from typing import TypeVar

import msgspec

from gpubench.errors import DataError

T = TypeVar("T")


class _Header(msgspec.Struct):
    format: int


def read_versioned(file: Path, shape: type[T], newest: int) -> T:
    """Raises OSError, or ValueError for damage: the caller knows what either means for its file.

    The format is read first, as a newer one may not fit `shape`, and is not damage.
    """
    contents = file.read_bytes().removeprefix(b"\xef\xbb\xbf")
    try:
        version = msgspec.json.decode(contents, type=_Header).format
        if version > newest:
            raise DataError(f"{file} has format {version}; this gpubench reads up to {newest}. Upgrade gpubench.")
        return msgspec.json.decode(contents, type=shape)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from error
