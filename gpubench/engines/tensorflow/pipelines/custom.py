"""A custom tf.data pipeline."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gpubench.config import RunConfig
from gpubench.dataset_info import IGNORED, Task
from gpubench.engines.tensorflow.model.network import Network
from gpubench.worker.batches.custom_pipeline import CustomBatches, CustomPipeline, is_unsharded
from gpubench.worker.channel import Channel
from gpubench.worker.custom_model import wrong_type_error
from gpubench.worker.engine_api import Replicas

ASSUMED_BUFFER = 16  # batches that it may have prefetched in a pause: a data set does not tell


@functools.cache
def _open(pipeline: CustomPipeline, split: str, seed: int) -> Any:
    """Call the user's function, once for each part: setting the seed makes TensorFlow forget its kernels."""
    keras.utils.set_random_seed(seed)
    dataset = pipeline.open(split)
    if dataset is None:
        return None
    if not isinstance(dataset, tf.data.Dataset):
        raise wrong_type_error(pipeline.name, dataset, "tf.data.Dataset, as from_generator makes")
    pipeline.pair(dataset.element_spec)
    return dataset


def _length(dataset: Any) -> float | None:
    count = int(dataset.cardinality())
    return {tf.data.INFINITE_CARDINALITY: math.inf, tf.data.UNKNOWN_CARDINALITY: None}.get(count, count)


def _as_arrays(dataset: Any) -> Iterator[list[np.ndarray]]:
    return ([np.array(part) for part in pair] for pair in dataset)


def custom_batches(config: RunConfig, split: str) -> CustomBatches | None:
    dataset = _open(CustomPipeline(config.dataset, config.batch_size), split, config.seed)
    return None if dataset is None else CustomBatches(_as_arrays(dataset), _length(dataset))


def endless(pipeline: CustomPipeline, network: Network, replicas: Replicas, channel: Channel) -> Any:
    """Return this worker's training batches, endlessly. Short ones are dropped: they would overstate throughput."""
    task, size = network.task, pipeline.batch_size

    def fed(inputs: Any, targets: Any) -> tuple[Any, Any]:
        columns = tf.cast(tf.reshape(targets, [size, -1]), tf.float32)  # a generator's shapes are unknown until it runs
        if task.targets.dtype != "float32" and task.kind != "custom":
            counted = tf.where(columns == IGNORED, 0.0, columns) if task.kind == "language" else columns
            tf.Assert(_fit(task, counted), [pipeline.misfit_message(task)])
        if task.targets.shape == ():
            targets = tf.cond(
                tf.shape(columns)[1] > 1, lambda: tf.argmax(columns, 1), lambda: tf.cast(columns[:, 0], tf.int64)
            )
        inputs = tf.ensure_shape(tf.cast(inputs, task.example.dtype), [size, *task.example.shape])
        targets = tf.cast(tf.reshape(targets, [size, *task.targets.shape]), task.targets.dtype)
        if task.token_targets == "inputs":
            targets = tf.pad(targets[:, 1:], [[0, 0], [0, 1]], constant_values=IGNORED)
        if task.masks_zero:
            targets = tf.where(inputs == 0, tf.cast(IGNORED, targets.dtype), targets)
        return inputs, targets

    dataset = _open(pipeline, "train", network.config.seed)
    batches = dataset.filter(lambda inputs, _: tf.shape(inputs)[0] == size).map(fed).repeat()
    if replicas.workers == 1 or pipeline.is_shorter(replicas, _length(dataset)):
        return batches
    peeked = list(_as_arrays(dataset.take(pipeline.peeked_batches)))
    unsharded = is_unsharded(replicas, peeked, channel)
    return batches.shard(replicas.workers, replicas.worker_index) if unsharded else batches


def _fit(task: Task, columns: Any) -> Any:
    """Tell whether a batch of targets passes `CustomPipeline.check_targets`, with no call into Python."""
    one_hot = tf.logical_and(task.targets.shape == (), tf.shape(columns)[1] > 1)
    limit = tf.where(one_hot | task.multi_label, 2.0, float(task.outputs))
    in_range = tf.reduce_all((columns >= 0) & (columns < limit) & tf.equal(columns % 1, 0))
    return in_range & (~one_hot | tf.reduce_all(tf.equal(tf.reduce_sum(columns, 1), 1)))
