"""Custom arrays: check the inputs and targets in an .npz file, and pack them."""

import hashlib
import itertools
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from gpubench.dataset_info import SPLITS, ArraySpec, Dataset, ImageSpec
from gpubench.datasets.copies import has_few_values, repeat_by_chance, without_copies
from gpubench.datasets.declaration import DataRequest, DatasetSpec
from gpubench.datasets.formats.npz import StoredArray, list_arrays
from gpubench.datasets.formats.tables import plain_name
from gpubench.datasets.image_folders.scanning import digest_of
from gpubench.datasets.locate import custom_path
from gpubench.datasets.parts import PART_NAMES, held_out, untrained_notes, unused_holdout
from gpubench.datasets.targets import as_float32, check_finite, reading_of, task_for_targets
from gpubench.errors import DataError, first_few
from gpubench.storage.arrays import write_rows
from gpubench.storage.cache.packs import cached_dataset, digest_numbers, stamp, write_split
from gpubench.storage.locks_and_space import readable_size, require_space
from gpubench.storage.progress import Progress

MAX_EXAMPLES = 5_000_000
MAX_INPUT_BYTES = 100 * 10**9
MAX_EXAMPLE_BYTES = 500 * 10**6
_FORMAT = 4
_CHANNELS = (1, 3, 4)
_MOST_BANDS = 16  # a first axis up to this size is more likely a satellite's bands than an image's height
_SIDES = {"x": ("x", "images", "inputs", "features", "data"), "y": ("y", "labels", "targets")}


class _SplitArrays(NamedTuple):
    inputs: StoredArray
    targets: StoredArray

    @property
    def examples(self) -> int:
        return self.inputs.shape[0]


def _open(request: DataRequest) -> Dataset:
    """Return the data set in an .npz file, packing it on first use."""
    file = custom_path(request, "arrays", "an .npz file with x_train, y_train, x_test and y_test", Path.is_file)
    split = (request.holdout, request.split_seed) if request.holdout else None
    version = stamp([file], _FORMAT, reading_of(request.loss), split)
    build = partial(_build, file=file, request=request)
    return cached_dataset(request.cache_dir, "arrays", version, build, request.progress)


def _build(folder: Path, file: Path, request: DataRequest) -> Dataset:
    parts = _find_parts(file)
    example = _packed_as(parts["train"].inputs)
    pack_bytes = _checked_size(file, sum(part.examples for part in parts.values()), example)
    task, labels = task_for_targets(_targets(parts), request.loss, f"y in {file}")
    rows, notes = _split_rows(parts, request), dict[str, str]()
    names = np.array([f"{name}-{row:05d}" for name, part in parts.items() for row in range(part.examples)])
    pack, digests = folder / "inputs.npy", np.zeros(len(names), np.int64)
    require_space(folder, pack_bytes, "Packing the arrays")
    blocks = _input_blocks(parts, example.dtype, digests, request.progress)
    _, contents = write_rows(pack, blocks, example.shape, example.dtype)
    categorical = has_few_values(np.load(pack, mmap_mode="r"))
    scored = [digests[chosen] for name, chosen in rows.items() if name != "train"]
    if not (categorical and all(repeat_by_chance(digests[rows["train"]], part) for part in scored)):
        kept, notes = without_copies({name: chosen.tolist() for name, chosen in rows.items()}, digests.item)
        rows["train"] = np.array(kept["train"], np.int64)
    if labels.ndim == 1:
        learned, tested = (set(labels[rows[name]].tolist()) for name in ("train", "test"))
        notes |= untrained_notes(learned, tested, task.class_names)
    fingerprint = hashlib.sha256(ascii((contents, example.shape, example.dtype, task.class_names)).encode())
    for name, chosen in rows.items():
        fingerprint.update(f"{name} {labels[chosen].shape}".encode() + chosen.tobytes() + labels[chosen].tobytes())
    known = {name: digests[chosen] for name, chosen in rows.items()}
    if categorical and repeat_by_chance(known["train"], digests[:0]):  # then a match would prove no leak
        known["train"] = digests[:0]
    splits = {
        name: write_split(folder, name, labels=labels[chosen], names=names[chosen], rows=chosen, digests=known[name])
        for name, chosen in rows.items()
    }
    return Dataset(
        name="arrays",
        fingerprint=fingerprint.hexdigest()[:16],
        classes=task.class_names,
        multi_label=task.multi_label,
        splits=splits,
        pack=str(pack),
        notes=notes | (unused_holdout(request) if "valid" in parts else {}),
        task=replace(task, inputs=example, image=ImageSpec() if example.dtype == "uint8" else None),
    )


def _find_parts(file: Path) -> dict[str, _SplitArrays]:
    """Return each part's arrays, whose names may be spelt as in X_train, y_val or test_images."""
    arrays = list_arrays(file)
    spellings = {
        spelling: f"{side}_{part}"
        for side, nouns in _SIDES.items()
        for noun, (word, part) in itertools.product(nouns, PART_NAMES.items())
        for spelling in (noun + word, word + noun)
    }
    if {"xtrain", "ytrain"} <= {plain_name(array.name) for array in arrays}:  # then train_labels is something else
        spellings = {spelling: name for spelling, name in spellings.items() if spelling[0] in "xy"}
    found: dict[str, StoredArray] = {}
    for array in arrays:
        name = spellings.get(plain_name(array.name))
        if name and found.setdefault(name, array) is not array:
            raise DataError(f"{file} has both {found[name].name} and {array.name}. Keep one.")
    wanted = [part for part in SPLITS if part != "valid" or {"x_valid", "y_valid"} & set(found)]
    if absent := [f"{side}_{part}" for part in wanted for side in "xy" if f"{side}_{part}" not in found]:
        raise DataError(
            f"{file} lacks {', '.join(absent)}. It holds {first_few(array.name for array in arrays) or 'no arrays'}. "
            "Write it with np.savez(FILE, x_train=..., y_train=..., x_test=..., y_test=...)."
        )
    parts = {part: _SplitArrays(found[f"x_{part}"], found[f"y_{part}"]) for part in wanted}
    for part in parts.values():
        _check_part(part, parts["train"])
    return parts


def _check_part(part: _SplitArrays, train: _SplitArrays) -> None:
    for array in part:
        if array.dtype.hasobject:
            raise DataError(
                f"{array} holds pickled Python objects, which are never loaded because that can run code. "
                "Save an array of numbers whose rows have one length, as np.asarray(x, dtype='float32') gives."
            )
        if not array.shape or array.size_bytes <= 0:
            raise DataError(f"{array} has the shape {array.shape}. It needs a row of values for each example.")
    if part.inputs.dtype.kind not in "biuf":
        raise DataError(f"{part.inputs} holds {part.inputs.dtype}, not real numbers. Convert it.")
    if part.targets.shape[0] != part.examples:
        raise DataError(
            f"{part.inputs} has {part.examples:,} rows, and {part.targets.name} has {part.targets.shape[0]:,}. "
            "Each example needs one row in both."
        )
    for first, other, form_of in zip(train, part, (_packed_as, _target_form), strict=True):
        if form_of(first) != form_of(other):
            raise DataError(
                f"The rows of {first} are {first.dtype} {first.shape[1:]}, and those of {other.name} are "
                f"{other.dtype} {other.shape[1:]}. Give them one shape and type."
            )


def _target_form(array: StoredArray) -> ArraySpec:
    return ArraySpec(array.shape[1:] or (1,), "numbers" if array.dtype.kind in "biuf" else array.dtype.kind)


def _packed_as(array: StoredArray) -> ArraySpec:
    """Return the shape and type in which an example's inputs are packed."""
    shape = array.shape[1:] or (1,)
    if array.dtype != np.uint8 or len(shape) not in (2, 3):
        return ArraySpec(shape, "int64" if array.dtype.kind in "iu" else "float32")
    if len(shape) == 3 and _has_channels_first(*shape):
        raise DataError(
            f"{array} has the shape {array.shape}: images with their channels first. "
            "Save x.transpose(0, 2, 3, 1), which has them last."
        )
    return ArraySpec((*shape, 1)[:3], "uint8")


def _has_channels_first(first: int, middle: int, last: int) -> bool:
    """Return whether an image's last two axes look more like its sides than its first two do."""
    if last in _CHANNELS:
        return False
    return first in _CHANNELS or first != middle == last or first <= min(_MOST_BANDS, middle - 1, last - 1)


def _checked_size(file: Path, examples: int, example: ArraySpec) -> int:
    """Return the bytes that the packed inputs take, which must be within the limits."""
    example_bytes = math.prod(example.shape) * np.dtype(example.dtype).itemsize
    if examples > MAX_EXAMPLES or example_bytes > MAX_EXAMPLE_BYTES or examples * example_bytes > MAX_INPUT_BYTES:
        raise DataError(
            f"{file} has {examples:,} examples of {readable_size(example_bytes)} as {example.dtype}; the limits are "
            f"{MAX_EXAMPLES:,} examples, {readable_size(MAX_EXAMPLE_BYTES)} each and {readable_size(MAX_INPUT_BYTES)} "
            "in all. Save less, or feed them with --dataset FILE.py:function."
        )
    return examples * example_bytes


def _targets(parts: dict[str, _SplitArrays]) -> np.ndarray:
    """Return the targets of all parts as one array, so that they all get the same classes."""
    found = []
    for _, array in parts.values():
        targets = array.whole()
        check_finite(targets, str(array))
        found.append(targets[:, None] if targets.ndim == 1 else targets)
    return np.concatenate(found)


def _split_rows(parts: dict[str, _SplitArrays], request: DataRequest) -> dict[str, np.ndarray]:
    """Return each split's rows in the pack."""
    rows, first = {}, 0
    for name, part in parts.items():
        rows[name] = np.arange(first, first + part.examples, dtype=np.int64)
        first += part.examples
    if request.holdout and "valid" not in rows:
        rows["valid"] = np.array(held_out(len(rows["train"]), request, "example"), np.int64)
        rows["train"] = np.setdiff1d(rows["train"], rows["valid"])
    return {name: rows[name] for name in SPLITS if name in rows}


def _input_blocks(
    parts: dict[str, _SplitArrays], dtype: str, digests: np.ndarray, progress: Progress
) -> Iterator[np.ndarray]:
    """Yield the inputs of all parts as `dtype`, and fill `digests` with an int64 digest of each example."""
    done = 0
    for array, _ in parts.values():
        first = done
        for raw in array.blocks():
            if dtype == "int64" and int(raw.max()) > np.iinfo(np.int64).max:
                raise DataError(f"{array} has the number {raw.max()}, which is too large for int64. Save it as floats.")
            block = as_float32(raw, str(array), done - first) if dtype == "float32" else raw.astype(dtype, copy=False)
            digests[done : done + len(block)] = digest_numbers(digest_of(row.tobytes()) for row in block)
            done += len(block)
            yield block
            progress("Packing the arrays", done, len(digests), "examples")


SPEC = DatasetSpec(title="Custom arrays", kind="arrays", preset="arrays-mlp", open=_open)
