"""Describe a model as a list of layers and shapes, which any engine can then build."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

# Keras' 0.99 leaves the initial statistics in place for hundreds of steps, so short runs score at chance.
BATCH_NORM_MOMENTUM = 0.9
INITIAL_DEVIATION = 0.02  # of a transformer's weights, which are drawn from a normal distribution


@dataclass(frozen=True, eq=False)
class Layer:
    """One layer, which also stands for its output. Shapes are those of one example, with channels last."""

    kind: str  # the name of the `Kit` method that made it
    shape: tuple[int, ...]
    inputs: tuple["Layer", ...] = ()
    name: str | None = None  # of a layer with weights: they are stored as name/kernel and so on
    options: dict[str, Any] = field(default_factory=dict)
    block: str | None = None  # the name of the transformer block that it is in

    @property
    def channels(self) -> int:
        return self.shape[-1]


class Kit:
    """Records each layer that a family's body asks for, in order. The first is the input and the last the head."""

    def __init__(self, input_shape: tuple[int, ...]) -> None:
        self.layers = [Layer("input", input_shape)]
        self.block: str | None = None  # of the layers that are added from now on

    def _add(self, kind: str, shape: tuple[int, ...], *inputs: Layer, name: str | None = None, **options: Any) -> Layer:
        self.layers.append(Layer(kind, shape, inputs, name, options, self.block))
        return self.layers[-1]

    def conv(self, x: Layer, filters: int, size: int, name: str, stride: int = 1) -> Layer:
        """Add a convolution with no bias, He's initial weights, and equal padding on all sides."""
        shape = (*_windows(x, size, stride, size // 2), filters)
        return self._add("conv", shape, x, name=name, size=size, stride=stride)

    def conv_relu(self, x: Layer, filters: int, size: int, name: str) -> Layer:
        """Add a convolution with a bias and no padding, and a ReLU."""
        return self._add("conv_relu", (*_windows(x, size, 1), filters), x, name=name, size=size)

    def batch_norm(self, x: Layer, name: str, epsilon: float = 1e-5) -> Layer:
        return self._add("batch_norm", x.shape, x, name=name, epsilon=epsilon)

    def layer_norm(self, x: Layer, name: str, epsilon: float, bias: bool = True) -> Layer:
        return self._add("layer_norm", x.shape, x, name=name, epsilon=epsilon, bias=bias)

    def dense(
        self,
        x: Layer,
        units: int,
        name: str,
        activation: str | None = None,
        *,
        bias: bool = True,
        deviation: float | None = None,
    ) -> Layer:
        """Add a dense layer, then relu, gelu or gelu_tanh. Weights start normal with `deviation`, else as Glorot's."""
        shape = (*x.shape[:-1], units)
        return self._add("dense", shape, x, name=name, activation=activation, bias=bias, deviation=deviation)

    def embed_tokens(self, x: Layer, vocabulary: int, context: int, width: int, name: str) -> Layer:
        """Add the sum of each token's learned vector and its position's."""
        return self._add("embed_tokens", (*x.shape, width), x, name=name, vocabulary=vocabulary, context=context)

    def embed_patches(self, x: Layer, size: int, width: int, name: str) -> Layer:
        """Turn an image into a class token and a token for each square patch, with learned positions."""
        return self._add("embed_patches", (1 + math.prod(_windows(x, size, size)), width), x, name=name, size=size)

    def attention(self, x: Layer, heads: int, *, causal: bool) -> Layer:
        """Add scaled dot-product attention. `x` holds each token's query, key and value, side by side."""
        return self._add("attention", (x.shape[0], x.channels // 3), x, heads=heads, causal=causal)

    def first_token(self, x: Layer) -> Layer:
        return self._add("first_token", (x.channels,), x)

    def tied_head(self, x: Layer) -> Layer:
        """Add a language model's head, whose weights are the token table."""
        table = next(layer for layer in self.layers if layer.kind == "embed_tokens")
        return self._add("tied_head", (x.shape[0], table.options["vocabulary"]), x, table=table.name)

    def head(self, x: Layer, outputs: int) -> Layer:
        """Add the last dense layer, which computes in float32 at every precision."""
        return self._add("head", (outputs,), x, name="head")

    def relu(self, x: Layer) -> Layer:
        return self._add("relu", x.shape, x)

    def dropout(self, x: Layer, rate: float) -> Layer:
        return self._add("dropout", x.shape, x, rate=rate)

    def max_pool(self, x: Layer, size: int, stride: int, padding: str = "valid") -> Layer:
        """Add max pooling. Padding is "valid" (none), TensorFlow's "same", or "zeros" on all sides after a ReLU."""
        sides = _windows(x, size, stride, 0 if padding == "valid" else size // 2)
        return self._add("max_pool", (*sides, x.channels), x, size=size, stride=stride, padding=padding)

    def average_pool(self, x: Layer, size: int) -> Layer:
        return self._add("average_pool", (*_windows(x, size, size), x.channels), x, size=size)

    def global_average(self, x: Layer) -> Layer:
        return self._add("global_average", (x.channels,), x)

    def flatten(self, x: Layer) -> Layer:
        """Flatten in channels-last order whatever an engine's layout, so that weights fit every layout."""
        return self._add("flatten", (math.prod(x.shape),), x)

    def add(self, a: Layer, b: Layer) -> Layer:
        return self._add("add", a.shape, a, b)

    def concatenate(self, a: Layer, b: Layer) -> Layer:
        return self._add("concatenate", (*a.shape[:-1], a.channels + b.channels), a, b)


def pooled_before_relu(layers: list[Layer]) -> list[Layer]:
    """Return the layers with each `conv_relu` and the max pooling after it as one `conv_pool_relu`.

    A bias and a ReLU keep the order of values, so they give the same result after the pooling, on a quarter as many.
    """
    made: dict[Layer, Layer] = {}
    for layer in layers:
        made[layer] = replace(layer, inputs=tuple(made[source] for source in layer.inputs))
        if layer.kind == "max_pool" and layer.options["padding"] == "valid" and layer.inputs[0].kind == "conv_relu":
            conv = made.pop(layer.inputs[0])
            options = conv.options | {"pool": layer.options["size"], "stride": layer.options["stride"]}
            made[layer] = replace(conv, kind="conv_pool_relu", shape=layer.shape, options=options)
    return list(made.values())


def least_kept_draw(rate: float) -> int:
    """Return the int16 below which dropout at this rate drops a value. On a CPU, more random bits only cost time."""
    return round((rate - 0.5) * 2**16)


def _windows(x: Layer, size: int, stride: int, padding: int = 0) -> tuple[int, ...]:
    """Return how many windows fit along the height and the width."""
    return tuple((side + 2 * padding - size) // stride + 1 for side in x.shape[:2])
