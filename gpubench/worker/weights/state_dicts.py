"""Read PyTorch's state dicts, whole or in shards, and match their names to a model's. Both engines share this."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gpubench.errors import DataError, UsageError
from gpubench.models.pretrained import INDEX, is_pickled
from gpubench.storage.arrays import Arrays, LazyArray

# What torch.compile, activation checkpointing and FSDP put into the names of any part that they wrap.
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_NAMES_SHOWN = 4


def read(path: Path, unpickle: Callable[[Path], Arrays] | None = None) -> Arrays:
    """Return the arrays in a file, or in the shards that it lists. `unpickle` reads what `torch.save` wrote."""
    if not path.name.endswith(INDEX):
        if not is_pickled(path):
            return _read_safetensors(path)
        if unpickle is None:
            raise UsageError(f"Only PyTorch reads {path}. Use --engine torch, or save the weights as .safetensors.")
        return unpickle(path)
    try:
        shards = sorted({path.with_name(name) for name in json.loads(path.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{path} is damaged: it does not list the files beside it ({error}).") from error
    if absent := [shard.name for shard in shards if not shard.is_file()]:
        raise DataError(f"{path} lists shards that are not beside it: {_some(absent)}.")
    return {name: array for shard in shards for name, array in read(shard, unpickle).items()}


def _read_safetensors(path: Path) -> dict[str, Any]:
    """Return LazyArrays, with half precision read as float32."""
    from ml_dtypes import bfloat16  # importing it teaches NumPy the type
    from safetensors import SafetensorError, safe_open

    def read(name: str) -> np.ndarray:
        with safe_open(path, "numpy") as file:
            array = file.get_tensor(name)
        return np.asarray(array, np.float32 if array.dtype in (bfloat16, np.float16) else None)

    try:
        with safe_open(path, "numpy") as file:
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            kinds = {part.get_dtype() for part in parts.values()}
            if quantized := [kind for kind in kinds if kind.startswith(("F8", "F6_", "F4"))]:
                raise DataError(f"{path} holds quantized weights ({min(quantized)}). Give them in fp32, fp16 or bf16.")
            return {name: LazyArray(tuple(part.get_shape()), partial(read, name)) for name, part in parts.items()}
    except (SafetensorError, OSError) as error:
        raise DataError(f"{path} is damaged or is no safetensors file ({error}).") from error


def unwrapped(stored: Arrays, names: Collection[str]) -> Arrays:
    """Return the arrays under the model's `names`, where they differ only by what wraps the saved model or this one.

    The prefix that is taken off, such as `module.`, is the shortest that makes most names match. Arrays outside it
    keep their names, so that none is lost unnoticed.
    """
    own = {_WRAPPERS.sub("", name): name for name in names}
    plain = {_WRAPPERS.sub("", key): array for key, array in stored.items()}
    shared = set.intersection(*(set(_prefixes(name.rpartition(".")[0])) for name in own))  # never a layer's own name
    matches = Counter(
        (theirs, ours)
        for key in plain
        for theirs in _prefixes(key)
        for ours in shared
        if ours + key.removeprefix(theirs) in own
    )
    theirs, ours = max(matches, key=lambda pair: (matches[pair], -len("".join(pair))), default=("", ""))
    renamed = {
        ours + key.removeprefix(theirs) if key.startswith(theirs) else key: array for key, array in plain.items()
    }
    return {own.get(key, key): array for key, array in renamed.items()} if len(renamed) == len(stored) else stored


def _prefixes(name: str) -> list[str]:
    return ["", *(name[: dot.end()] for dot in re.finditer(r"\.", name))]


def refuse_misfits(
    source: object,
    *,
    missing: Iterable[str] = (),
    left_over: Iterable[str] = (),
    reshaped: Iterable[tuple[str, Sequence[int], Sequence[int]]] = (),
    untied: Iterable[str] = (),
) -> None:
    """Raise if any weight does not fit. `reshaped` has a name, the shape that was found and the model's own."""
    faults = {
        "Missing": list(missing),
        "Left over": list(left_over),
        "Of another shape": [
            f"{name} (the model has {tuple(own)}, they {tuple(found)})" for name, found, own in reshaped
        ],
        "Tied in the model, but different here": list(untied),
    }
    if listed := [f"{fault}: {_some(names)}." for fault, names in faults.items() if names]:
        raise UsageError(f"The weights in {source} do not fit the model. {' '.join(listed)}")


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
