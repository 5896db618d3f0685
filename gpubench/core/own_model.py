"""Load the user's own model, and check that it fits the data and the flags."""

import inspect
import math
import runpy
import sys
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from gpubench.config import RunConfig
from gpubench.core.channel import Channel
from gpubench.errors import UsageError
from gpubench.models.own import OwnModel
from gpubench.protocol import Task

Shape = tuple[int, int, int]
# What `build` is offered in a synthetic run without a data set.
_FREE_SIDE, _FREE_CHANNELS, _FREE_CLASSES = 224, 3, 1000
_SHAPE_NAMES = ("input_shape", "image_shape", "shape")
_CLASSES_NAMES = ("classes", "num_classes", "n_classes")
_PASSES_THROUGH = ("Identity", "IdentityN", "Cast", "Reshape", "Squeeze", "EnsureShape")


def leaves(model: Any) -> Iterator[Any]:
    """The layers in order, with nested models opened."""
    for layer in model.layers:
        yield from leaves(layer) if isinstance(layer, keras.Model) else [layer]


def shaped_for(model: keras.Model, images: Any) -> Any:
    """A model may take its pixels flat, or grey ones without their channel axis."""
    declared = _declared_input(model)
    return images if declared is None or len(declared) == 3 else tf.reshape(images, [-1, *declared])


def load(file: OwnModel, config: RunConfig, task: Task, policy: str, channel: Channel) -> tuple[Any, Shape, int]:
    """The model, the shape of its images and its count of classes. A task without classes fits any."""
    side = config.image_size or _FREE_SIDE
    shape = (side, side, task.channels or _FREE_CHANNELS)
    model = _read(file, shape, task.classes or _FREE_CLASSES)
    if len(getattr(model, "inputs", None) or [None]) > 1:
        raise UsageError(f"{file} has {len(model.inputs)} inputs; it must take one batch of images.")
    shape = _fitted_input(file, _declared_input(model), shape, free=not task.classes)
    try:
        outputs = model(shaped_for(model, tf.random.stateless_normal([2, *shape], [0, 0])), training=False)
    except (ValueError, TypeError, tf.errors.InvalidArgumentError) as error:
        raise UsageError(f"{file} cannot take images of shape {shape}: {error}") from error
    found = keras.tree.map_structure(lambda output: tuple(output.shape[1:]), outputs)
    if not tf.is_tensor(outputs) or len(found) != 1 or task.classes not in (0, found[0]):
        raise UsageError(f"{file} returns shape {found} for an image, but the data needs ({task.classes or 'n'},).")
    if not model.trainable_variables:
        raise UsageError(f"{file} has no trainable weights.")
    _check_outputs(file, _ends_squashed(model, shape), tf.cast(outputs, tf.float32), config.outputs, task.multi_label)
    _check_scaling(model, config, channel)
    _apply_policy(model, policy)
    return model, shape, found[0]


def _read(file: OwnModel, shape: Shape, classes: int) -> Any:
    try:
        if file.function is None:
            return keras.saving.load_model(file.path, compile=False, safe_mode=True)
        sys.path.insert(0, str(file.path.parent))
        build = runpy.run_path(str(file.path)).get(file.function)
        if not callable(build):
            raise ValueError(f"it has no function {file.function}")
        model = _call(build, shape, classes)
    except tf.errors.ResourceExhaustedError:
        raise
    except Exception as error:  # the user's code can raise anything
        raise UsageError(f"Cannot load the model {file}: {type(error).__name__}: {str(error)[:600]}") from error
    if not isinstance(model, keras.Model):
        raise UsageError(f"{file} returned {type(model).__name__}, not a keras.Model.")
    return model


def _call(build: Any, shape: Shape, classes: int) -> Any:
    """A parameter is filled by its name if that tells, else by its place if it has no default."""
    arguments: dict[str, Any] = {}
    for place, (name, parameter) in enumerate(inspect.signature(build).parameters.items()):
        if name in _SHAPE_NAMES or name in _CLASSES_NAMES:
            arguments[name] = shape if name in _SHAPE_NAMES else classes
        elif place < 2 and parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            arguments[name] = (shape, classes)[place]
    return build(**arguments)


def _declared_input(model: keras.Model) -> tuple[Any, ...] | None:
    inputs = getattr(model, "inputs", None)
    return tuple(inputs[0].shape[1:]) if inputs else None


def _fitted_input(file: OwnModel, declared: tuple[Any, ...] | None, shape: Shape, *, free: bool) -> Shape:
    if declared is None:
        return shape
    if len(declared) == 3:
        wanted = (declared[0] or shape[0], declared[1] or shape[1], declared[2] or shape[2])
        fits = wanted == shape
    elif len(declared) in (1, 2) and None not in declared:
        wanted = (declared[0], math.prod(declared[1:]), 1)
        fits = wanted == shape or declared == (math.prod(shape),)
    else:
        raise UsageError(f"{file} takes inputs of shape {declared}, but the data has images of shape {shape}.")
    if not (fits or free):
        raise UsageError(
            f"{file} takes inputs of shape {declared}, but the data has images of shape {shape}. "
            "Choose another --dataset or --image-size."
        )
    return shape if fits else wanted


def _ends_squashed(model: Any, shape: Shape) -> bool:
    """Read from the graph, since a sigmoid need not be any layer's activation."""
    forward = tf.function(lambda images: model(shaped_for(model, images), training=False))
    operation = forward.get_concrete_function(tf.TensorSpec([2, *shape])).graph.outputs[0].op
    while operation.type in _PASSES_THROUGH:
        operation = operation.inputs[0].op
    return operation.type in ("Sigmoid", "Softmax")


def _check_outputs(file: OwnModel, squashed: bool, outputs: Any, declared: str, multi_label: bool) -> None:
    in_range = bool(tf.reduce_all((outputs >= 0) & (outputs <= 1)))
    sums_to_one = in_range and bool(tf.reduce_all(abs(tf.reduce_sum(outputs, axis=1) - 1) < 5e-3))
    if declared == "logits" and (sums_to_one or squashed):
        raise UsageError(f"{file} returns probabilities, which would be squashed twice. Add --outputs probabilities.")
    if declared == "probabilities" and not (in_range if multi_label else sums_to_one):
        need = "lie between 0 and 1" if multi_label else "are positive and sum to 1"
        raise UsageError(f"--outputs probabilities needs outputs that {need}; those of {file} do not.")


def _check_scaling(model: Any, config: RunConfig, channel: Channel) -> None:
    scalers = (keras.layers.Rescaling, keras.layers.Normalization)
    scaler = next((layer for layer in leaves(model) if isinstance(layer, scalers)), None)
    if scaler is not None and config.normalize != "none":
        channel.warn(
            "scaled-twice",
            f"Pixels are scaled by --normalize {config.normalize} and again by the model's layer "
            f"{scaler.name}. If it expects raw pixels, use --normalize none.",
        )


def _apply_policy(model: Any, policy: str) -> None:
    """A saved model brings its own precision; the result's must be the true one. The head stays fp32."""
    layers = list(leaves(model))
    head = max((index for index, layer in enumerate(layers) if layer.weights), default=0)
    for index, layer in enumerate(layers):
        for part in layer._flatten_layers():
            if not isinstance(part, keras.layers.InputLayer):
                part.dtype_policy = policy if index < head else "float32"
    if wrong := [variable for variable in model.trainable_variables if variable.dtype != "float32"]:
        raise UsageError(f"The model's variables must be float32, but {wrong[0].path} is {wrong[0].dtype}.")
