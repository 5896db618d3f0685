"""A network on every local replica: the model that the worker's jobs drive."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from gpubench.engine_specs import Tuning
from gpubench.engines.tensorflow import flops
from gpubench.engines.tensorflow.model import weights
from gpubench.engines.tensorflow.model.network import Network
from gpubench.engines.tensorflow.pipelines import feed
from gpubench.engines.tensorflow.strategy import Replicas
from gpubench.engines.tensorflow.trainer import Trainer
from gpubench.protocol import Length
from gpubench.storage.arrays import Arrays
from gpubench.worker.batches.custom_pipeline import CustomPipeline
from gpubench.worker.batches.selection import InOrder
from gpubench.worker.batches.source import Source
from gpubench.worker.channel import Channel
from gpubench.worker.engine_api import NotCounted
from gpubench.worker.weights import state_dicts
from gpubench.worker.weights.hub import for_built_in
from gpubench.worker.weights.warm_start import LayerWeights


class ReplicatedModel:
    """A batch is a list of each local replica's inputs and targets. All have one shape, which is traced once."""

    def __init__(self, network: Network, replicas: Replicas, tuning: Tuning, channel: Channel) -> None:
        self.network, self.replicas, self.config = network, replicas, network.config
        self.task, self.parameters, self.summary = network.task, network.parameters, network.summary
        self._tuning, self._channel = tuning, channel
        self._weights = weights.named(network.model.weights)
        compiled = network.graph(network.predict, xla=True) if network.config.xla else network.predict

        def on_replicas(parts: list[Any]) -> Any:
            batch = tuple(replicas.spread(each) for each in zip(*parts, strict=True))
            return tf.concat(replicas.local(replicas.strategy.run(lambda *pair: compiled(*pair), batch)), axis=0)

        self._predict = network.graph(on_replicas)

    def read_weights(self) -> Arrays:
        return weights.read(self._weights)

    def write_weights(self, arrays: Arrays) -> None:
        weights.write(self._weights, arrays)

    def read_state_dict(self, path: Path) -> Arrays:
        return for_built_in(state_dicts.read(path), self._weights)

    def layer_weights(self) -> list[LayerWeights]:
        return weights.by_layer(self.network.model, {id(variable): name for name, variable in self._weights.items()})

    def trainable_copies(self) -> Iterator[tuple[str, list[np.ndarray]]]:
        for name, variable in weights.named(self.network.model.trainable_variables).items():
            yield name, [copy.numpy() for copy in self.replicas.local(variable.value)]

    @contextmanager
    def averaged_statistics(self) -> Iterator[None]:
        untrained = self.network.model.non_trainable_weights if self.replicas.count > 1 else []
        statistics = weights.named([variable for variable in untrained if variable.dtype == "float32"])
        own = weights.read_each(statistics, self.replicas)
        for name, copies in own.items():
            statistics[name].assign(copies.mean(axis=0, dtype=np.float64).astype(np.float32))
        try:
            yield
        finally:
            weights.write_each(statistics, own, self.replicas)

    def trainer(self, source: Source | CustomPipeline | None, length: Length) -> Trainer:
        batches = feed.training_feed(source, self.network, self.replicas, self._channel)
        return Trainer(self.network, self.replicas, batches, length, self._tuning.executor, self._tuning.xla_loop)

    def batches(self, source: Source, selection: InOrder) -> Callable[[], Iterator[list[Any]]]:
        with tf.device("CPU:0"):
            start = tf.Variable(0, dtype=tf.int64, trainable=False)
            on_host = feed.batches(source, selection, start, self.replicas.local_count, self._channel)
        return partial(self._by_replica, feed.prefetched_to_devices(on_host, self.replicas))

    def _by_replica(self, dataset: Any) -> Iterator[list[Any]]:
        with suppress(tf.errors.FailedPreconditionError):  # a data set that was declared endless has ended
            for batch in dataset:
                yield list(zip(*map(self.replicas.local, batch), strict=True))

    def batch_of(self, inputs: np.ndarray, targets: np.ndarray) -> list[Any]:
        with tf.device("CPU:0"):
            parts = (map(tf.constant, np.split(array, self.replicas.local_count)) for array in (inputs, targets))
            return list(zip(*parts, strict=True))

    def mean_loss(self, outputs: np.ndarray, targets: np.ndarray) -> float:
        return float(self.network.loss(tf.constant(outputs), tf.constant(targets)))

    def predict(self, batch: list[Any]) -> np.ndarray:
        return np.asarray(self._predict(batch).numpy())

    def multiply_adds(self) -> tuple[float, float]:
        network, size = self.network, self.config.batch_size
        inputs, targets = network.batch_specs()
        forward = flops.multiply_adds(lambda batch: network.logits(batch, training=False), inputs)
        both = flops.multiply_adds(network.gradients, inputs, targets)
        if both > 3 * forward:
            raise NotCounted("its training does more than a forward and a backward pass, as recomputation does")
        return forward / size, both / size
