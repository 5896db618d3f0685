"""Read a state dict for a module, also from what `torch.save` wrote, without running any code in the file."""

import argparse
import json
import pickle
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpubench.engines.torch.model.llama import Llama
from gpubench.engines.torch.model.lora import plain_name
from gpubench.errors import DataError, UsageError
from gpubench.models.decoder import NORM_EPSILON
from gpubench.storage.arrays import Arrays
from gpubench.worker.weights import state_dicts

# Where training scripts keep the model in a checkpoint, in order of preference.
_MODEL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "module", "net")
# Plain values that they keep beside it: their arguments, and NumPy's numbers.
_HARMLESS = [
    argparse.Namespace,
    PosixPath,
    np.float64(0).__reduce__()[0],
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int64")),
]


def read(path: Path) -> Arrays:
    return state_dicts.read(path, _unpickle)


def for_module(module: nn.Module, path: Path) -> Arrays:
    """Return a file's arrays under the module's names. A tied weight is needed under only one of its names."""
    own = {plain_name(name): tensor for name, tensor in module.state_dict(keep_vars=True).items()}
    arrays, tied = state_dicts.unwrapped(read(path), own), defaultdict(list)
    for path_in_module, part in module.named_modules():
        prefix = f"{path_in_module}." if path_in_module else ""
        if hasattr(part, "base_model_prefix") and any(name.startswith(prefix) for name in arrays.keys() - own.keys()):
            arrays = _renamed_by_transformers(part, prefix, arrays)
            break
    for name, tensor in own.items():
        tied[id(tensor)].append(name)
        if name.endswith("num_batches_tracked"):  # older files lack this counter, and PyTorch lets them
            arrays.setdefault(name, tensor.cpu().numpy())
    for names in tied.values():
        if given := [name for name in names if name in arrays]:
            if not all(np.array_equal(arrays[given[0]], arrays[name]) for name in given[1:]):
                state_dicts.refuse_misfits(path, untied=given)
            arrays |= dict.fromkeys(names, arrays[given[0]])
    return arrays


def for_llama(model: Llama, path: Path, name: str) -> Arrays:
    """Return a file's arrays for a Llama, once the configuration beside it, if any, agrees in what has no weights."""
    arrays, shape = for_module(model, path), model.shape
    if shape.tied and np.array_equal(arrays.get("lm_head.weight", ()), arrays.get("model.embed_tokens.weight", 0)):
        del arrays["lm_head.weight"]
    if (file := path.with_name("config.json")).is_file():
        declared = json.loads(file.read_bytes())
        rope = declared | (declared.get("rope_parameters") or declared.get("rope_scaling") or {})
        found = {"heads": declared.get("num_attention_heads"), "epsilon": declared.get("rms_norm_eps")}
        found |= {"rotary base": rope.get("rope_theta"), "rotary scaling": rope.get("factor", 1)}
        own = dict(zip(found, (shape.heads, NORM_EPSILON, shape.rope_base, shape.rope_factor), strict=True))
        if found := {key: value for key, value in found.items() if value not in (None, own[key])}:
            differing = "; ".join(f"{key} {value}, not {own[key]:g}" for key, value in found.items())
            raise UsageError(f"The weights in {path} are not for {name}: they have {differing}. Use --model hf:NAME.")
    return arrays


def load_strictly(empty: Any, path: Path) -> Any:
    """Load a file for a model of transformers, and refuse whatever that would only log and leave random."""
    names = {*empty.state_dict(), *empty.base_model.state_dict()}  # it also reads a file of the body alone
    model, report = _load_like(empty, state_dicts.unwrapped(read(path), names))
    state_dicts.refuse_misfits(
        path,
        missing=sorted(report["missing_keys"]),
        left_over=sorted(report["unexpected_keys"]),
        reshaped=sorted(report["mismatched_keys"]),
        untied=sorted(dict(model.named_parameters()).keys() - dict(empty.named_parameters()).keys()),
    )
    return model


def _load_like(model: Any, arrays: Arrays) -> tuple[Any, dict[str, Any]]:
    """Return a new model of transformers like this one with these weights, and its report of those that do not fit."""
    stored = {name: torch.from_numpy(np.asarray(array)) for name, array in arrays.items()}
    options = {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True}
    return type(model).from_pretrained(None, config=model.config, state_dict=stored, **options)


def _renamed_by_transformers(part: nn.Module, prefix: str, arrays: Arrays) -> Arrays:
    """Convert the arrays of a part that is a model of transformers: it saves other names and layouts than it uses."""
    inside = {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
    loaded, report = _load_like(part, inside)
    found = {name: tensor.numpy() for name, tensor in loaded.state_dict().items() if name not in report["missing_keys"]}
    # What does not fit stays, for the caller to judge. Only the shape matters of what was renamed as well.
    misfits = [*((name, ()) for name in report["unexpected_keys"]), *(entry[:2] for entry in report["mismatched_keys"])]
    found |= {name: inside.get(name, np.full(shape, np.nan)) for name, shape in misfits}
    outside = {name: array for name, array in arrays.items() if not name.startswith(prefix)}
    return outside | {prefix + name: array for name, array in found.items()}


def _unpickle(path: Path) -> Arrays:
    way_out = "Save the weights alone, with torch.save(model.state_dict(), FILE)."
    try:
        with torch.serialization.safe_globals(_HARMLESS):
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle raises anything
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
            raise UsageError(f"{path} holds a {found[1]}, and loading that could run code. {way_out}") from None
        raise DataError(f"{path} is damaged or is no state dict ({type(error).__name__}). {way_out}") from error
    groups = dict(_tensor_groups(saved, ()))
    usual = [keys for name in _MODEL_KEYS for keys in groups if keys[:1] == (name,)]
    usual = [keys for keys in usual if keys[0] == usual[0][0]]
    candidates = usual or [keys for keys in groups if keys] or list(groups)
    if len(candidates) != 1:
        held = f"several state dicts: {', '.join('.'.join(keys) for keys in candidates)}" if groups else "no state dict"
        raise UsageError(f"{path} holds {held}. {way_out}")
    # Copied, since tensors that shared their memory in the saved model need not be tied in this one.
    return {
        name: tensor.detach().to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True).numpy()
        for name, tensor in groups[candidates[0]].items()
    }


def _tensor_groups(saved: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], dict[str, Tensor]]]:
    """Yield each dictionary of named tensors, with the keys that lead to it. An optimizer's state is numbered."""
    named = {key: value for key, value in saved.items() if isinstance(key, str)} if isinstance(saved, Mapping) else {}
    if tensors := {key: value for key, value in named.items() if isinstance(value, Tensor)}:
        yield keys, tensors
    for key, value in named.items():
        yield from _tensor_groups(value, (*keys, key))
