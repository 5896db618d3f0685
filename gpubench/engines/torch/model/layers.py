"""Build a family's recorded layers as native PyTorch modules, with Keras' initial distributions."""

import math
import operator
from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from gpubench.engines.torch.model.language import tied_head
from gpubench.models.graph import BATCH_NORM_MOMENTUM, INITIAL_DEVIATION, Layer, least_kept_draw

_ACTIVATIONS = {
    None: None,
    "relu": torch.relu_,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}
# These return a new tensor that their backward pass does not need, so a ReLU may overwrite it.
_OVERWRITABLE = ("batch_norm", "add", "conv")


def torch_module(recorded: list[Layer], batch_size: int, *, in_blocks: bool = False) -> fx.GraphModule:
    """Return the layers as straight-line code that takes channels-first images, or any other input as it is.

    `in_blocks` makes each of a transformer's blocks a module of its own.
    """
    graph, root = fx.Graph(), nn.Module()
    nodes = {recorded[0]: graph.placeholder("inputs")}
    readers = Counter(source for layer in recorded for source in layer.inputs)
    for place, layer in enumerate(recorded[1:]):
        if in_blocks and layer.block:
            members = [member for member in recorded if member.block == layer.block]
            if layer is members[-1]:
                root.add_module(layer.block, Block(members, batch_size))
                nodes[layer] = graph.call_module(layer.block, (nodes[members[0].inputs[0]],))
            continue
        inputs = tuple(nodes[source] for source in layer.inputs)
        if layer.kind == "relu":
            spare = readers[layer.inputs[0]] == 1 and layer.inputs[0].kind in _OVERWRITABLE
            nodes[layer] = graph.call_function(torch.relu_ if spare else torch.relu, inputs)
        elif layer.kind in _FUNCTIONS:
            nodes[layer] = graph.call_function(_FUNCTIONS[layer.kind], inputs)
        elif layer.kind == "first_token":
            nodes[layer] = graph.call_function(operator.getitem, (*inputs, (slice(None), 0)))
        elif layer.kind == "concatenate":
            nodes[layer] = graph.call_function(torch.cat, (inputs, 1))
        elif layer.kind == "tied_head":
            table = graph.get_attr(f"{layer.options['table']}.tokens")
            nodes[layer] = graph.call_function(tied_head, (*inputs, table))
        else:
            name = layer.name or f"{layer.kind}_{place}"
            root.add_module(name, _module(layer, batch_size))
            nodes[layer] = graph.call_module(name, inputs)
    graph.output(nodes[recorded[-1]])
    return fx.GraphModule(root, graph)


class Block(nn.Module):
    """A transformer's block. Its layers' names lose the block's, so that all blocks run the same compiled code."""

    def __init__(self, members: list[Layer], batch_size: int) -> None:
        super().__init__()
        places = {layer: place for place, layer in enumerate([members[0].inputs[0], *members])}
        self.steps: list[tuple[str, list[int], Any]] = []
        for layer in members:
            name, activation = (layer.name or layer.kind).removeprefix(f"{layer.block}_"), None
            if layer.kind != "add":
                self.add_module(name, module := _module(layer, batch_size))
                if isinstance(module, Dense):  # an adapter adds to the product, before the activation
                    activation, module.activation = module.activation, None
            self.steps.append((name, [places[source] for source in layer.inputs], activation))

    def forward(self, x: Tensor) -> Tensor:
        values = [x]
        for name, sources, activation in self.steps:
            x = (operator.add if name == "add" else getattr(self, name))(*(values[source] for source in sources))
            values.append(activation(x) if activation else x)
        return values[-1]


class Dense(nn.Linear):
    def __init__(self, before: int, after: int, bias: bool, activation: str | None, deviation: float | None) -> None:
        self.deviation = deviation
        super().__init__(before, after, bias)
        self.activation = _ACTIVATIONS[activation]

    def reset_parameters(self) -> None:
        if self.deviation:
            nn.init.normal_(self.weight, std=self.deviation)
        else:
            nn.init.xavier_uniform_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.linear(x, self.weight, self.bias)
        return self.activation(x) if self.activation else x


class Head(Dense):
    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(x.device.type):
            return super().forward(x)
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


class ConvRelu(nn.Conv2d):
    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu_(super().forward(x))


class ConvPoolRelu(ConvRelu):
    """A convolution, max pooling, and only then the bias and a ReLU."""

    def __init__(self, before: int, after: int, size: int, pool: int, stride: int) -> None:
        super().__init__(before, after, size)
        self.window = pool, stride

    def forward(self, x: Tensor) -> Tensor:
        pooled = functional.max_pool2d(functional.conv2d(x, self.weight), *self.window)
        return torch.relu_(pooled + self.bias.to(pooled.dtype).view(-1, 1, 1))


class Dropout(nn.Dropout):
    """Dropout that on a CPU takes four values' chances from each random integer."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and x.is_cpu):
            return super().forward(x)
        last = x.movedim(1, -1)  # drawn in channels-last order, whatever the memory format
        bits = torch.randint(-(2**63), 2**63 - 1, (-(-x.numel() // 4),))
        draws = bits.view(torch.int16)[: x.numel()].view(last.shape).movedim(-1, 1)
        return x * ((draws.float() >= least_kept_draw(self.p)).to(x.dtype) * (1 / (1 - self.p)))


class BatchNorm(nn.Module):
    """Batch norm that evaluates as Keras' does.

    PyTorch's kernel keeps a running mean of the unbiased variance, and Keras of the biased one. They differ by a
    constant factor, which is applied only where the statistics are read.
    """

    def __init__(self, channels: int, epsilon: float, values_per_channel: int) -> None:
        super().__init__()
        self.epsilon, self.to_biased = epsilon, max(values_per_channel - 1, 1) / values_per_channel
        self.weight, self.bias = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels) / self.to_biased)

    def forward(self, x: Tensor) -> Tensor:
        variance = self.running_var if self.training else self.running_var * self.to_biased
        return functional.batch_norm(
            x, self.running_mean, variance, self.weight, self.bias, self.training, 1 - BATCH_NORM_MOMENTUM, self.epsilon
        )


def flatten(x: Tensor) -> Tensor:
    """Flatten in channels-last order, which copies nothing in that memory format."""
    return (x.permute(0, 2, 3, 1) if x.ndim == 4 else x).flatten(1)


def global_average(x: Tensor) -> Tensor:
    return functional.adaptive_avg_pool2d(x, 1).flatten(1)


_FUNCTIONS: dict[str, Any] = {"add": operator.add, "flatten": flatten, "global_average": global_average}


class TokenEmbedding(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int) -> None:
        super().__init__()
        self.tokens, self.positions = _normal(vocabulary, width), _normal(context, width)

    def forward(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self.tokens) + self.positions[: ids.shape[1]]


class PatchEmbedding(nn.Module):
    def __init__(self, channels: int, size: int, tokens: int, width: int) -> None:
        super().__init__()
        self.weight, self.bias = _normal(width, channels, size, size), nn.Parameter(torch.zeros(width))
        self.class_token, self.positions = _normal(width), _normal(tokens, width)

    def forward(self, images: Tensor) -> Tensor:
        patches = functional.conv2d(images, self.weight, self.bias, self.weight.shape[-1]).permute(0, 2, 3, 1)
        first = self.class_token.to(patches.dtype).expand(len(images), 1, -1)
        return torch.cat([first, patches.flatten(1, 2)], 1) + self.positions


class Attention(nn.Module):
    def __init__(self, heads: int, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal

    def forward(self, packed: Tensor) -> Tensor:
        query, key, value = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in packed.chunk(3, 2))
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        return mixed.transpose(1, 2).flatten(2)


def _normal(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * INITIAL_DEVIATION)


def _module(layer: Layer, batch_size: int) -> nn.Module:
    x = layer.inputs[0]
    match layer.kind, layer.options:
        case "conv", {"size": size, "stride": stride}:
            module = nn.Conv2d(x.channels, layer.channels, size, stride, size // 2, bias=False)
            nn.init.kaiming_uniform_(module.weight, nonlinearity="relu")
            return module
        case "conv_relu", {"size": size}:
            return ConvRelu(x.channels, layer.channels, size)
        case "conv_pool_relu", options:
            return ConvPoolRelu(x.channels, layer.channels, **options)
        case "batch_norm", {"epsilon": epsilon}:
            return BatchNorm(x.channels, epsilon, batch_size * math.prod(x.shape[:-1]))
        case "layer_norm", {"epsilon": epsilon, "bias": bias}:
            return nn.LayerNorm(x.channels, epsilon, bias=bias)
        case "dense", options:
            return Dense(x.channels, layer.channels, **options)
        case "head", _:
            return Head(x.channels, layer.channels, True, None, None)
        case "dropout", {"rate": rate}:
            return Dropout(rate)
        case "max_pool", {"size": size, "stride": stride, "padding": "same"}:
            # TensorFlow puts an odd pixel of padding at the end, which is what `ceil_mode` does.
            missing = [max((layer.shape[axis] - 1) * stride + size - x.shape[axis], 0) for axis in (0, 1)]
            return nn.MaxPool2d(size, stride, tuple(pixels // 2 for pixels in missing), ceil_mode=True)
        case "max_pool", {"size": size, "stride": stride, "padding": padding}:
            return nn.MaxPool2d(size, stride, size // 2 if padding == "zeros" else 0)
        case "average_pool", {"size": size}:
            return nn.AvgPool2d(size)
        case "embed_tokens", options:
            return TokenEmbedding(width=layer.channels, **options)
        case "embed_patches", {"size": size}:
            return PatchEmbedding(x.channels, size, *layer.shape)
        case "attention", options:
            return Attention(**options)
    raise NotImplementedError(layer.kind)
