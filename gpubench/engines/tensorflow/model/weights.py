"""Read and write a model's variables as named arrays, for one replica or for each."""

from typing import Any

import keras
import numpy as np

from gpubench.engines.tensorflow.strategy import Replicas
from gpubench.storage.arrays import Arrays
from gpubench.worker.weights.warm_start import LayerWeights


def named(variables: list[Any]) -> dict[str, Any]:
    """Return the variables by path. Keras lets two variables share one, so later ones are numbered."""
    names: dict[str, Any] = {}
    for variable in variables:
        names[variable.path if variable.path not in names else f"{variable.path}#{len(names)}"] = variable
    return names


def read(variables: dict[str, Any]) -> Arrays:
    return {name: np.asarray(variable.numpy()) for name, variable in variables.items()}


def write(variables: dict[str, Any], arrays: Arrays) -> None:
    for name, array in arrays.items():
        variables[name].assign(array)


def by_layer(model: Any, names: dict[int, str]) -> list[LayerWeights]:
    """Describe the model's layers. `names` has each variable's name by its id."""
    return [
        LayerWeights(
            type(layer).__name__.removeprefix("Fused"),
            layer.name,
            [names[id(variable)] for variable in layer.weights],
            by_layer(layer, names) if isinstance(layer, keras.Model) else None,
        )
        for layer in model.layers
    ]


def read_each(variables: dict[str, Any], replicas: Replicas) -> Arrays:
    """Read each replica's copy, stacked along a new first axis. Batch-norm statistics and random states differ."""
    local = {
        name: np.stack([copy.numpy() for copy in replicas.local(variable.value)])
        for name, variable in variables.items()
    }
    return replicas.gather_arrays(local)


def write_each(variables: dict[str, Any], arrays: Arrays, replicas: Replicas) -> None:
    for name, variable in variables.items():
        for replica, copy in enumerate(replicas.local(variable.value), start=replicas.first):
            copy.assign(arrays[name][replica])
