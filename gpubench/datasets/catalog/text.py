"""Custom text: a file, or a folder of them. Split it, pack each part's tokens once, and count its windows."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gpubench.dataset_info import SPLITS, ArraySpec, Dataset, Split, Task
from gpubench.datasets import copies
from gpubench.datasets.declaration import DataRequest, DatasetSpec
from gpubench.datasets.locate import as_text, custom_path
from gpubench.datasets.parts import unused_holdout
from gpubench.datasets.text import tokenizing
from gpubench.datasets.text.files import find_parts, pieces
from gpubench.errors import DataError
from gpubench.storage.arrays import save_arrays, write_rows
from gpubench.storage.cache.packs import cached_dataset, digests_file, stamp
from gpubench.storage.locks_and_space import require_space

_FORMAT = 2
_PASSAGE_TOKENS, _PASSAGE_CHARACTERS = 64, 256  # some 50 words, which nobody writes twice by chance
_SHOWN_LENGTH = 64  # the windows that are counted where no model gives a length


class _Span(NamedTuple):
    """The characters from `start` to `stop` of some files that are joined end to end."""

    files: list[Path]
    start: int
    stop: int

    def cut(self, characters: int) -> tuple["_Span", "_Span"]:
        """Return the first `characters`, and the rest."""
        return self._replace(stop=self.start + characters), self._replace(start=self.start + characters)


def open_text(name: str, source: Path, request: DataRequest) -> Dataset:
    """Return the text in a file or folder, as windows of `request.sequence_length` tokens."""
    parts, notes = find_parts(source)
    tokenizer = tokenizing.locate_tokenizer(request)
    files = {part: stamp(paths) for part, paths in parts.items()}
    version = stamp([tokenizer] if tokenizer else [], _FORMAT, files, request.holdout)
    build = partial(_pack, name=name, source=source, parts=parts, file=tokenizer, request=request)
    packed = cached_dataset(request.cache_dir, name, version, build, request.progress)
    notes |= packed.notes
    notes |= unused_holdout(request) if "valid" in parts else {}
    return _in_windows(replace(packed, notes=notes), source, request.sequence_length)


def token_counts(dataset: Dataset) -> dict[str, int]:
    return {part: len(np.load(split.index, mmap_mode="r")) for part, split in dataset.splits.items()}


def _pack(
    folder: Path, name: str, source: Path, parts: dict[str, list[Path]], file: Path | None, request: DataRequest
) -> Dataset:
    """Write each part's tokens. The splits that are returned count tokens, not yet windows."""
    tokenizer = tokenizing.from_file(file) if file else None
    characters: set[str] = set()
    whole = {}
    for part, files in parts.items():
        length = 0
        for piece in _reported(pieces(files), f"Reading the {part} text", None, request):
            length += len(piece)
            characters.update(() if tokenizer else piece)
        whole[part] = _Span(files, 0, length)
    if not (total := sum(span.stop for span in whole.values())):
        raise DataError(f"{source} is empty or holds no files. --data-dir must be a text file, or a folder of them.")
    classes = sorted(characters)
    tokenizer = tokenizer or tokenizing.by_characters(classes)
    dtype = np.dtype("<u2" if tokenizer.vocabulary <= 1 << 16 else "<u4")
    require_space(folder, total * dtype.itemsize // (4 if file else 1), f"Packing {name}")  # 4 characters a token
    fingerprint, splits = hashlib.sha256(ascii((tokenizer.vocabulary, classes)).encode()), {}
    for part, span in _split(whole, request.holdout).items():
        text = _reported(pieces(*span), f"Packing the {part} text", span.stop - span.start, request)
        path = folder / f"{part}.npy"
        count, digest = write_rows(path, tokenizer.tokens(text), (), dtype)
        fingerprint.update(f" {part} {digest}".encode())
        splits[part] = Split(examples=count, index=str(path))
    task = Task(kind="language", outputs=tokenizer.vocabulary)
    notes = _compare_parts(source, splits, set(parts), _PASSAGE_TOKENS if file else _PASSAGE_CHARACTERS)
    return Dataset(
        name=name, fingerprint=fingerprint.hexdigest()[:16], classes=classes, splits=splits, task=task, notes=notes
    )


def _compare_parts(source: Path, splits: dict[str, Split], named: set[str], length: int) -> dict[str, str]:
    """Store a sample of each part's passages. Refuse, or warn of, scored parts that the training part has too."""
    tokens, notes = {part: np.load(split.index, mmap_mode="r") for part, split in splits.items()}, {}
    for part, split in splits.items():
        sample, counts = copies.sample_passages(tokens[part], length)
        save_arrays(digests_file(split), {"digests": sample[counts <= copies.RARE] if part == "train" else sample})
        if part == "train" or "train" not in splits or not len(sample):
            continue
        learned = copies.count_passages(tokens["train"], length, sample)
        # A part that was cut from the end of a repetitive text is a fair sample of it.
        share = np.average((learned > 0) & ((learned <= copies.RARE) | (part in named)), weights=counts)
        finding = f"{share:.1%} of the {part} part of {as_text(source)} is in the training part too, word for word"
        if share > copies.MOST_COPIED_TEXT:
            raise DataError(f"{finding}, so the score would be too high. Remove the copies, or give other {part} text.")
        if share >= 0.001:
            notes[f"duplicate-{part}-text"] = f"{finding}."
    return notes


def _reported(text: Iterable[str], task: str, total: int | None, request: DataRequest) -> Iterator[str]:
    done = 0
    for piece in text:
        yield piece
        done += len(piece)
        request.progress(task, done, total, "characters")


def _split(whole: dict[str, _Span], holdout: float | None) -> dict[str, _Span]:
    """Return the parts, with those that the files lack taken from the end of the training text."""
    parts = dict(whole)
    if "test" not in parts:
        parts["train"], parts["test"] = parts["train"].cut(parts["train"].stop * 9 // 10)
    if holdout and "train" in parts and "valid" not in parts:
        parts["train"], parts["valid"] = parts["train"].cut(round(parts["train"].stop * (1 - holdout)))
    return {part: parts[part] for part in SPLITS if part in parts}


def _in_windows(packed: Dataset, source: Path, length: int | None) -> Dataset:
    """Return the data set with its examples counted in windows. A window needs one more token, as its last target."""
    part, fewest = min(((part, split.examples) for part, split in packed.splits.items()), key=lambda pair: pair[1])
    length = length or max(min(_SHOWN_LENGTH, fewest - 1), 1)
    if fewest <= length:
        shorter = f", or --sequence-length {fewest - 1}" if fewest > 1 else ""
        raise DataError(
            f"The {part} part of {source} is shorter than one window: it has {fewest:,} token(s), and a sequence "
            f"of {length:,} needs {length + 1:,}. Use a longer text{shorter}."
        )
    assert packed.task is not None
    window = ArraySpec((length,), "int64")
    splits = {part: replace(split, examples=(split.examples - 1) // length) for part, split in packed.splits.items()}
    return replace(packed, splits=splits, task=replace(packed.task, inputs=window, targets=window))


SPEC = DatasetSpec(
    title="Custom text",
    kind="text",
    preset="text-gpt2",
    open=lambda request: open_text("text", custom_path(request, "text", "a text file, or a folder of them"), request),
)
