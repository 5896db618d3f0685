"""Bring batches to the replicas, without letting a pause fill a buffer that then flatters the clock."""

import time
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from gpubench.core.channel import Channel
from gpubench.core.network import Network
from gpubench.core.pipelines import packed, tfdata, tfrecord
from gpubench.core.pipelines.selection import Selection, Shuffled
from gpubench.core.pipelines.shards import record_files
from gpubench.core.pipelines.source import Source
from gpubench.core.strategy import Replicas

DEVICE_BUFFER = 1  # batches that wait on each GPU


class Feed(Protocol):
    source: Any  # passed into the graph, so that it can change without a new trace
    buffered_steps: int  # after a pause, this many steps come from a full buffer and must go untimed

    def start_at(self, step: int) -> None:
        """Called before the first step and after every pause."""

    def next(self, source: Any) -> Any:
        """In the graph: each replica's (images, labels)."""


def batches(source: Source, selection: Selection, first_step: Any, local_replicas: int, channel: Channel) -> Any:
    """This worker's per-replica batches, in replica order."""
    config = source.config
    if config.pipeline == "tfrecord":
        dataset = tfrecord.batches(source, record_files(source, channel), selection, first_step)
    elif config.pipeline == "python":
        from gpubench.core.pipelines import python  # Pillow is not needed otherwise

        dataset = python.batches(source, selection, first_step)
    else:
        dataset = (packed if config.pipeline == "packed" else tfdata).batches(source, selection, first_step)
    if config.input_delay and isinstance(selection, Shuffled):
        dataset = dataset.filter(lambda *_: _pause(config.input_delay))
    if config.prefetch:
        dataset = dataset.prefetch(config.prefetch * local_replicas)
    options = tf.data.Options()
    options.deterministic = True
    options.autotune.enabled = False  # buffer depths stay what the result says they were
    options.experimental_optimization.inject_prefetch = False
    if config.inter_op_threads == 1:  # else the input would queue behind the step for that one thread
        options.threading.private_threadpool_size = max(1, config.parallel_calls)
    return dataset.with_options(options)


def _pause(seconds: float) -> Any:
    return tf.reshape(tf.numpy_function(lambda: not time.sleep(seconds), [], tf.bool), [])  # type: ignore[func-returns-value]


class DataFeed:
    """An indexed source starts afresh after a pause, with empty buffers. A stream cannot: it drains them."""

    def __init__(self, source: Source, replicas: Replicas, channel: Channel) -> None:
        config, local = source.config, len(replicas.devices)
        selection = Shuffled(
            len(source.labels), config.seed, config.global_batch_size, replicas.workers, replicas.worker_index
        )
        with tf.device("CPU:0"):
            self._first_step = tf.Variable(0, dtype=tf.int64, trainable=False)
            self._dataset = self.batches = batches(source, selection, self._first_step, local, channel)
        if replicas.on_gpu or replicas.count > 1:
            options = tf.distribute.InputOptions(experimental_per_replica_buffer_size=DEVICE_BUFFER)
            # Known to be endless, so TensorFlow adds no end-of-data exchange to each step.
            endless = self.batches.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
            self._dataset = replicas.strategy.distribute_datasets_from_function(lambda _: endless, options)
        self._streams = config.pipeline == "tfrecord"
        in_flight = -(-config.parallel_calls // (config.batch_size * local))
        on_devices = 0 if self._dataset is self.batches else 2 * DEVICE_BUFFER + 1
        self.buffered_steps = config.prefetch + in_flight + on_devices if self._streams else 0
        self.source: Any = None

    def start_at(self, step: int) -> None:
        if self.source is None or not self._streams:
            self.source = None
            self._first_step.assign(step)
            self.source = iter(self._dataset)

    def next(self, source: Any) -> Any:
        return source.get_next()


class SyntheticFeed:
    """One random batch for each replica, in a variable on its device: nothing is read or copied."""

    source = ()
    buffered_steps = 0

    def __init__(self, network: Network, replicas: Replicas) -> None:
        config, task = network.config, network.task
        size, classes = config.batch_size, network.classes
        with replicas.strategy.scope():
            images = tf.Variable(tf.zeros([size, *network.input_shape], tf.uint8), trainable=False)
            blank = tf.zeros([size, classes], tf.uint8) if task.multi_label else tf.zeros([size], tf.int64)
            self._batch = images, tf.Variable(blank, trainable=False)
        copies = zip(*map(replicas.local, self._batch), strict=True)
        for replica, (pixels, labels) in enumerate(copies, start=replicas.first):
            random = np.random.default_rng([config.seed, replica])
            pixels.assign(random.integers(0, task.pixel_max, pixels.shape, np.uint8, endpoint=True))
            labels.assign(random.integers(0, 2 if task.multi_label else classes, labels.shape, labels.numpy().dtype))

    def start_at(self, step: int) -> None:
        """There is no position to keep."""

    def next(self, source: Any) -> Any:
        return self._batch
