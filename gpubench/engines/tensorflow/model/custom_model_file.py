"""Get a Keras model out of the user's saved file or code, or from keras.applications."""

import inspect
import re
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

from gpubench import models
from gpubench.config import RunConfig
from gpubench.errors import UsageError, unknown_name
from gpubench.models.custom import CustomFile
from gpubench.worker.custom_model import refusing_errors, wrong_type_error


def read_model(config: RunConfig, shape: tuple[int, ...], outputs: int) -> Any:
    source = models.parse(config.model)
    file = source.file
    with refusing_errors(f"Cannot load the model {config.model}"):
        if file is None:
            model = _application(source.name, shape, outputs)
        elif file.function is None:
            model = _saved(file)
        else:
            # `clear_session` resets the graph, which would take the distribution strategy's scope with it.
            with mock.patch.object(tf.compat.v1, "reset_default_graph"):
                model = file.build(shape, outputs)
    if not isinstance(model, keras.Model):
        raise wrong_type_error(config.engine, config.model, model, "keras.Model")
    return model


def _application(name: str, shape: tuple[int, ...], outputs: int) -> Any:
    """Return a model of keras.applications with random weights, which returns logits and does not scale its input."""
    known = {each.lower(): member for each, member in vars(keras.applications).items() if inspect.isfunction(member)}
    if name.lower() not in known:
        raise unknown_name("model of keras.applications", name, known)
    function = known[name.lower()]
    unscaled = (
        {"include_preprocessing": False} if "include_preprocessing" in inspect.signature(function).parameters else {}
    )
    return function(weights=None, input_shape=shape, classes=outputs, classifier_activation=None, **unscaled)


def _saved(file: CustomFile) -> Any:
    try:
        return keras.saving.load_model(file.path, compile=False, safe_mode=True)
    except (TypeError, ValueError) as error:
        if not (custom := re.search(r"Could not locate (?:class|function) '(.+?)'", str(error))):
            raise
        raise UsageError(
            f"{file} needs {custom[1]}, whose code a .keras file does not hold. Write a FILE.py that defines "
            "or imports it and whose `build()` returns `keras.saving.load_model(...)`, and use --model FILE.py."
        ) from error
