"""Read from its graph what a custom model does with its input, whichever layers or operations do it."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

_ARITHMETIC = ("Mul", "RealDiv", "Sub", "AddV2", "BiasAdd")
_LOOK_UPS = ("GatherV2", "ResourceGather")
_READS_ONLY_SHAPE = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")


def input_uses(forward: Callable[[Any], Any], spec: Any) -> tuple[str | None, int | None]:
    """Return the operation that scales the input before any weight sees it, and the rows of a table that it indexes."""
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


def xla_obstacle(model: Any, forward: Callable[[Any], Any], spec: Any) -> str | None:
    """Name what keeps XLA from compiling the model's backward pass, or return None. Nothing is run."""
    if layers := [layer for layer in model._flatten_layers(include_self=False) if not layer.supports_jit]:
        return f"its layer {layers[-1].name} ({type(layers[-1]).__name__})"

    def backward(inputs: Any) -> Any:
        with tf.GradientTape() as tape:
            outputs = forward(inputs)
        return outputs, tape.gradient(outputs, model.trainable_variables)

    try:
        tf.function(backward, jit_compile=True).experimental_get_compiler_ir(tf.zeros(spec.shape, spec.dtype))("hlo")
    except (ValueError, tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
        return f"one of its operations ({' '.join(str(error).split())[:300]})"
    return None
