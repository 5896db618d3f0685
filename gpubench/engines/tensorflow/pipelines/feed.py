"""Feed batches to the replicas.

Batches prefetched during a pause are discarded or left untimed, because they would inflate the measured rate.
"""

import time
from typing import Any

import tensorflow as tf

from gpubench.config import RunConfig
from gpubench.engines.tensorflow.model.network import Network
from gpubench.engines.tensorflow.pipelines import custom, indexed, tfrecord
from gpubench.engines.tensorflow.strategy import Replicas
from gpubench.worker.batches.custom_pipeline import CustomPipeline
from gpubench.worker.batches.selection import Selection, Shuffled
from gpubench.worker.batches.source import Source, synthetic_batch
from gpubench.worker.channel import Channel

DEVICE_BUFFER = 2  # batches that wait on each GPU, so that the next is copied while one is in use


class Feed:
    """A trainer's input. By default it reads from the iterator `source`."""

    source: Any = None  # passed into the graph, so that it can change without a new trace
    buffered_steps = 0  # after a pause, this many steps come from a full buffer and must go untimed
    chunk_steps = 1  # steps whose input is made at once

    def start_at(self, step: int) -> None:
        """Make `step`'s batch the next one, if the feed can seek."""

    def next(self, source: Any) -> Any:
        """Return each replica's next (inputs, targets), inside the graph."""
        return source.get_next()


def training_feed(
    source: Source | CustomPipeline | None, network: Network, replicas: Replicas, channel: Channel
) -> Feed:
    if source is None:
        return SyntheticFeed(network, replicas)
    if isinstance(source, CustomPipeline):
        return CustomFeed(source, network, replicas, channel)
    return ChunkFeed(source) if ChunkFeed.suits(source, replicas) else DataFeed(source, replicas, channel)


def batches(source: Source, selection: Selection, first_step: Any, local_replicas: int, channel: Channel) -> Any:
    """Return this worker's per-replica batches, in replica order."""
    config = source.config
    if config.pipeline == "tfrecord":
        dataset = tfrecord.batches(source, selection, first_step, channel)
    else:
        pipeline = {"packed": indexed.packed, "tfdata": indexed.tfdata, "python": indexed.python}[config.pipeline]
        dataset = pipeline(source, selection, first_step)
    if config.input_delay and isinstance(selection, Shuffled):
        dataset = dataset.filter(lambda *_: _pause(config.input_delay))
    if config.prefetch:
        dataset = dataset.prefetch(config.prefetch * local_replicas)
    return _with_options(dataset, config)


def _with_options(dataset: Any, config: RunConfig) -> Any:
    options = tf.data.Options()
    options.deterministic = True
    options.autotune.enabled = False  # buffer depths stay what the result says they were
    options.experimental_optimization.inject_prefetch = False
    # A separate pool keeps the input from queueing behind a one-thread step, or ahead of a GPU's kernel launches.
    if config.inter_op_threads == 1 or tf.config.list_logical_devices("GPU"):
        options.threading.private_threadpool_size = max(1, config.parallel_calls)
    return dataset.with_options(options)


def _pause(seconds: float) -> Any:
    return tf.reshape(tf.numpy_function(lambda: not time.sleep(seconds), [], tf.bool), [])  # type: ignore[func-returns-value]


def prefetched_to_devices(dataset: Any, replicas: Replicas) -> Any:
    """Group a batch for each local replica and copy it ahead. The caller must stop before a finite data set ends."""
    if replicas.count == 1 and not replicas.on_gpu:
        return dataset
    options = tf.distribute.InputOptions(experimental_per_replica_buffer_size=DEVICE_BUFFER)
    # Declared endless, so that TensorFlow adds no end-of-data exchange between workers to each step.
    endless = dataset.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
    return replicas.strategy.distribute_datasets_from_function(lambda _: endless, options)


class DataFeed(Feed):
    """Feeds from tf.data. An indexed source restarts with empty buffers after a pause; a stream must drain its own."""

    def __init__(self, source: Source, replicas: Replicas, channel: Channel) -> None:
        config, local = source.config, len(replicas.devices)
        selection = source.training_order(replicas.workers, replicas.worker_index)
        with tf.device("CPU:0"):
            self._first_step = tf.Variable(0, dtype=tf.int64, trainable=False)
            on_host = batches(source, selection, self._first_step, local, channel)
        self._dataset = prefetched_to_devices(on_host, replicas)
        self._streams = config.pipeline == "tfrecord"
        in_flight = -(-config.parallel_calls // (config.batch_size * local))
        on_devices = 0 if self._dataset is on_host else 2 * DEVICE_BUFFER + 1
        self.buffered_steps = config.prefetch + in_flight + on_devices if self._streams else 0
        # --input-delay applies to each batch, so with it the batches of a chunk are not ready together.
        self.chunk_steps = 1 if config.input_delay else source.steps_per_chunk

    def start_at(self, step: int) -> None:
        if self.source is None or not self._streams:
            self.source = None
            self._first_step.assign(step)
            self.source = iter(self._dataset)


class CustomFeed(Feed):
    """Feeds from a custom data set, which continues from its position after a pause."""

    def __init__(self, pipeline: CustomPipeline, network: Network, replicas: Replicas, channel: Channel) -> None:
        with tf.device("CPU:0"):
            on_host = custom.endless(pipeline, network, replicas, channel)
        self.source = iter(prefetched_to_devices(on_host, replicas))
        self.buffered_steps = -(-custom.ASSUMED_BUFFER // (replicas.local_count * network.config.accumulate))
        self.buffered_steps += 2 * DEVICE_BUFFER + 1 if replicas.on_gpu or replicas.count > 1 else 0


class ChunkFeed(Feed):
    """The same batches as `DataFeed`, sliced inside the graph from a chunk of the pack.

    Each `get_next` wakes other threads, which costs a small model a sixth of its step, so it is called once a chunk.
    """

    @staticmethod
    def suits(source: Source, replicas: Replicas) -> bool:
        """Return whether this feed can be used. On a GPU it cannot: indexing on the device would stall the step."""
        config, lone_cpu = source.config, replicas.count == 1 and not replicas.on_gpu
        is_ready = config.pipeline == "packed" and source.cut_shape == source.fed.shape and not config.input_delay
        return lone_cpu and is_ready and config.accumulate == 1 and (source.steps_per_chunk > 1 or config.xla)

    def __init__(self, source: Source) -> None:
        config, self.chunk_steps = source.config, source.steps_per_chunk
        self._first_step = tf.Variable(0, dtype=tf.int64, trainable=False)
        chunks = indexed.packed_chunks(source, source.training_order(), self._first_step)
        ahead = -(-config.prefetch // self.chunk_steps) - config.parallel_calls  # each parallel call holds a chunk
        if ahead > 0:
            chunks = chunks.prefetch(ahead)
        self._chunks = _with_options(chunks, config)
        self._held = [
            tf.Variable(tf.zeros([self.chunk_steps, *spec.shape[1:]], spec.dtype), trainable=False)
            for spec in chunks.element_spec
        ]
        self._used = tf.Variable(self.chunk_steps, dtype=tf.int64, trainable=False)

    def start_at(self, step: int) -> None:
        self.source = None
        self._first_step.assign(step)
        self._used.assign(self.chunk_steps)
        self.source = iter(self._chunks)

    def take_batches(self, source: Any, max_steps: Any) -> tuple[Any, Any, Any]:
        """Take up to `max_steps` preloaded batches. Return the stacked (inputs, targets), their offset and count."""
        first = self._next_index(source)
        count = tf.minimum(tf.cast(max_steps, tf.int64), self.chunk_steps - first)
        self._used.assign(first + count)
        return self._held, tf.cast(first, tf.int32), tf.cast(count, tf.int32)

    def next(self, source: Any) -> Any:
        index = self._next_index(source)
        self._used.assign(index + 1)
        return tuple(held[index] for held in self._held)

    def _next_index(self, source: Any) -> Any:
        def refill(_: Any) -> list[Any]:
            for held, fresh in zip(self._held, source.get_next(), strict=True):
                held.assign(fresh)
            return [tf.constant(0, tf.int64)]

        # A loop that runs at most once: the single-threaded executor would hand a `tf.cond` to another thread.
        return tf.while_loop(lambda used: used >= self.chunk_steps, refill, [self._used.read_value()])[0]


class SyntheticFeed(Feed):
    """One random batch for each replica, in a variable on its device: nothing is read or copied."""

    source = ()

    def __init__(self, network: Network, replicas: Replicas) -> None:
        def make(context: Any) -> tuple[Any, Any]:
            local = context.replica_id_in_sync_group % len(replicas.devices)
            inputs, targets = synthetic_batch(network.config, network.task, replicas.first + local)
            # Plain variables: a mirrored one is broadcast, which a cluster cannot do with bytes.
            with tf.device(replicas.devices[local]):
                return tf.Variable(inputs, trainable=False), tf.Variable(targets, trainable=False)

        self._replicas = replicas
        self._batch = replicas.strategy.experimental_distribute_values_from_function(make)

    def next(self, source: Any) -> Any:
        return self._batch

    def take_batches(self, source: Any, max_steps: Any) -> tuple[Any, Any, Any]:
        """Return two copies of the batch. Steps alternate between them, so XLA cannot hoist work out of its loop."""
        return [tf.stack([part, part]) for whole in self._batch for part in self._replicas.local(whole)], 0, max_steps


HeldFeed = ChunkFeed | SyntheticFeed  # their batches lie in tensors, so XLA can take many steps in one call
