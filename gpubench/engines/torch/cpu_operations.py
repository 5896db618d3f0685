"""Quicker forms of some operations on a CPU, which replace them as a whole step is traced.

Each takes its operation's arguments, and returns NotImplemented to leave it as it is.
"""

from typing import Any

import torch
from torch import Tensor

# Below this many multiply-adds, calling oneDNN costs more than it saves.
LEAST_FOR_ONEDNN = 2_000_000

_library = torch.library.Library("gpubench", "DEF")
_library.define("product(Tensor left, Tensor right) -> Tensor")
_library.impl("product", lambda a, b: torch.ops.mkldnn._linear_pointwise(a, b.t(), None, "none", [], ""), "CPU")
_library.impl("product", lambda a, b: a.new_empty(len(a), b.shape[1]), "Meta")


def onednn_product(left: Tensor, right: Tensor) -> Any:
    """Multiply large matrices with oneDNN. PyTorch's default, MKL, takes twice as long on AMD's processors."""
    has_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if not has_onednn or left.numel() * right.shape[1] < LEAST_FOR_ONEDNN:
        return NotImplemented
    return torch.ops.gpubench.product(left, right)


def _product_with_bias(bias: Tensor, left: Tensor, right: Tensor) -> Any:
    product = onednn_product(left, right)
    return product if product is NotImplemented else product + bias


def _channel_means(x: Tensor) -> Tensor:
    """Average each image first, so that a thread reads the images that it convolved, and reads them once."""
    return x.mean((2, 3), keepdim=True).mean(0, keepdim=True)


def _batch_norm(
    x: Tensor, scale: Tensor, offset: Tensor, means: Tensor, variances: Tensor, training: bool, rate: float, eps: float
) -> Any:
    """Take the statistics from plain sums. They are of differences from one pixel, so a large mean loses no digits."""
    if x.ndim != 4 or not training:
        return NotImplemented
    origin, count = x[:1, :, :1, :1], x.numel() // x.shape[1]
    shift = _channel_means(x - origin)
    mean, variance = origin + shift, (_channel_means((x - origin).square()) - shift.square()).clamp(min=0)
    means.lerp_(mean.flatten(), rate)
    variances.lerp_(variance.flatten() * (count / (count - 1)), rate)
    inverse = (variance + eps).rsqrt()
    return (x - mean) * (inverse * scale.view_as(mean)) + offset.view_as(mean), mean.flatten(), inverse.flatten()


def _batch_norm_backward(upstream: Tensor, x: Tensor, scale: Tensor, *statistics: Any) -> Any:
    _, _, mean, inverse, training, *_ = statistics
    if x.ndim != 4 or not training:
        return NotImplemented
    scale, mean, inverse = (vector.view(1, -1, 1, 1) for vector in (scale, mean, inverse))
    normalised, count = (x - mean) * inverse, x.numel() // x.shape[1]
    of_offset, of_scale = _channel_means(upstream), _channel_means(upstream * normalised)
    of_x = (upstream - of_offset - normalised * of_scale) * (inverse * scale)
    return of_x, of_scale.flatten() * count, of_offset.flatten() * count


REPLACEMENTS = {
    torch.ops.aten.mm.default: onednn_product,
    torch.ops.aten.addmm.default: _product_with_bias,
    torch.ops.aten.native_batch_norm.default: _batch_norm,
    torch.ops.aten.native_batch_norm_backward.default: _batch_norm_backward,
}
