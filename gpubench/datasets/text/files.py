"""Find a text's files and their parts, and read them a piece at a time."""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from gpubench.datasets.formats.tables import json_object
from gpubench.datasets.locate import as_text, files_below, unread_format
from gpubench.datasets.parts import PART_NAMES, as_splits, parts_named_in, words_of
from gpubench.errors import DataError, first_few
from gpubench.storage.cache.archives import reading
from gpubench.storage.locks_and_space import readable_size

MAX_BYTES = 100 * 10**9
MAX_FILES = 100_000
PIECE_CHARACTERS = 1 << 17
MAX_DOCUMENT_CHARACTERS = 10**8  # a line of JSON is held whole
_TEXT_FIELDS = ("text", "content")
_JSON_LINE = re.compile(r'\s*\{\s*"(.*[{,]\s*")?(text|content)"\s*:')
_LFS_POINTER = "version https://git-lfs.github.com/spec/"
_AS_IT_IS = "To learn the file as it is written, name it .txt."
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, or a byte that could not be decoded
_FILLERS = {"of", "set", "data", "text", "part", "split", "shard", "corpus"}
_DOCUMENTATION = re.compile(r"(readme|licen[cs]e|copying|notice|citation|dataset_infos?)(\..*)?", re.IGNORECASE)


def find_parts(source: Path) -> tuple[dict[str, list[Path]], dict[str, str]]:
    """Return the files of each part, and any warnings. A text without named parts is all "train"."""
    files = list(map(Path, islice(files_below(source), MAX_FILES + 1))) if source.is_dir() else [source]
    _check_size(source, files)
    if not source.is_dir():
        return {"train": files}, {}
    parts: dict[str, list[Path]] = {}
    part_of = _part_of_each(source, [file for file in files if not _DOCUMENTATION.fullmatch(file.name)])
    for file in files:
        parts.setdefault(part_of.get(file, ""), []).append(file)
    unnamed = parts.pop("", [])
    others = [file for file in unnamed if file in part_of]  # all but documentation
    if "train" not in parts and (others or not parts):
        return as_splits(parts | {"train": unnamed}), {}
    left_out = first_few(as_text(file.relative_to(source)) for file in others or unnamed)
    if others:
        raise DataError(
            f"{source} has a training part, {as_text(parts['train'][0].relative_to(source))}, and also "
            f"{left_out}, which could be of any part. Put each file in a folder named train, valid or test."
        )
    message = f"Only the train, valid and test parts of {as_text(source)} are read, and not {left_out}."
    return as_splits(parts), {"unread-files": message} if unnamed else {}


def _check_size(source: Path, files: list[Path]) -> None:
    if odd := next((file for file in files if not file.is_file()), None):
        raise DataError(f"{odd} is a broken link, a pipe or a device. A text must be in ordinary files.")
    if len(files) > MAX_FILES or sum(file.stat().st_size for file in files) > MAX_BYTES:
        limit = f"{readable_size(MAX_BYTES)} in {MAX_FILES:,} files"
        raise DataError(f"{source} holds too much: the limit for a text is {limit}. Give a part of it, or join files.")


def pieces(files: Sequence[Path], start: int = 0, stop: int = sys.maxsize) -> Iterator[str]:
    """Yield the characters from `start` to `stop` of the files, joined end to end, with Unix line ends."""
    position = 0
    for piece in chain.from_iterable(map(_pieces_of, files)):
        if position >= stop:
            return
        if wanted := piece[max(start - position, 0) : stop - position]:
            yield wanted
        position += len(piece)


def _pieces_of(path: Path) -> Iterator[str]:
    """Yield a file's text, or that of its documents if it is JSON Lines."""
    rest = _decoded(path)
    first, suffix = next(rest, ""), path.suffix.lower()
    if first.startswith(_LFS_POINTER):
        raise DataError(f"{path} is a Git LFS pointer, not the text itself. Fetch that with `git lfs pull`.")
    if suffix in (".csv", ".tsv"):
        raise DataError(f"{path} is a table. Save its column of text as plain text or JSON Lines. {_AS_IT_IS}")
    is_json = suffix in (".jsonl", ".ndjson", ".json") or (suffix != ".txt" and _JSON_LINE.match(first))
    yield from _documents(path, chain([first], rest)) if is_json else chain([first], rest)


def _documents(path: Path, text: Iterable[str]) -> Iterator[str]:
    """Yield the text fields of JSON Lines, each ended by a line break, about a piece at a time."""
    unfinished, line, splits = "", 0, set()
    for piece in chain(text, ["\n"]):
        *sources, unfinished = (unfinished + piece).split("\n")
        if len(unfinished) > MAX_DOCUMENT_CHARACTERS:
            raise DataError(f"{path} has a line of over {MAX_DOCUMENT_CHARACTERS:,} characters, the limit for JSON.")
        documents = []
        for source in sources:
            line += 1
            if source.strip():
                record = json_object(path, line, source)
                documents.append(_text_field(path, line, record))
                splits.add(str(record.get("split")))
        if len(splits) > 1:
            raise DataError(f"{path} mixes the splits {first_few(sorted(splits))}. Give each part a file of its own.")
        yield "".join(documents)


def _text_field(path: Path, line: int, record: dict[str, object]) -> str:
    text = next((record[field] for field in _TEXT_FIELDS if field in record), None)
    if not isinstance(text, str):
        raise DataError(
            f"{path}, line {line:,}: JSON Lines need a string under text or content, and its fields are "
            f"{first_few(record) or 'none'}. Put the document under text. {_AS_IT_IS}"
        )
    return text if text.endswith("\n") else f"{text}\n"


def _decoded(path: Path) -> Iterator[str]:
    """Yield a file's text. It must be UTF-8: a corpus is too large to hold while its encoding is worked out."""
    line = 1
    with reading(path), path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        while piece := file.read(PIECE_CHARACTERS):
            if found := _NOT_TEXT.search(piece):
                line += piece.count("\n", 0, found.start())
                raise DataError(
                    f"{path} is not UTF-8 text: line {line:,} has the byte {ord(found[0]) & 0xFF:#04x}. Convert it "
                    f"from {unread_format(path.name) or 'its format or encoding'} to plain UTF-8, or move it away."
                )
            line += piece.count("\n")
            yield piece


def _part_of_each(source: Path, files: list[Path]) -> dict[Path, str]:
    """Return each file's part by its name, or "": wiki.test.raw is the test part, and The Night Train.txt a book."""
    parts = {file: _plain_part(str(file.relative_to(source))) for file in files}
    if all(parts.values()):
        return parts
    # Only the first names that differ count now: a test folder deep among the files, as source code has, is no part.
    root = os.path.commonpath([file.parent for file in files])
    names = {file: file.relative_to(root).parts[0] for file in files}
    by_name = _parts_of_names(source, set(names.values()))
    return {file: by_name[name] for file, name in names.items()}


def _parts_of_names(source: Path, names: set[str]) -> dict[str, str]:
    """Return each name's part. Among other words, a part's name counts if another file differs only in it."""
    hinted, rest, families, found = {}, {}, defaultdict(set), {}
    for name in names:
        parts = parts_named_in(Path(name).stem)
        hinted[name] = parts.pop() if len(parts) == 1 else ""
        rest[name] = tuple(word for word in words_of(Path(name).stem) if word not in PART_NAMES)
        families[rest[name]].add(hinted[name])
    all_hinted = all(hinted.values())
    for name, hint in sorted(hinted.items()):
        found[name] = _plain_part(name) or (hint if all_hinted or len(families[rest[name]]) > 1 else "")
        doubtful = hint in ("valid", "test") and " " not in name and words_of(Path(name).stem)[-1] in PART_NAMES
        if doubtful and not found[name]:
            raise DataError(
                f"In {source}, {name} could be the {hint} part, or text to train on. Name it "
                f"{hint}{Path(name).suffix} for the one, or leave that word out for the other."
            )
    return found


def _plain_part(path: str) -> str:
    """Return the one part that a name in a path gives, between its dots, with no other word: train_01, ptb.valid."""
    for name in path.split("/"):
        stretches = (" ".join(word for word in words_of(each) if word not in _FILLERS) for each in name.split("."))
        if len(parts := {PART_NAMES[stretch] for stretch in stretches if stretch in PART_NAMES}) == 1:
            return parts.pop()
    return ""
