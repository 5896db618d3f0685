"""Build a family's recorded layers with Keras, in either layout, fused or plain."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import keras
from keras import layers

from gpubench.engines.tensorflow.model import fast_layers, transformer_layers
from gpubench.models.graph import BATCH_NORM_MOMENTUM, Layer, pooled_before_relu

Tensor = Any
CpuStep = Literal["graph", "xla"] | None  # how a CPU runs the step; None on a GPU
_ACTIVATIONS = {"gelu_tanh": lambda x: keras.activations.gelu(x, approximate=True)}


def keras_model(
    recorded: list[Layer], name: str, data_format: str = "channels_last", *, fused: bool, cpu_step: CpuStep = None
) -> Any:
    """Build the layers that `models.graph.Kit` recorded. Images go in with their channels last."""
    first, *body = pooled_before_relu(recorded) if fused else recorded
    inputs = keras.Input(first.shape, dtype="int64" if body[0].kind == "embed_tokens" else None)
    if len(first.shape) != 3 or body[0].kind == "embed_patches":
        data_format = "channels_last"
    tensors = {first: layers.Permute((3, 1, 2))(inputs) if data_format == "channels_first" else inputs}
    folds = fused and cpu_step == "xla" and keras.config.dtype_policy().name == "float32"
    maker = _Maker(data_format, fused, cpu_step, _input_norm(body) if folds else None)
    # Each Keras layer draws a seed when it is made. So the order, with the head first, is part of what a seed gives.
    if body[-1].kind == "head":
        maker.made["head"] = layers.Dense(body[-1].channels, dtype="float32", name="head")
    for layer in body:
        tensors[layer] = getattr(maker, layer.kind)(layer, *map(tensors.get, layer.inputs), **layer.options)
    return keras.Model(inputs, tensors[body[-1]], name=name)


def _input_norm(body: list[Layer]) -> Layer | None:
    """Return the batch norm of the model's flattened input, if it has one and only a dense layer reads it."""
    if [layer.kind for layer in body[:2]] != ["flatten", "batch_norm"]:
        return None
    return body[1] if [layer.kind for layer in body if body[1] in layer.inputs] == ["dense"] else None


@dataclass(frozen=True)
class _Maker:
    """Has a method for each of `Kit`'s, which applies Keras layers to the inputs."""

    data_format: str
    fused: bool
    cpu_step: CpuStep
    input_norm: Layer | None  # the dense layer after it applies its scale and offset
    made: dict[str | None, Any] = field(default_factory=dict)  # the layers that are applied later, by name
    dropouts: list[Layer] = field(default_factory=list)

    def _axis(self, layer: Layer) -> int:
        return 1 if self.data_format == "channels_first" and len(layer.shape) == 3 else -1

    def _padded(self, x: Tensor, size: int) -> Tensor:
        return layers.ZeroPadding2D(size // 2, data_format=self.data_format)(x)

    def conv(self, layer: Layer, x: Tensor, size: int, stride: int) -> Tensor:
        if stride > 1 and size > 1:  # "same" padding is lopsided when strided
            x = self._padded(x, size)
        padding = "same" if stride == 1 else "valid"
        options = {"use_bias": False, "kernel_initializer": "he_uniform", "name": layer.name}
        return layers.Conv2D(layer.channels, size, stride, padding, self.data_format, **options)(x)

    def conv_relu(self, layer: Layer, x: Tensor, size: int) -> Tensor:
        return layers.Conv2D(layer.channels, size, activation="relu", data_format=self.data_format, name=layer.name)(x)

    def conv_pool_relu(self, layer: Layer, x: Tensor, **sizes: int) -> Tensor:
        return fast_layers.ConvPoolRelu(layer.channels, **sizes, data_format=self.data_format, name=layer.name)(x)

    def batch_norm(self, layer: Layer, x: Tensor, epsilon: float) -> Tensor:
        # On flat features the kernel is no faster than the plain operations.
        kind = (
            fast_layers.FusedBatchNormalization if self.fused and len(layer.shape) == 3 else layers.BatchNormalization
        )
        kind = fast_layers.Standardization if layer is self.input_norm else kind
        self.made[layer.name] = kind(self._axis(layer), BATCH_NORM_MOMENTUM, epsilon, name=layer.name)
        return self.made[layer.name](x)

    def layer_norm(self, layer: Layer, x: Tensor, epsilon: float, bias: bool) -> Tensor:
        return layers.LayerNormalization(epsilon=epsilon, center=bias, name=layer.name)(x)

    def dense(self, layer: Layer, x: Tensor, activation: str | None, bias: bool, deviation: float | None) -> Tensor:
        kind: Any = layers.Dense if len(layer.shape) == 1 else transformer_layers.TokenDense
        if layer.inputs[0] is self.input_norm:
            kind = partial(fast_layers.ScalingDense, norm=self.made[layer.inputs[0].name])
        initializer = transformer_layers.normal(deviation) if deviation else "glorot_uniform"
        function = _ACTIVATIONS.get(activation or "", activation)
        return kind(
            layer.channels, activation=function, use_bias=bias, kernel_initializer=initializer, name=layer.name
        )(x)

    def head(self, layer: Layer, x: Tensor) -> Tensor:
        return self.made["head"](x)

    def embed_tokens(self, layer: Layer, x: Tensor, vocabulary: int, context: int) -> Tensor:
        self.made[layer.name] = transformer_layers.TokenEmbedding(vocabulary, context, layer.channels, layer.name)
        return self.made[layer.name](x)

    def tied_head(self, layer: Layer, x: Tensor, table: str) -> Tensor:
        return self.made[table](x, reverse=True)

    def embed_patches(self, layer: Layer, x: Tensor, size: int) -> Tensor:
        return transformer_layers.PatchEmbedding(size, layer.shape, layer.name)(x)

    def attention(self, layer: Layer, x: Tensor, heads: int, causal: bool) -> Tensor:
        return transformer_layers.Attention(heads, causal)(x)

    def first_token(self, layer: Layer, x: Tensor) -> Tensor:
        return x[:, 0]

    def relu(self, layer: Layer, x: Tensor) -> Tensor:
        return layers.Activation("relu")(x)

    def dropout(self, layer: Layer, x: Tensor, rate: float) -> Tensor:
        self.dropouts.append(layer)  # a checkpoint names each one's random state as Keras names its own layers
        name = f"dropout_{len(self.dropouts) - 1}".removesuffix("_0")
        if self.cpu_step is None:
            return layers.Dropout(rate, name=name)(x)
        # Only XLA has Threefry, and under XLA Philox takes a quarter of a dense step.
        return fast_layers.Dropout(rate, "threefry" if self.cpu_step == "xla" else "philox", name=name)(x)

    def max_pool(self, layer: Layer, x: Tensor, size: int, stride: int, padding: str) -> Tensor:
        if padding == "zeros":
            x, padding = self._padded(x, size), "valid"
        return layers.MaxPooling2D(size, stride, padding, data_format=self.data_format)(x)

    def average_pool(self, layer: Layer, x: Tensor, size: int) -> Tensor:
        return layers.AveragePooling2D(size, data_format=self.data_format)(x)

    def global_average(self, layer: Layer, x: Tensor) -> Tensor:
        return layers.GlobalAveragePooling2D(data_format=self.data_format)(x)

    def flatten(self, layer: Layer, x: Tensor) -> Tensor:
        return layers.Flatten(data_format=self.data_format)(x)

    def add(self, layer: Layer, *terms: Tensor) -> Tensor:
        return layers.Add()(list(terms))

    def concatenate(self, layer: Layer, *parts: Tensor) -> Tensor:
        return layers.Concatenate(axis=self._axis(layer))(list(parts))
