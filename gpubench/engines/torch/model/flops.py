"""Count the multiply-adds of a training pass by watching it run. The count is right, or there is none."""

import math
import random
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from gpubench.engines.torch.random_state import unchanged
from gpubench.worker.engine_api import NotCounted

_PASSES_IF_RANDOM = 16
_PRODUCTS = re.compile(r"(add|badd)?b?(mm|mv)_?|v?dot|_addmm_activation|_int_mm|_scaled_mm|_grouped_mm")
_ATTENTION = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn|fused)_attention\w*")
# ATen's other operations that multiply matrices or do like work. The rest cost a few FLOPs a value, which by
# convention are not counted.
_ARITHMETIC = re.compile(
    r"(mm|mv|dot|addr|dist|qrf?)(_|$)|matmul|conv(?!ert)|(^|_)linear(?!\dd)|^_trilinear|attention|rnn|lstm|_gru$|"
    r"_fft_|linalg(?!_vector_norm|_cross)|solve|transformer|cholesky"
)
_ELEMENTWISE = re.compile(r"_thnn_fused_\w+_cell\w*")  # a recurrent layer's gates
_OWN_NAMESPACES = ("aten", "prim", "prims", "profiler", "c10d", "_c10d_functional", "fsdp")


def multiply_adds(model: nn.Module, loss: Callable[[], Tensor]) -> tuple[int, int]:
    """Return the multiply-adds of `loss` in training mode: forward, and forward plus backward.

    The pass takes the kernels that training takes, so it fits wherever training does. Attention counts in full, even
    if causal, and activations that checkpointing computes again count once, as MFU is defined.
    """
    with unchanged(model), unfused(model):
        model.train()
        before = _host_random_state()
        first = _one_pass(model, loss)
        if first.tossed_a_coin or _host_random_state() != before:
            for _ in range(_PASSES_IF_RANDOM):
                if _one_pass(model, loss).counts != first.counts:
                    raise NotCounted("its work differs at random from step to step")
    return first.counts[0], sum(first.counts)


def _host_random_state() -> tuple[Any, ...]:
    _, key, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position


@contextmanager
def unfused(model: nn.Module) -> Iterator[None]:
    """Turn off the kernels that run a whole recurrent or transformer layer, in which products cannot be seen."""
    with ExitStack() as stack:
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        # cuDNN's trials of its algorithms would be for a batch that training never sees.
        recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
        stack.enter_context(torch.backends.cudnn.flags(enabled=not recurrent, benchmark=False))
        stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled &= not recurrent
        yield


def _one_pass(model: nn.Module, loss: Callable[[], Tensor]) -> "_Counter":
    with _Counter() as counter:
        value = loss()
        counter.backward = True
        value.backward()
    model.zero_grad()
    if counter.unknown:
        raise NotCounted(f"the arithmetic of {', '.join(sorted(counter.unknown))} is unknown")
    return counter


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts, self.unknown = [0, 0], set[str]()  # forward and backward
        self.backward = self.tossed_a_coin = False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:  # in inference mode, operations such as `linear` arrive whole
            result = operation.decompose(*args, **kwargs or {}) if operation.namespace == "aten" else NotImplemented
        if result is not NotImplemented:
            return result
        result = operation(*args, **kwargs or {})
        # A model that draws a few random numbers may choose by them which layers to skip.
        drawn = torch.Tag.nondeterministic_seeded in operation.tags and isinstance(result, Tensor)
        self.tossed_a_coin |= drawn and result.ndim < 2
        if self.backward and torch.is_grad_enabled():  # only a checkpoint's second forward pass records gradients
            return result
        if (count := operation_multiply_adds(operation, args, result)) is None:
            self.unknown.add(operation.name().partition(".")[0])
        else:
            self.counts[self.backward] += count
        return result


def operation_multiply_adds(operation: Any, args: Any, result: Any) -> int | None:
    """Return an operation's multiply-adds, or None if it does arithmetic that is unknown."""
    name, tensors = operation.overloadpacket.__name__, [arg for arg in args if isinstance(arg, Tensor)]
    if operation.namespace not in _OWN_NAMESPACES:
        return None
    if _PRODUCTS.fullmatch(name):
        left, right = tensors[1:3] if "add" in name else tensors[:2]
        if left.layout != torch.strided or right.layout != torch.strided:
            return None
        groups_of_left = len(left) if (left.ndim, right.ndim) == (3, 2) else 1  # each meets only some columns
        return int(left.numel() // groups_of_left * (right.shape[-1] if right.ndim > 1 else 1))
    if _ATTENTION.fullmatch(name):
        backward = name.endswith("backward")
        query, key, value = tensors[backward : backward + 3]
        if query.is_nested:
            return None
        return int((1 + backward) * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1]))
    if name in ("convolution", "_convolution"):
        return _convolution(args[0], args[1], result, transposed=args[6])
    if name == "convolution_backward":  # each gradient costs what the forward pass does
        return _convolution(args[1], args[2], args[0], transposed=args[7]) * sum(args[-1][:2])
    return None if _ARITHMETIC.search(name) and not _ELEMENTWISE.fullmatch(name) else 0


def _convolution(inputs: Tensor, weight: Tensor, outputs: Tensor, *, transposed: bool) -> int:
    return int(weight.numel() * len(inputs) * math.prod((inputs if transposed else outputs).shape[2:]))
