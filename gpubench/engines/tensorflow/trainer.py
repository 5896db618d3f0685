"""The training step, and blocks of it inside one graph call."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from gpubench.engines.tensorflow import all_reduce
from gpubench.engines.tensorflow.loss_scale import LossScale, all_finite
from gpubench.engines.tensorflow.model import weights
from gpubench.engines.tensorflow.model.custom_model import leaves
from gpubench.engines.tensorflow.model.network import Network
from gpubench.engines.tensorflow.optimizers import Fused, Plain, learning_rate
from gpubench.engines.tensorflow.pipelines.feed import Feed, HeldFeed
from gpubench.engines.tensorflow.strategy import Replicas
from gpubench.protocol import Length
from gpubench.storage.arrays import Arrays, prefixed, under
from gpubench.worker.schedule import CLIP_EPSILON
from gpubench.worker.weights.warm_start import check_fit


class Trainer:
    """Runs training steps. Each replica keeps all that a step changes on its own device, so none waits for the host.

    A step is a backward pass, an all-reduce and an update. XLA compiles the whole of it on one replica, and the parts
    before and after the all-reduce on several. Keras' optimizers (--no-fused) cannot be compiled under a strategy.
    """

    own_seconds: Sequence[float] = ()  # a block is one graph call, in which nothing marks where a worker waits

    def __init__(
        self,
        network: Network,
        replicas: Replicas,
        feed: Feed,
        length: Length,
        executor: str | None = None,
        xla_loop: bool | None = None,
    ) -> None:
        """With `xla_loop`, XLA also compiles the loop over steps, where the feed holds several batches."""
        self._loops_in_xla = xla_loop and isinstance(feed, HeldFeed)
        self._executor = "" if executor in (None, "DEFAULT") else executor
        self.network, self.replicas, self.feed = network, replicas, feed
        self._config, self._length = network.config, length
        self.start_input, self.buffered_steps, self.chunk_steps = feed.start_at, feed.buffered_steps, feed.chunk_steps
        self._variables = network.model.trainable_variables
        self._decayed = _decayed(network)
        with replicas.strategy.scope():
            self._optimizer = (Fused if self._config.fused else Plain)(self._config, self._variables)
            self._scale = LossScale(self._config.loss_scale) if self._config.precision == "fp16" else None
            self._step_number = tf.Variable(0, dtype=tf.int64, trainable=False)  # an int32 would live on the host
            self._loss_sum = tf.Variable(0.0, trainable=False)
            # With --accumulate, the sums of a step's gradients so far. They are zero between steps.
            accumulated = self._variables if self._config.accumulate > 1 else []
            self._sums = [tf.Variable(tf.zeros(variable.shape), trainable=False) for variable in accumulated]
        self._sums_first = replicas.count > 1 and not self._optimizer.sums_gradients
        # Each replica's parts of a step. The first three are traced only if they are used, which is under XLA.
        self.whole_step = network.graph(lambda *batch: self._update(self._backward(*batch)), xla=True)
        self._compiled_steps = network.graph(self._steps_on, xla=True)
        self.update = network.graph(self._update, xla=True)
        self.backward = network.graph(self._backward, xla=True) if self._config.xla else self._backward
        self._accumulate = network.graph(self._add_to_sums, xla=True) if self._config.xla else self._add_to_sums
        self._block, self._reading = network.graph(self._steps), network.graph(self._read)

    def run_block(self, first_step: int, steps: int) -> float:
        with tf.experimental.function_executor_type(self._executor):
            loss = self._block(self.feed.source, tf.constant(first_step, tf.int64), tf.constant(steps))
        self.replicas.wait()
        return float(loss)

    def read_block(self, steps: int) -> None:
        self._reading(self.feed.source, tf.constant(steps))
        self.replicas.wait()

    @property
    def skipped_steps(self) -> int | None:
        return None if self._scale is None else int(self._scale.skipped_steps.numpy())

    def weight_penalty(self) -> float:
        decayed = [variable for variable in self._variables if id(variable) in self._decayed]
        return self._config.weight_decay * sum(float(tf.nn.l2_loss(variable.value)) for variable in decayed)

    def _steps(self, source: Any, first_step: Any, steps: Any) -> Any:
        self._step_number.assign(first_step)
        self._loss_sum.assign(0.0)
        if self._loops_in_xla:
            tf.while_loop(
                lambda left: left > 0,
                lambda left: [left - self._run_steps(source, left)],
                [steps],
                parallel_iterations=1,
            )
        else:
            _repeat(steps, lambda: self._step(source))
        return tf.add_n([copy.read_value() for copy in self.replicas.local(self._loss_sum)])

    def _run_steps(self, source: Any, max_steps: Any) -> Any:
        """Take up to `max_steps` steps in one call of XLA, on the batches that the feed holds. Return how many."""
        assert isinstance(self.feed, HeldFeed)
        held, first, count = self.feed.take_batches(source, max_steps)
        bounds = tf.stack([first, first + count])  # in a tensor, so that XLA compiles once for all lengths
        self.replicas.strategy.run(lambda: self._compiled_steps(*map(tf.convert_to_tensor, held), bounds))
        return count

    def _steps_on(self, inputs: Any, targets: Any, bounds: Any) -> None:
        def step(index: Any) -> list[Any]:
            place = index % inputs.shape[0]
            self._update(self._backward(tf.gather(inputs, place), tf.gather(targets, place)))
            return [index + 1]

        tf.while_loop(lambda index: index < bounds[1], step, [bounds[0]], parallel_iterations=1)

    def _read(self, source: Any, steps: Any) -> None:
        _repeat(steps * self._config.accumulate, lambda: self.feed.next(source))

    def _step(self, source: Any) -> None:
        run, compiled = self.replicas.strategy.run, self._config.xla and self._config.fused

        # Each lambda keeps `strategy.run` from lifting the XLA function out over all the replicas.
        def on_next_batch(function: Callable[..., Any]) -> Any:
            return run(lambda pair: function(*map(tf.convert_to_tensor, pair)), (self.feed.next(source),))

        if self._sums:
            _repeat(self._config.accumulate - 1, lambda: on_next_batch(self._accumulate))
        if compiled and self.replicas.count == 1:
            on_next_batch(self.whole_step)
            return
        gradients = on_next_batch(self.backward)
        if self._sums_first:
            gradients = run(all_reduce.summed, (gradients,))
        if compiled:
            run(lambda summed: self.update(summed), (gradients,))
        else:
            self._update_uncompiled(gradients)

    def _gradients(self, inputs: Any, targets: Any) -> list[Any]:
        share = 1 / (self.replicas.count * self._config.accumulate)
        loss, gradients = self.network.gradients(inputs, targets, share, self._scale.scale if self._scale else None)
        self._loss_sum.assign_add(loss, read_value=False)
        return gradients

    def _add_to_sums(self, inputs: Any, targets: Any) -> None:
        for total, gradient in zip(self._sums, self._gradients(inputs, targets), strict=True):
            total.assign_add(gradient, read_value=False)

    def _backward(self, inputs: Any, targets: Any) -> list[Any]:
        """Return this replica's gradients for the step, of which this is the last batch."""
        gradients = self._gradients(inputs, targets)
        for place, total in enumerate(self._sums):
            gradients[place] += total
            total.assign(tf.zeros(total.shape), read_value=False)
        if not self._sums_first:
            return gradients
        half = all_reduce.gradient_dtype(self._config, self.replicas)
        return [all_reduce.before_cast(gradient, half) for gradient in gradients]

    def _update(self, gradients: list[Any]) -> None:
        """Update one replica from the summed gradients, with no branch: an overflow puts the old values back.

        An overflow on any replica reaches every sum, so all replicas skip together. XLA fuses the choice into the
        update, where a `tf.cond` would make the device wait for the host.
        """
        if self._scale is None:
            self._apply(gradients)
        else:
            finite = all_finite(gradients)
            changed = [*(variable.value for variable in self._variables), *self._optimizer.state]
            before = [variable.read_value() for variable in changed]
            self._apply(gradients)
            for variable, old in zip(changed, before, strict=True):
                variable.assign(tf.where(finite, variable.read_value(), old), read_value=False)
            self._scale.after_step(finite)
        self._count_step()

    def _update_uncompiled(self, gradients: Any) -> None:
        """Update all replicas. Without XLA a branch costs less than a copy of every variable."""
        strategy = self.replicas.strategy
        if self._scale is None:
            strategy.run(self._apply, (gradients,))
        else:
            overflows = strategy.run(lambda local: 1 - tf.cast(all_finite(local), tf.float32), (gradients,))
            # Gradients that are summed already show every replica's overflow.
            seen = self.replicas.local(overflows)[0] if self._sums_first else strategy.reduce("SUM", overflows, None)
            finite = seen == 0

            def update() -> Any:
                strategy.run(self._apply, (gradients,))
                return finite

            tf.cond(finite, update, lambda: finite)
            strategy.run(self._scale.after_step, (finite,))
        strategy.run(self._count_step)

    def _count_step(self) -> None:
        self._step_number.assign_add(1, read_value=False)

    def _apply(self, gradients: list[Any]) -> None:
        # An optimizer that sums the replicas' gradients adds up their decay too.
        decay = self._config.weight_decay / (self.replicas.count if self._optimizer.sums_gradients else 1)
        unscale = 1 / self._scale.scale if self._scale else None
        plain, gradients = [], [tf.cast(gradient, tf.float32) for gradient in gradients]
        if limit := self._config.clip_norm:
            unscale = 1.0 if unscale is None else unscale
            unscale *= tf.minimum(limit / (tf.linalg.global_norm(gradients) * unscale + CLIP_EPSILON), 1.0)
        for gradient, variable in zip(gradients, self._variables, strict=True):
            if unscale is not None:
                gradient *= unscale
            if id(variable) in self._decayed:  # the gradient of decay x half the sum of squares
                gradient += decay * variable.value
            plain.append(gradient)
        step = self._step_number.read_value()
        done = step - self._scale.skipped_steps if self._scale else step
        self._optimizer.apply(plain, learning_rate(self._config, self._length, step), done)

    def snapshot(self) -> Arrays:
        own = weights.read_each(weights.named(self.network.model.non_trainable_variables), self.replicas)
        scale = weights.read(self._scale.variables if self._scale else {})
        return weights.read(self._shared_state()) | prefixed("replicas", own) | prefixed("loss_scale", scale)

    def restore(self, arrays: Arrays) -> None:
        shared = {name: array for name, array in arrays.items() if name.startswith(("model/", "optimizer/"))}
        check_fit(self._shared_state(), shared, "the checkpoint")
        weights.write(self._shared_state(), shared)
        own = weights.named(self.network.model.non_trainable_variables)
        weights.write_each(own, under("replicas", arrays), self.replicas)
        for name, variable in self._scale.variables.items() if self._scale else ():
            variable.assign(arrays[f"loss_scale/{name}"].item())

    def _shared_state(self) -> dict[str, Any]:
        slots = {f"optimizer/{index}": variable for index, variable in enumerate(self._optimizer.state)}
        return prefixed("model", weights.named(self._variables)) | slots


def _repeat(times: Any, action: Callable[[], Any]) -> None:
    """Run `action` in a loop inside the graph. The counter is an int32, which keeps the loop's test on the host."""

    def body(done: Any) -> list[Any]:
        action()
        return [done + 1]

    tf.while_loop(lambda done: done < times, body, [tf.constant(0)], parallel_iterations=1)


def _decayed(network: Network) -> set[int]:
    """Return the ids of the variables whose squares are part of the objective. AdamW decays by itself."""
    if not network.config.weight_decay or network.config.optimizer == "adamw":
        return set()
    norms = [layer for layer in leaves(network.model) if isinstance(layer, keras.layers.BatchNormalization)]
    spared = [] if network.config.decay_batch_norm else [id(weight) for layer in norms for weight in layer.weights]
    return {id(variable) for variable in network.model.trainable_variables}.difference(spared)
