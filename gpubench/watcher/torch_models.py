"""Learn what the script's models are like from the calls that reach them."""

from __future__ import annotations

import re
from typing import Any

from .patches import Call
from .torch_input import shared_length, tensors_in
from .torch_steps import Pass

_LOSS = re.compile(r"Loss|Criterion|CrossEntropy")
_PRECISIONS = {"torch.float32": "fp32", "torch.float16": "fp16", "torch.bfloat16": "bf16", "torch.float64": "fp64"}


def has_weights(module: Any) -> bool:
    return bool(module._modules or module._parameters) and next(module.parameters(), None) is not None


def is_loss(module: Any) -> bool:
    return bool(_LOSS.search(type(module).__name__))


def wraps_a_whole_step(module: Any) -> bool:
    """With several ranks, Lightning swaps `forward` for the user's whole `training_step`, to run it under a wrapper."""
    inner = getattr(module, "module", module)
    is_swapped = getattr(getattr(inner, "forward", None), "__name__", "") == "wrapped_forward"
    return is_swapped and hasattr(inner, "training_step")


class Models:
    """Modules are remembered by their ids, which keeps none of them alive."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._trained: set[int] = set()
        self._embeds: dict[int, bool] = {}
        self.any_frozen = False
        self.first_weight: Any = None
        self.precision: str | None = None
        self.time_major: bool | None = False  # None if there are layers that can be, and none has been seen at work

    def is_evaluated(self, model: Any) -> bool:
        return not model.training and id(model) in self._trained

    def forget_modes(self) -> None:
        """Stop taking `eval()` mode for evaluation, until a model has trained in `train()` mode again."""
        self._trained.clear()

    def pass_of(self, call: Call, site: int) -> Pass | None:
        """Describe a call of a model that records gradients, unless it has no tensor to count."""
        model, torch = call.args[0], self._torch
        self.meet(model)
        given = [*call.args[1:], *call.kwargs.values()]
        tensors = tensors_in(torch, given, depth=1) or tensors_in(torch, given)  # nested ones may be hidden states
        if not tensors:
            return None
        first = call.kwargs.get("input_ids")
        first = first if isinstance(first, torch.Tensor) else tensors[0]
        is_text = self._embeds[id(model)] and first.ndim == 2 and first.dtype in (torch.int64, torch.int32)
        return Pass(id(model), site, id(first), tuple(first.shape), shared_length(tensors), is_text)

    def meet(self, model: Any) -> None:
        """Look through a model's layers when it first records gradients, and again once it is in `train()` mode."""
        if id(model) in self._embeds and (id(model) in self._trained or not model.training):
            return
        layers, weights = list(model.modules()), list(model.parameters())
        self._trained.update(id(layer) for layer in layers if layer.training)
        self._embeds[id(model)] = any(isinstance(layer, self._torch.nn.Embedding) for layer in layers)
        self.any_frozen |= not all(weight.requires_grad for weight in weights)
        if self.first_weight is None:
            self.first_weight = next((weight for weight in weights if weight.requires_grad), None)
        if self.time_major is False and any(_is_time_major(layer) for layer in layers):
            self.time_major = None

    def inspect(self, call: Call, first: Pass) -> None:
        """Note a layer's precision, and whether it takes the first dimension of the model's input for time."""
        layer, torch = call.args[0], self._torch
        if _is_time_major(layer) and (tensors := tensors_in(torch, call.args[1:2])):
            self.time_major = tensors[0].ndim == 3 and tuple(tensors[0].shape[:2]) == first.shape[:2]
        if self.precision in (None, "fp32") and (weight := next(layer.parameters(), None)) is not None:
            kind = weight.device.type
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
            self.precision = _PRECISIONS.get(str(dtype))


def _is_time_major(layer: Any) -> bool:
    return getattr(layer, "batch_first", None) is False
