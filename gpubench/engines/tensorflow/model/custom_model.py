"""Load a model that is not built in (the user's, or one of keras.applications), and check that it fits the data."""

import inspect
import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from msgspec.structs import replace

from gpubench import models
from gpubench.config import RunConfig
from gpubench.dataset_info import ArraySpec, ImageSpec, Task
from gpubench.errors import UsageError, unknown_name
from gpubench.models.custom import CustomFile
from gpubench.protocol import Job
from gpubench.storage.arrays import Arrays
from gpubench.worker import custom_model as checks
from gpubench.worker.channel import Channel
from gpubench.worker.custom_model import main_output, named_tensors

Shape = tuple[int, ...]
_STEP_METHODS = ("train_step", "compute_loss")
_ARITHMETIC = ("Mul", "RealDiv", "Sub", "AddV2", "BiasAdd")
_LOOK_UPS = ("GatherV2", "ResourceGather")
_READS_ONLY_SHAPE = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")


def leaves(model: Any) -> Iterator[Any]:
    """Yield the layers in order, with nested models opened."""
    for layer in model.layers:
        yield from leaves(layer) if isinstance(layer, keras.Model) else [layer]


def shaped_for(model: keras.Model, inputs: Any) -> Any:
    """Reshape images for a model that takes its pixels flat, or grey ones without their channel axis."""
    declared = _declared_input(model)
    if declared is None or len(declared) == inputs.shape.rank - 1:
        return inputs
    return tf.reshape(inputs, [-1, *(size or inputs.shape[1] for size in declared)])


class _KerasTrial(checks.Trial):
    returns_only_heads = True

    def weights(self) -> dict[int, np.ndarray]:
        return {place: variable.numpy() for place, variable in enumerate(self.model.trainable_variables)}

    def call(self, batch: np.ndarray, replaced: dict[int, np.ndarray]) -> Arrays:
        variables = self.model.trainable_variables
        tf.random.set_seed(self.config.seed)  # for layers that draw without Keras' generators
        with keras.StatelessScope([(variables[place], value) for place, value in replaced.items()]):
            returned = self.model(shaped_for(self.model, tf.constant(batch)), training=self.training)
        tensors = named_tensors(returned, tf.Tensor, self.name)
        return {name: np.asarray(tensor, np.float32) for name, tensor in tensors.items()}


def load(job: Job, policy: str, channel: Channel) -> tuple[Any, Task]:
    """Return the model, and the task with whatever the data left open filled in from the model."""
    config, task = job.config, job.task
    name, inputs, free = config.model, checks.offered_inputs(config, task), task.inputs is None
    model = _read_model(config, inputs.shape, task.outputs or checks.FREE_CLASSES)
    for method in _STEP_METHODS:
        if not getattr(type(model), method).__module__.startswith("keras.") and config.mode != "eval":
            raise checks.custom_step_error(name, method)
    if len(getattr(model, "inputs", None) or [None]) > 1:
        raise UsageError(f"{name} has {len(model.inputs)} inputs; it must take one batch of examples.")
    declared, images = _declared_input(model), free or task.image is not None
    shape = _image_shape(config, declared, inputs.shape, free=free) if images else inputs.shape

    def forward(batch: Any) -> Any:
        return main_output(model(shaped_for(model, batch), training=False), tf.Tensor)

    batch = tf.cast(tf.random.stateless_uniform([2, *shape], [0, 0]), tf.float32 if images else inputs.dtype)
    with checks.refusing_errors(f"{name} cannot take inputs of shape {shape}"):
        outputs = forward(batch)  # the first call builds the layers
    checks.check_trainable(name, [variable.dtype for variable in model.trainable_variables])
    scaler, vocabulary = _input_uses(forward, tf.TensorSpec.from_tensor(batch))
    vocabulary = vocabulary or _encoded_tokens(model)
    if free and vocabulary:
        task = replace(task, inputs=ArraySpec(shape[: len(declared or shape)], "int64"))
        batch = tf.zeros([2, *shape[: len(declared or shape)]], tf.int64)
    elif images:
        task = replace(task, inputs=ArraySpec(shape, "uint8"), image=task.image or ImageSpec())
    if task.kind == "language":
        _apply_policy(model, "float32")  # a saved model's half precision would round like a leak
    task = _KerasTrial(model, job).completed_task(task, batch.numpy(), vocabulary, channel.warn)
    if task.image:
        # Made-up pixels need no right scale, and a run that has begun keeps the one that it had.
        settled = "normalize" in job.requested or config.mode == "synthetic" or job.resume or job.kind == "export"
        _check_scaling(model, None if settled else scaler, config)
    # Keras' losses leave out what a model masks. The made-up ids above were all 0.
    mask = getattr(outputs, "_keras_mask", None)
    if task.kind == "language" and mask is not None and not tf.reduce_any(mask):
        if config.pipeline != "own" and config.mode != "synthetic":
            raise UsageError(f"{name} masks token 0 as padding, and in a text it is a token. Leave out mask_zero.")
        task = replace(task, masks_zero=True)
    _apply_policy(model, policy)
    return model, task


def _read_model(config: RunConfig, shape: tuple[int, ...], outputs: int) -> Any:
    source = models.parse(config.model)
    file = source.file
    with checks.refusing_errors(f"Cannot load the model {config.model}"):
        if file is None:
            model = _application(source.name, shape, outputs)
        elif file.function is None:
            model = _saved(file)
        else:
            # `clear_session` resets the graph, which would take the distribution strategy's scope with it.
            with mock.patch.object(tf.compat.v1, "reset_default_graph"):
                model = file.build(shape, outputs)
    if not isinstance(model, keras.Model):
        raise checks.wrong_type_error(config.model, model, "keras.Model")
    return model


def _application(name: str, shape: tuple[int, ...], outputs: int) -> Any:
    """Return a model of keras.applications with random weights, which returns logits and does not scale its input."""
    known = {each.lower(): member for each, member in vars(keras.applications).items() if inspect.isfunction(member)}
    if name.lower() not in known:
        raise unknown_name("model of keras.applications", name, known)
    function: Callable[..., Any] = known[name.lower()]
    if "include_preprocessing" in inspect.signature(function).parameters:
        function = partial(function, include_preprocessing=False)
    return function(weights=None, input_shape=shape, classes=outputs, classifier_activation=None)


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


def _input_uses(forward: Callable[[Any], Any], spec: Any) -> tuple[str | None, int | None]:
    """Return the operation that scales the input before any weight sees it, and the rows of a table that it indexes.

    Both are read from the model's graph, whichever layers or operations do it.
    """
    graph = tf.function(forward).get_concrete_function(spec).graph
    from_input, from_weights = {graph.inputs[0].op}, set()
    scaler = vocabulary = None
    for operation in graph.get_operations():  # in the order of their making, so inputs come first
        if operation.type in _READS_ONLY_SHAPE:
            continue
        raw = [tensor for tensor in operation.inputs if tensor.op in from_input]
        if any(tensor.op in from_weights or tensor.dtype == tf.resource for tensor in operation.inputs):
            from_weights.add(operation)
            if operation.type in _LOOK_UPS and operation.inputs[1].op in from_input:
                vocabulary = vocabulary or _rows(operation.inputs[0])
        elif raw:
            from_input.add(operation)
            if operation.type == "OneHot":
                vocabulary = vocabulary or int(operation.outputs[0].shape[-1])
            # A statistic of an image, such as its variance, has fewer values than the image.
            pixels = len(raw) == 1 and (raw[0].shape.num_elements() or 0) > spec.shape[0] * spec.shape[-1]
            if operation.type in _ARITHMETIC and pixels and raw[0].dtype.is_floating:
                scaler = scaler or operation.name
    return scaler, vocabulary


def _rows(table: Any) -> int:
    if table.dtype == tf.resource:
        table = tf.raw_ops.ReadVariableOp(resource=table, dtype=tf.float32)
    return int(table.shape[0])


def _encoded_tokens(model: Any) -> int | None:
    """Return the tokens of a CategoryEncoding that comes first. Its counting shows no table in the graph."""
    first = next((layer for layer in leaves(model) if not isinstance(layer, keras.layers.InputLayer)), None)
    return first.num_tokens if isinstance(first, keras.layers.CategoryEncoding) else None


def _declared_input(model: keras.Model) -> tuple[Any, ...] | None:
    inputs = getattr(model, "inputs", None)
    return tuple(inputs[0].shape[1:]) if inputs else None


def _image_shape(config: RunConfig, declared: tuple[Any, ...] | None, offered: Shape, *, free: bool) -> Shape:
    """Return the shape of the images that a model with this input takes. Without a data set, it may take any."""
    if declared is None or declared == (math.prod(offered),):
        return offered
    if declared == (None,):
        wanted: Shape = (config.sequence_length or checks.FREE_SEQUENCE, 1, 1)
    elif len(declared) == 3:
        wanted = tuple(own or size for own, size in zip(declared, offered, strict=True))
    else:
        wanted = (*declared, 1, 1)[:3] if len(declared) in (1, 2) and None not in declared else ()
    if wanted != offered and not (free and wanted):
        raise UsageError(
            f"{config.model} takes inputs of shape {declared}, but the data has images of shape {offered}. "
            "Choose another --dataset or --image-size."
        )
    return wanted


def _check_scaling(model: Any, scaler: str | None, config: RunConfig) -> None:
    """Refuse a model that may not take pixels at all, or for which --normalize would spoil them."""
    name, inputs = config.model, getattr(model, "inputs", None)
    if inputs and inputs[0].dtype in ("int32", "int64"):
        raise UsageError(
            f"{name} takes whole numbers, and no embedding or one-hot layer shows their range. "
            "If they are pixels, declare the input as uint8 or float32."
        )
    if config.normalize == "none":
        return
    if inputs and not tf.as_dtype(inputs[0].dtype).is_floating:
        raise UsageError(
            f"{name} takes {inputs[0].dtype} pixels, which would cut off what --normalize {config.normalize} leaves "
            "of them. Add --normalize none."
        )
    if scaler:
        raise UsageError(
            f"{name} scales its pixels, in {scaler}, and they would be scaled before it too. Say what it takes: "
            f"--normalize none for raw pixels, or --normalize {config.normalize}."
        )


def _apply_policy(model: Any, policy: str) -> None:
    """Set the precision of every layer before the head. That overrides a saved model's, so the result says what ran."""
    layers = list(leaves(model))
    head = max((index for index, layer in enumerate(layers) if layer.weights), default=0)
    for index, layer in enumerate(layers):
        for part in layer._flatten_layers():
            if not isinstance(part, keras.layers.InputLayer):
                part.dtype_policy = policy if index < head else "float32"
