"""A Keras model with its preprocessing and its loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gpubench import models
from gpubench.config import RunConfig
from gpubench.dataset_info import IGNORED, Task
from gpubench.engines.tensorflow.model import custom_model
from gpubench.engines.tensorflow.model.layers import CpuStep, keras_model
from gpubench.engines.tensorflow.strategy import Replicas
from gpubench.errors import UsageError
from gpubench.models.pixels import SMALLEST_PROBABILITY, scale_and_shift
from gpubench.protocol import Job
from gpubench.worker.channel import Channel
from gpubench.worker.custom_model import custom_loss, main_output

POLICIES = {"fp32": "float32", "fp16": "mixed_float16", "bf16": "mixed_bfloat16"}


@dataclass(frozen=True)
class Network:
    model: keras.Model
    config: RunConfig
    task: Task
    custom_loss: Callable[[Any, Any], Any] | None = None

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.task.example.shape

    @property
    def _ignores_tokens(self) -> bool:
        """Whether some targets may be IGNORED, as only a custom pipeline can have them."""
        return self.task.kind == "language" and self.config.pipeline == "own"

    def batch_specs(self) -> list[Any]:
        """Return the specs of a replica's inputs and targets."""
        parts = (self.task.inputs, self.task.targets)
        return [tf.TensorSpec([self.config.batch_size, *part.shape], part.dtype) for part in parts if part]

    def normalise(self, images: Any) -> Any:
        """Scale the pixels as --normalize says, and repeat grey ones to the model's channels."""
        if self.task.image is None:
            return images
        x, kind = tf.cast(images, tf.float32), self.config.normalize
        scale, shift = scale_and_shift(kind, self.task)
        if scale is not None:
            x = x * scale if shift is None else x * scale - shift
        elif kind == "standardize":
            shape, x = tf.shape(x), tf.reshape(x, [-1, math.prod(images.shape[1:])])
            x = x - tf.reduce_mean(x, 1, keepdims=True)
            variance = tf.reduce_mean(tf.square(x), 1, keepdims=True)
            x = tf.reshape(x * tf.math.rsqrt(tf.maximum(variance, 1 / x.shape[1])), shape)
        if x.shape[-1] != self.input_shape[-1]:
            x = tf.tile(x, [1, 1, 1, self.input_shape[-1]])
        return x

    def logits(self, inputs: Any, training: bool) -> Any:
        """Return logits, or a regression's values, in float32."""
        task, x = self.task, custom_model.shaped_for(self.model, self.normalise(inputs))
        outputs = tf.cast(main_output(self.model(x, training=training), tf.Tensor), tf.float32)
        outputs = outputs[:, None] if outputs.shape.rank == 1 else outputs
        if self.config.outputs == "probabilities":
            yes, no = (tf.math.log(tf.maximum(chance, SMALLEST_PROBABILITY)) for chance in (outputs, 1 - outputs))
            outputs = yes - no if task.multi_label or task.one_logit else yes
        return tf.pad(outputs, [[0, 0], [1, 0]]) if task.one_logit else outputs  # softmax(0, z) is the sigmoid of z

    def losses(self, outputs: Any, targets: Any) -> Any:
        """Return each example's loss."""
        kind = self.task.loss
        if self._ignores_tokens:
            each = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.maximum(targets, 0), outputs)
            return tf.reduce_sum(each * _counted(targets), 1) / tf.maximum(tf.reduce_sum(_counted(targets), 1), 1)
        if kind == "softmax":
            each = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, outputs)
        elif kind == "sigmoid":
            each = tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(targets, tf.float32), outputs)
        else:
            each = (tf.square if kind == "squared" else tf.abs)(outputs - targets)
        return tf.reduce_mean(each, axis=1) if each.shape.rank == 2 else each

    def loss(self, outputs: Any, targets: Any, share: float = 1.0) -> Any:
        """Return `share` of the batch's mean loss."""
        if self.custom_loss:
            if self.task.one_logit:
                outputs, targets = outputs[:, 1:], tf.cast(targets[:, None], tf.float32)
            return tf.reduce_mean(tf.cast(self.custom_loss(outputs, targets), tf.float32)) * share
        if self._ignores_tokens:
            tokens = tf.reduce_sum(_counted(targets), 1)
            return tf.reduce_sum(self.losses(outputs, targets) * tokens) * share / tf.maximum(tf.reduce_sum(tokens), 1)
        return tf.reduce_sum(self.losses(outputs, targets)) * (share / targets.shape[0])

    def predict(self, inputs: Any, targets: Any) -> Any:
        """Return the outputs or, for a language model, each example's loss: its logits are far too many to keep."""
        outputs = self.logits(inputs, training=False)
        return self.losses(outputs, targets) if self.task.kind == "language" else outputs

    def gradients(self, inputs: Any, targets: Any, share: float = 1.0, scale: Any = None) -> tuple[Any, list[Any]]:
        """Return `share` of the batch's mean loss, and the gradients of that, multiplied by any loss scale."""
        variables = self.model.trainable_variables
        with tf.GradientTape() as tape:
            objective = loss = self.loss(self.logits(inputs, training=True), targets, share)
            if penalties := self.model.losses:
                objective += share * tf.add_n([tf.cast(penalty, tf.float32) for penalty in penalties])
            if scale is not None:
                objective *= scale
        return loss, [
            tf.zeros(variable.shape) if gradient is None else tf.convert_to_tensor(gradient)
            for gradient, variable in zip(tape.gradient(objective, variables), variables, strict=True)
        ]

    def graph(self, function: Callable[..., Any], *, xla: bool = False) -> Callable[..., Any]:
        """Return `function` as a graph. AutoGraph slows tracing, and only custom layers can need it."""
        if self.config.eager:
            return function
        autograph = not models.parse(self.config.model).layered or self.custom_loss is not None
        return tf.function(function, jit_compile=xla, autograph=autograph)

    def parameters(self) -> int:
        return sum(math.prod(variable.shape) for variable in self.model.trainable_variables)

    def summary(self) -> str:
        lines: list[str] = []
        self.model.summary(line_length=78, print_fn=lambda text, **_: lines.append(text))
        return "\n".join(lines)


def _counted(targets: Any) -> Any:
    return tf.cast(targets != IGNORED, tf.float32)


def build_network(job: Job, replicas: Replicas, channel: Channel) -> Network:
    config, task = job.config, job.task
    keras.utils.clear_session(free_memory=False)  # layers' automatic names must not depend on history
    keras.utils.set_random_seed(config.seed)
    keras.config.set_dtype_policy(POLICIES[config.precision])
    with replicas.strategy.scope():
        if (source := models.parse(config.model)).layered and (family := source.family):
            layers = models.layers_of(config.model, config.resnet_version, task)
            cpu_step: CpuStep = None if replicas.on_gpu else "xla" if config.xla else "graph"
            name = family.name.removesuffix("N")
            model = keras_model(layers, name, config.data_format, fused=config.fused, cpu_step=cpu_step)
        else:
            model, task = custom_model.load(job, POLICIES[config.precision], channel)
    _seed_replicas(model, config.seed, replicas)
    return Network(model, config, task, custom_loss(config, "targets"))


def without_xla_if_need_be(network: Network, replicas: Replicas, asked: bool, channel: Channel) -> Network:
    """Turn a default XLA off for a custom model that it cannot compile, as Keras does; refuse an explicit --xla."""
    config = network.config
    if not config.xla or models.parse(config.model).layered:
        return network
    found: list[str | None] = []

    def try_first_replica() -> None:  # outside a replica, a layer's update would touch every device's copy
        if not found:
            found.append(_xla_obstacle(network))

    replicas.strategy.run(try_first_replica)
    if (obstacle := found[0]) is None:
        return network
    if asked:
        raise UsageError(f"XLA cannot compile the model, because of {obstacle}. Use --no-xla.")
    channel.warn("xla-off", f"XLA is off: it cannot compile the model, because of {obstacle}.")
    return replace(network, config=replace(config, xla=False))


def _xla_obstacle(network: Network) -> str | None:
    """Name what keeps XLA from compiling the model's backward pass, or return None. Nothing is run."""
    model, spec = network.model, network.batch_specs()[0]
    if layers := [layer for layer in model._flatten_layers(include_self=False) if not layer.supports_jit]:
        return f"its layer {layers[-1].name} ({type(layers[-1]).__name__})"

    def backward(inputs: Any) -> Any:
        with tf.GradientTape() as tape:
            outputs = network.logits(inputs, training=True)
        return outputs, tape.gradient(outputs, model.trainable_variables)

    try:
        tf.function(backward, jit_compile=True).experimental_get_compiler_ir(tf.zeros(spec.shape, spec.dtype))("hlo")
    except (ValueError, tf.errors.InvalidArgumentError, tf.errors.UnimplementedError) as error:
        return f"one of its operations ({' '.join(str(error).split())[:300]})"
    return None


def _seed_replicas(model: keras.Model, seed: int, replicas: Replicas) -> None:
    """Give each replica its own random states. They start mirrored, so all would draw the same dropout masks."""
    states = [variable for variable in model.non_trainable_variables if variable.name == "seed_generator_state"]
    for layer, state in enumerate(states):
        for replica, copy in enumerate(replicas.local(state.value), start=replicas.first):
            copy.assign([np.random.default_rng([seed, layer, replica]).integers(2**31 - 1), 0])
