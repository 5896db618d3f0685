"""Read TOML settings files, and find the ones that ship with gpubench."""

import re
import tomllib
from pathlib import Path
from typing import Any

from gpubench.errors import UsageError
from gpubench.storage.cache.archives import read_limited
from gpubench.storage.text import decode_text

MAX_BYTES = 1_000_000


def read_toml(path: Path) -> dict[str, Any]:
    """Return the file's contents. All keys become lower case, with underscores for dashes and spaces."""
    try:
        text = decode_text(read_limited(path, MAX_BYTES, "settings"))
        table: dict[str, Any] = _normalise_keys(tomllib.loads(text + "\n"), path)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}. It needs UTF-8, and straight quotes.") from error
    return table


def shipped(folder: str = "") -> dict[str, Path]:
    """Return the TOML files in configs/ (presets), or in its subfolder `folder` ("suites"), by name."""
    package = Path(__file__).parents[1]
    in_wheel = package / "configs"
    root = in_wheel if in_wheel.is_dir() else package.parent / "configs"
    return {file.stem: file for file in sorted((root / folder).glob("*.toml"))}


def _normalise_keys(value: Any, path: Path) -> Any:
    if isinstance(value, list):
        return [_normalise_keys(item, path) for item in value]
    if not isinstance(value, dict):
        return value
    spellings: dict[str, str] = {}
    for key in value:
        name = re.sub(r"[-\s]", "_", key.strip().lower())
        if name in spellings:
            raise UsageError(f"{path}: {spellings[name]!r} and {key!r} are the same key. Keep one of them.")
        spellings[name] = key
    return {name: _normalise_keys(value[key], path) for name, key in spellings.items()}
