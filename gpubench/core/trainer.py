"""The training step, and blocks of it inside one graph call."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gpubench.core import loss_scale, weights
from gpubench.core.loss_scale import LossScale
from gpubench.core.network import Network
from gpubench.core.optimizers import build_optimizer, learning_rate
from gpubench.core.own_model import leaves
from gpubench.core.pipelines.feed import Feed
from gpubench.core.strategy import Replicas
from gpubench.storage.arrays import Arrays, prefixed, under


class Trainer:
    """Holds the optimizer and the loss scale. Traced once: steps and counts are passed as tensors."""

    def __init__(
        self, network: Network, replicas: Replicas, feed: Feed, lr_drop_steps: list[int], executor: str = "DEFAULT"
    ) -> None:
        self._executor = "" if executor == "DEFAULT" else executor
        self.network, self.replicas, self.feed = network, replicas, feed
        self._config, self._drops = network.config, lr_drop_steps
        self._variables = network.model.trainable_variables
        self._decayed = _decayed(network)
        with replicas.strategy.scope():
            self._optimizer = build_optimizer(self._config, self._variables)
        self._scale = loss_scale.initial(self._config.loss_scale) if self._config.precision == "fp16" else None
        # XLA compiles the forward and backward pass alone: that is the same at every device count.
        self._gradients: Callable[..., Any] = self.gradients
        if self._config.xla:
            self._gradients = network.graph(self.gradients, xla=True)
        self._block = network.graph(self._steps)

    def run_block(self, first_step: int, steps: int) -> float:
        """Returns this worker's share of the sum of the steps' losses, once the devices have finished."""
        bounds = tf.constant(first_step), tf.constant(first_step + steps)
        with tf.experimental.function_executor_type(self._executor):
            loss, self._scale = self._block(self.feed.source, *bounds, self._scale)
        self.replicas.wait()
        return float(loss)

    @property
    def skipped_steps(self) -> int | None:
        return None if self._scale is None else int(self._scale.skipped_steps)

    def rate_at(self, step: int) -> float:
        return float(learning_rate(self._config, self._drops, step))

    def weight_penalty(self) -> float:
        decayed = [variable for variable in self._variables if id(variable) in self._decayed]
        return self._config.weight_decay * sum(float(tf.nn.l2_loss(variable.value)) for variable in decayed)

    def _steps(self, source: Any, first: Any, stop: Any, scale: LossScale | None) -> tuple[Any, LossScale | None]:
        def body(step: Any, total: Any, state: Any) -> tuple[Any, Any, Any]:
            loss, state = self._step(self.feed.next(source), step, state or None)
            return step + 1, total + loss, state or ()

        start = (first, tf.constant(0.0), scale or ())
        _, total, state = tf.while_loop(lambda step, *_: step < stop, body, start, parallel_iterations=1)
        return total, state or None

    def _step(self, batch: Any, step: Any, state: LossScale | None) -> tuple[Any, LossScale | None]:
        strategy = self.replicas.strategy
        rate = learning_rate(self._config, self._drops, step)
        # Each lambda keeps `strategy.run` from lifting the XLA function out over all the replicas.
        loss, gradients = strategy.run(
            lambda pair: self._gradients(*map(tf.convert_to_tensor, pair), state and state.scale), (batch,)
        )

        def update() -> Any:
            done = step - state.skipped_steps if state else step
            strategy.run(lambda own: self._optimizer.apply(own, rate, done), (gradients,))
            return tf.constant(True)

        if state is None:
            update()
        else:  # all replicas on all workers must skip together
            overflows = strategy.reduce("SUM", strategy.run(loss_scale.overflow, (gradients,)), axis=None)
            applied = tf.cond(overflows == 0, update, lambda: tf.constant(False))
            state = loss_scale.after_step(state, applied, self._config.loss_scale)
        return tf.add_n(self.replicas.local(loss)), state

    def gradients(self, images: Any, labels: Any, scale: Any = None) -> tuple[Any, list[Any]]:
        """One replica's share of the global batch's mean loss, and of its gradients: shares add up."""
        share = 1 / self.replicas.count
        with tf.GradientTape() as tape:
            losses = self.network.losses(self.network.logits(images, training=True), labels)
            objective = loss = tf.reduce_sum(losses) * (share / images.shape[0])
            if penalties := self.network.model.losses:
                objective += share * tf.add_n([tf.cast(penalty, tf.float32) for penalty in penalties])
            if scale is not None:
                objective *= scale
        gradients = []
        for gradient, variable in zip(tape.gradient(objective, self._variables), self._variables, strict=True):
            gradient = tf.zeros(variable.shape) if gradient is None else tf.convert_to_tensor(gradient)
            if scale is not None:
                gradient /= scale
            if id(variable) in self._decayed:  # the gradient of decay x half the sum of squares
                gradient += (share * self._config.weight_decay) * variable.value
            gradients.append(gradient)
        return loss, gradients

    def snapshot(self) -> Arrays:
        """All that training needs to go on. Every worker must call it together."""
        shared, own, optimizer = self._state()
        scale = {name: np.array(value) for name, value in self._scale._asdict().items()} if self._scale else {}
        return {
            **prefixed("model", weights.read(shared)),
            **prefixed("replicas", weights.read_each(own, self.replicas)),
            **prefixed("optimizer", weights.read(optimizer)),
            **prefixed("loss_scale", scale),
        }

    def restore(self, arrays: Arrays) -> None:
        shared, own, optimizer = self._state()
        weights.write(shared, under("model", arrays), "the checkpoint")
        weights.write_each(own, under("replicas", arrays), self.replicas)
        weights.write(optimizer, under("optimizer", arrays), "the checkpoint")
        if self._scale:
            self._scale = LossScale(**{k: tf.constant(v) for k, v in under("loss_scale", arrays).items()})

    def _state(self) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        own = weights.named(self.network.model.non_trainable_variables)
        optimizer = {str(index): variable for index, variable in enumerate(self._optimizer.state)}
        return weights.named(self._variables), own, optimizer


def _decayed(network: Network) -> set[int]:
    """The ids of the variables that weight decay covers."""
    if not network.config.weight_decay:
        return set()
    norms = [layer for layer in leaves(network.model) if isinstance(layer, keras.layers.BatchNormalization)]
    spared = [] if network.config.decay_batch_norm else [id(weight) for layer in norms for weight in layer.weights]
    return {id(variable) for variable in network.model.trainable_variables}.difference(spared)
