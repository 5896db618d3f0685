"""Write a SavedModel that goes from raw images to classes, and needs only TensorFlow to load."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf

from gpubench.engines.tensorflow.model import weights
from gpubench.engines.tensorflow.model.network import Network, build_network
from gpubench.engines.tensorflow.pipelines import decoding
from gpubench.engines.tensorflow.strategy import Replicas
from gpubench.protocol import Finished, Job, Phase
from gpubench.storage.arrays import load_arrays
from gpubench.worker.batches.crops import Framing
from gpubench.worker.channel import Channel
from gpubench.worker.weights.warm_start import check_fit


def export(job: Job, channel: Channel) -> Finished:
    assert job.weights_file is not None and job.export_dir is not None
    channel.send(Phase(name="Exporting"))
    network = build_network(job, Replicas(tf.distribute.get_strategy()), channel)
    variables, arrays = weights.named(network.model.weights), load_arrays(Path(job.weights_file))
    check_fit(variables, arrays, job.weights_file)
    weights.write(variables, arrays)
    module = _Served(network)
    tf.saved_model.save(module, job.export_dir, {"serving_default": module.__call__, "from_files": module.from_files})
    return Finished()


class _Served(tf.Module):
    """Tracks the bare variables, not the Keras model, so that nothing of Keras is saved."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.model_variables = [variable.value for variable in network.model.variables]
        self.class_names = tf.Variable(network.task.class_names, trainable=False)
        assert network.task.image is not None
        framing = Framing(network.task.image.framing, network.config.image_size, augment=False)
        stored = network.task.image.stored_shape
        image = tf.TensorSpec([framing.side, framing.side, stored[2] if stored else 3], tf.uint8)
        # What evaluation does to one decoded image, and to one file.
        from_file = partial(decoding.decoded, draws=None, framing=framing, stored_shape=stored)

        def from_pixels(pixels: Any) -> Any:
            if stored:
                return decoding.framed(decoding.stored(pixels, stored), None, framing)
            return decoding.resized(decoding.boxed(decoding.with_channels(pixels, 3), None, framing), framing.side)

        def classify(prepare: Callable[[Any], Any], inputs: Any) -> dict[str, Any]:
            logits = network.logits(tf.map_fn(prepare, inputs, fn_output_signature=image), training=False)
            if network.task.multi_label:
                probabilities = tf.sigmoid(logits)
                classes = tf.cast(probabilities >= 0.5, tf.int64)
                names = tf.where(classes == 1, self.class_names, "")
            else:
                probabilities, classes = tf.nn.softmax(logits), tf.argmax(logits, axis=1)
                names = tf.gather(self.class_names, classes)
            return {"classes": classes, "class_names": names, "probabilities": probabilities}

        self.__call__ = tf.function(
            lambda images: classify(from_pixels, images), [tf.TensorSpec([None] * 4, tf.uint8, "images")]
        )
        self.from_files = tf.function(
            lambda files: classify(from_file, files), [tf.TensorSpec([None], tf.string, "files")]
        )
