"""Faster forms of Keras' layers. Each has the weights of the plain layers that it stands for, and their results."""

import math
from typing import Any

import tensorflow as tf
from keras import layers

from gpubench.models.graph import least_kept_draw

Tensor = Any


class FusedBatchNormalization(layers.BatchNormalization):
    """Batch norm with Keras' weights and arithmetic, in TensorFlow's fused kernel, which Keras 3 never calls."""

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        training = bool(training and self.trainable)
        mean, variance = self.moving_mean.value, self.moving_variance.value
        if training:
            # The kernel averages in the unbiased variance and Keras the biased: scale there and back.
            count = math.prod(inputs.shape) // inputs.shape[self.axis]
            unbias = count / max(count - 1, 1)
        outputs = tf.raw_ops.FusedBatchNormV3(
            x=inputs,
            scale=self.gamma.value,
            offset=self.beta.value,
            mean=mean,
            variance=variance * unbias if training else variance,
            epsilon=self.epsilon,
            exponential_avg_factor=1 - self.momentum,
            data_format="NCHW" if self.axis == 1 else "NHWC",
            is_training=training,
        )
        if training:
            mean.assign(outputs.batch_mean, read_value=False)
            variance.assign(outputs.batch_variance * (1 / unbias), read_value=False)
        return outputs.y


class ConvPoolRelu(layers.Conv2D):
    """A convolution, max pooling, and only then the bias and a ReLU."""

    def __init__(self, filters: int, size: int, pool: int, stride: int, **options: Any) -> None:
        super().__init__(filters, size, **options)
        self._window, self._layout = (pool, stride), "NCHW" if self.data_format == "channels_first" else "NHWC"

    def call(self, inputs: Tensor) -> Tensor:
        pooled = tf.nn.max_pool2d(self.convolution_op(inputs, self.kernel), *self._window, "VALID", self._layout)
        return tf.nn.relu(tf.nn.bias_add(pooled, self.bias.value, self._layout))

    def compute_output_shape(self, input_shape: Any) -> Any:
        pooling = layers.MaxPooling2D(*self._window, data_format=self.data_format)
        return pooling.compute_output_shape(super().compute_output_shape(input_shape))


class Standardization(layers.BatchNormalization):
    """Batch norm on flat features, without its scale and offset. The `ScalingDense` after it applies those."""

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        mean, variance = kept = self.moving_mean.value, self.moving_variance.value
        if training:
            mean, variance = tf.nn.moments(inputs, 0)
            for average, value in zip(kept, (mean, variance), strict=True):
                average.assign(average * self.momentum + value * (1 - self.momentum), read_value=False)
        return (inputs - mean) * tf.math.rsqrt(variance + self.epsilon)


class ScalingDense(layers.Dense):
    """The dense layer after a `Standardization` of the model's input.

    The input needs no gradient, and those of the scale and the offset follow from the kernel's. So the backward pass
    has one matrix product where the plain layers have two.
    """

    def __init__(self, units: int, norm: Standardization, **options: Any) -> None:
        super().__init__(units, **options)
        self._norm = lambda: norm  # as an attribute, Keras would count its weights as this layer's

    def call(self, inputs: Tensor) -> Tensor:
        @tf.custom_gradient
        def product(scale: Tensor, offset: Tensor, kernel: Tensor) -> Any:
            def gradients(upstream: Tensor) -> Any:
                outer, total = tf.matmul(inputs, upstream, transpose_a=True), tf.reduce_sum(upstream, 0)
                of_kernel = scale[:, None] * outer + offset[:, None] * total
                return tf.reduce_sum(outer * kernel, 1), tf.linalg.matvec(kernel, total), of_kernel

            return tf.matmul(inputs * scale + offset, kernel), gradients

        weights = (self._norm().gamma, self._norm().beta, self.kernel)
        return self.activation(product(*map(tf.convert_to_tensor, weights)) + self.bias)


class Dropout(layers.Dropout):
    """Dropout for a CPU, where drawing random numbers is most of its cost: each integer drawn serves two values."""

    def __init__(self, rate: float, generator: str, **options: Any) -> None:
        super().__init__(rate, **options)
        self._generator = generator

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training:
            return inputs
        seed, count = tf.cast(self.seed_generator.next(), tf.int32), tf.size(inputs)
        bits = tf.random.stateless_uniform([(count + 1) // 2], seed, None, None, tf.int32, alg=self._generator)
        draws = tf.reshape(tf.reshape(tf.bitcast(bits, tf.int16), [-1])[:count], tf.shape(inputs))
        kept = draws >= least_kept_draw(self.rate)
        return inputs * (tf.cast(kept, inputs.dtype) * (1 / (1 - self.rate)))
