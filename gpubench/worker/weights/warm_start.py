"""Load a model's weights from an earlier run, a Keras weights file or a PyTorch state dict."""

import io
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gpubench import models
from gpubench.config import RunConfig
from gpubench.dataset_info import Task
from gpubench.datasets.catalog.imagenette import IMAGENET_PLACES
from gpubench.errors import DataError, UsageError
from gpubench.models.pretrained import is_state_dict
from gpubench.storage.arrays import Arrays, load_arrays
from gpubench.worker.weights.state_dicts import refuse_misfits

if TYPE_CHECKING:
    from gpubench.worker.engine_api import Model

IMAGENET_CLASSES = 1000


@dataclass(frozen=True)
class LayerWeights:
    kind: str  # the name of its Keras class
    name: str
    weights: list[str]
    layers: list["LayerWeights"] | None = None  # of a nested model


def check_fit(needed: Mapping[str, Any], arrays: Mapping[str, Any], source: object) -> None:
    """Refuse arrays whose names and shapes are not exactly those needed."""
    shapes = [(name, arrays[name].shape, own.shape) for name, own in needed.items() if name in arrays]
    refuse_misfits(
        source,
        missing=[name for name in needed if name not in arrays],
        left_over=[name for name in arrays if name not in needed],
        reshaped=[(name, found, own) for name, found, own in shapes if tuple(found) != tuple(own)],
    )


def load_weights(model: "Model", path: Path, warn: Callable[[str, str], None]) -> None:
    """Give the model the file's weights: all of them for `eval`, and else those that training starts from."""
    if not is_loaded_with_model(model.config, path):
        model.write_weights((scored_weights if model.config.mode == "eval" else starting_weights)(model, path, warn))


def starting_weights(model: "Model", path: Path, warn: Callable[[str, str], None]) -> Arrays:
    """Return the file's arrays under the model's names, checked against its own.

    The head is left out where the data may have other classes: a run's or a Keras file's always, and a state dict's
    if none of its arrays fits. A language model's never is.
    """
    weighted, current = list(_with_weights(model.layer_weights())), model.read_weights()
    head = [] if model.task.kind == "language" else weighted.pop(_head_place(weighted, current, model.task)).weights
    arrays = _read(model, path, weighted)
    if is_state_dict(path) and any(name in arrays and arrays[name].shape == current[name].shape for name in head):
        head = []
    elif is_state_dict(path) and head:
        warn("new-head", f"{path.name} has no head of this shape, so {' and '.join(head)} start from random values.")
    return _checked(arrays, current, path, spared=head)


def scored_weights(model: "Model", path: Path, warn: Callable[[str, str], None]) -> Arrays:
    """Return all of the file's arrays, checked. A published ImageNet head is cut down to Imagenette's classes."""
    weighted, current, task = list(_with_weights(model.layer_weights())), model.read_weights(), model.task
    arrays = _read(model, path, weighted)
    known = model.config.weights != "none" and task.class_names and set(task.class_names) <= set(IMAGENET_PLACES)
    head = weighted[_head_place(weighted, current, task)].weights if known else []
    if head and all(name in arrays and IMAGENET_CLASSES in arrays[name].shape for name in head):
        places = [IMAGENET_PLACES[name] for name in task.class_names]
        arrays |= {name: np.take(arrays[name], places, arrays[name].shape.index(IMAGENET_CLASSES)) for name in head}
        warn(
            "fewer-classes",
            f"The model chooses among these {len(places)} of its 1,000 classes, so it scores higher than on ImageNet.",
        )
    return _checked(arrays, current, path, spared=[])


def _checked(arrays: Arrays, current: Arrays, path: Path, spared: list[str]) -> Arrays:
    """Return the arrays but the `spared`, if they are what the model needs. Adapters start afresh if there are none."""
    if not any(".lora_" in name for name in arrays):
        current = {name: own for name, own in current.items() if ".lora_" not in name}
    arrays, needed = ({name: each[name] for name in each if name not in spared} for each in (arrays, current))
    check_fit(needed, arrays, path)
    return arrays


def _head_place(weighted: list[LayerWeights], current: Arrays, task: Task) -> int:
    """Find the last layer that is as wide as the outputs: a module may declare its layers in any order."""
    width = 1 if task.one_logit else task.outputs
    places = [place for place, layer in enumerate(weighted) if width in current[layer.weights[-1]].shape]
    return places[-1] if places else -1


def is_loaded_with_model(config: RunConfig, path: Path) -> bool:
    """Return whether transformers reads this file as it builds the model: only it knows how each was once laid out."""
    return models.parse(config.model).kind == "hf" and is_state_dict(path)


def _read(model: "Model", path: Path, wanted: list[LayerWeights]) -> Arrays:
    if is_state_dict(path):
        return model.read_state_dict(path)
    if path.suffix == ".npz":
        return load_arrays(path, lazily=bool(model.config.shard or model.config.lora))
    try:
        return _from_keras(path, model.layer_weights(), wanted)
    except (OSError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise DataError(f"{path} is damaged or holds no weights for this model ({error}).") from error


def _with_weights(layers: list[LayerWeights]) -> Iterator[LayerWeights]:
    for layer in layers:
        yield from _with_weights(layer.layers) if layer.layers is not None else [layer] if layer.weights else []


def _from_keras(path: Path, layers: list[LayerWeights], body: list[LayerWeights]) -> Arrays:
    """Read a Keras file, which goes by the order of the layers and not by their names."""
    import h5py

    source: Any = path
    if path.suffix == ".keras":
        with zipfile.ZipFile(path) as archive:
            source = io.BytesIO(archive.read("model.weights.h5"))
    with h5py.File(source, "r") as file:
        root = file.get("model_weights", file)
        stored = [own for own in (_legacy(root) if "layer_names" in root.attrs else _current(root, layers)) if own]
    theirs, ours = [len(arrays) for arrays in stored], [len(layer.weights) for layer in body]
    if ours not in (theirs, theirs[:-1]):  # the file may have a head
        raise UsageError(
            f"The weights in {path} do not fit: they are {sum(theirs)} arrays in {len(theirs)} layers, and the model "
            f"takes {sum(ours)} in {len(ours)}, layer by layer."
        )
    return dict(zip(chain(*(layer.weights for layer in body)), chain(*stored), strict=False))


def _legacy(root: Any) -> Iterator[list[np.ndarray]]:
    """Yield each layer's arrays in Keras' published files: attributes list the layers and their arrays in order."""
    for layer in root.attrs["layer_names"]:
        yield [root[layer][name][()] for name in root[layer].attrs["weight_names"]]


def _current(root: Any, layers: list[LayerWeights]) -> Iterator[list[np.ndarray]]:
    """Yield each layer's arrays in Keras 3's files: a group is named by its class and its place among that class."""
    groups = dict(root["layers"])
    seen: Counter[str] = Counter()
    for layer in layers:
        kind = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", layer.kind).lower()  # in snake case
        group = groups.pop(f"{kind}_{seen[kind]}" if seen[kind] else kind, None)
        seen[kind] += 1
        if group is not None:
            yield from [_variables(group)] if layer.layers is None else _current(group, layer.layers)
    yield from map(_variables, groups.values())  # layers that the model lacks, so that they are counted


def _variables(group: Any) -> list[np.ndarray]:
    return [group["vars"][str(index)][()] for index in range(len(group.get("vars", ())))]
