"""Turn text into tokens a piece at a time: by characters, or with a tokenizer.json."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from gpubench.datasets.declaration import DataRequest
from gpubench.errors import DataError, UsageError
from gpubench.models import hub
from gpubench.storage.cache.archives import read_limited
from gpubench.storage.cache.download import RemoteFile
from gpubench.storage.folders import user_path

CHARS = "chars"
MAX_TOKENIZER_BYTES = 200 * 10**6
MAX_UNBROKEN_CHARACTERS = 2_000_000  # a tokenizer is given a word whole
_CONTEXT_CHARACTERS = 1024  # on each side of a cut
_CUTS_TRIED = 50
_WORD_END = re.compile(r"(?<=\S)\s|(?<=\w)\W")

Encode = Callable[[str], list[int]]


@dataclass(frozen=True)
class Tokenizer:
    vocabulary: int
    tokens: Callable[[Iterable[str]], Iterator[np.ndarray]]  # from the pieces of one text


def by_characters(characters: Sequence[str]) -> Tokenizer:
    """Return the tokenizer whose tokens are positions in the sorted `characters`."""
    codes = np.array([ord(character) for character in characters], np.uint32)

    def tokens(pieces: Iterable[str]) -> Iterator[np.ndarray]:
        return (np.searchsorted(codes, np.frombuffer(piece.encode("utf-32-le"), "<u4")) for piece in pieces)

    return Tokenizer(len(characters), tokens)


def locate_tokenizer(request: DataRequest) -> Path | None:
    """Return the tokenizer.json that --tokenizer names, fetching it if need be, or None for `chars`."""
    if (name := request.tokenizer) == CHARS:
        return None
    path = user_path(name)
    if (file := path / "tokenizer.json" if path.is_dir() else path).is_file():
        return file.absolute()
    if path.is_dir() or name.endswith(".json") or not hub.is_name(name):
        absent = "the folder has no tokenizer.json" if path.is_dir() else "no such file"
        raise UsageError(f"--tokenizer {name}: {absent}. Give {CHARS}, a tokenizer.json, or a hub name.")
    copy = request.cache_dir / "tokenizers" / hub.mirrored_name(name, ".json")
    if request.mirrors or copy.is_file():
        request.download(copy.parent.name, [RemoteFile(copy.name, ())])
        return copy
    if not (file := hub.snapshot(name, "tokenizer.json", progress=request.progress) / "tokenizer.json").is_file():
        raise UsageError(f"{hub.repository(name)} has no tokenizer.json. If it reads text, name one with --tokenizer.")
    return file


def from_file(path: Path) -> Tokenizer:
    """Return the tokenizer in a tokenizer.json. It adds no special tokens, and neither pads nor truncates."""
    import tokenizers

    contents = read_limited(path, MAX_TOKENIZER_BYTES, "a tokenizer")
    try:
        description = json.loads(contents) | {"padding": None, "truncation": None}
        loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(description))
        encoder = loaded.compile() if hasattr(loaded, "compile") else loaded  # tokenizers 1.0 and later need it
        vocabulary = _vocabulary(description)
    except Exception as error:  # the library raises plain Exception
        raise DataError(f"{path} is not a tokenizer.json of the tokenizers package ({error}). Replace it.") from error

    def encode(text: str) -> list[int]:
        try:
            return list(encoder.encode(text, add_special_tokens=False).ids)
        except Exception as error:
            raise DataError(f"The tokenizer {path} cannot encode this text ({error}). Choose another.") from error

    return Tokenizer(vocabulary, partial(tokens_in_pieces, encode))


def _vocabulary(description: dict[str, Any]) -> int:
    """Return the highest token plus one, which is the size of the table that a model needs."""
    entries = description["model"]["vocab"]
    ids = entries.values() if isinstance(entries, dict) else range(len(entries))
    return int(max([*ids, *(token["id"] for token in description.get("added_tokens") or ())])) + 1


def tokens_in_pieces(encode: Encode, pieces: Iterable[str]) -> Iterator[np.ndarray]:
    """Yield the tokens that `encode` gives for the whole text, while holding only a little of it.

    The text is cut where no token crosses. Each piece is encoded after the end of the one before, whose tokens
    are then dropped, because many tokenizers treat the start of a text specially.
    """
    text, start = "", 0  # the tokens of text[:start] have been yielded

    def tokens_up_to(stop: int) -> np.ndarray:
        return np.array(encode(text[:stop])[len(encode(text[:start])) :], np.uint32)

    for piece in pieces:
        text += piece
        if cut := _find_cut(encode, text, start):
            yield tokens_up_to(cut)
            text, start = text[max(cut - _CONTEXT_CHARACTERS, 0) :], min(cut, _CONTEXT_CHARACTERS)
        elif len(text) - start > MAX_UNBROKEN_CHARACTERS:
            raise DataError(
                f"The text has over {MAX_UNBROKEN_CHARACTERS:,} characters without a break between words, from "
                f"{text[start : start + 20]!r} on, which is the limit. Break it into lines, or use --tokenizer {CHARS}."
            )
    yield tokens_up_to(len(text))


def _find_cut(encode: Encode, text: str, start: int) -> int | None:
    """Return a word's end late in the text at which the tokens before do not depend on the characters after."""
    last = len(text) - _CONTEXT_CHARACTERS
    for first in (last - _CONTEXT_CHARACTERS, start):
        for word_end in islice(_WORD_END.finditer(text, max(first, start + 1), max(last, 0)), _CUTS_TRIED):
            cut = word_end.start()
            left = max(cut - _CONTEXT_CHARACTERS, 0)
            before = encode(text[left:cut])
            if encode(text[left : cut + _CONTEXT_CHARACTERS])[: len(before)] == before:
                return cut
    return None
