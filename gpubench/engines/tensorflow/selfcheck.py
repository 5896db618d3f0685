"""Check on this machine that the devices compute and that the all-reduce sums."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gpubench.config import ProcessConfig, RunConfig
from gpubench.engines.tensorflow.all_reduce import gradient_dtype, summed
from gpubench.engines.tensorflow.strategy import Replicas
from gpubench.errors import DeviceError
from gpubench.worker.engine_api import check_sum, rank_pattern


def framework_facts() -> dict[str, Any]:
    return {
        "tensorflow": tf.version.VERSION,
        "keras": keras.version(),
        "cuda_build": tf.test.is_built_with_cuda(),
        "build": dict(tf.sysconfig.get_build_info()),
        "gpus": [gpu.name for gpu in tf.config.list_physical_devices("GPU")],
    }


def _exercise(ones: Any) -> list[Any]:
    """Return a matrix product, a power and a convolution, which use three different libraries on a GPU.

    XLA needs its libdevice file for a power, and not for a sum.
    """
    image = tf.reshape(ones, [1, 4, 4, 4])
    return [
        tf.matmul(ones, ones),
        tf.pow(ones + ones, ones),
        tf.nn.conv2d(image, tf.reshape(ones, [2, 2, 4, 4]), 1, "VALID"),
    ]


def check_operations(replicas: Replicas, *, compiled: bool = False) -> None:
    """Check each device's arithmetic, with soft placement off: it could move the work to the CPU unseen."""
    exercise = tf.function(_exercise, jit_compile=True, autograph=False) if compiled else _exercise
    tf.config.set_soft_device_placement(False)
    try:
        for device in replicas.devices:
            try:
                with tf.device(device):
                    results = exercise(tf.ones([8, 8]))
                    values = [np.unique(result.numpy().round(1)).tolist() for result in results]
            except tf.errors.ResourceExhaustedError:
                raise
            except tf.errors.OpError as error:
                what = "XLA cannot compile for" if compiled else "TensorFlow cannot compute on"
                raise DeviceError(
                    f"{what} {device}: {error.message.strip()[-400:]}", cause="xla" if compiled else None
                ) from error
            places = {result.device.rpartition("device:")[2] for result in results}
            if values != [[8], [2], [16]] or places != {device.rpartition("device:")[2]}:
                raise DeviceError(f"A check on {device} ran on {places} and gave {values}, not 8, 2 and 16.")
    finally:
        tf.config.set_soft_device_placement(True)


def check_all_reduce(replicas: Replicas, config: ProcessConfig) -> None:
    dtype = gradient_dtype(config, replicas) if isinstance(config, RunConfig) else tf.float32
    terms = [rank_pattern(replicas.count, replicas.first + local) for local in range(replicas.local_count)]

    def add(part: Any) -> Any:
        return tf.cast(summed([tf.identity(tf.cast(part, dtype))])[0], tf.float32)

    sums = tf.function(lambda parts: replicas.strategy.run(add, (parts,)), autograph=False)(replicas.spread(terms))
    for device, total in zip(replicas.devices, replicas.local(sums), strict=True):
        check_sum(total.numpy(), replicas.count, device)
