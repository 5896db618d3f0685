"""Run a training step on fake tensors, which have shapes and no values, and record its operations and its memory."""

import functools
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpubench.analysis.estimate.trace import StepTrace
from gpubench.engines.torch.model.flops import operation_multiply_adds, unfused
from gpubench.engines.torch.model.network import Network
from gpubench.worker.engine_api import NotCounted

_ALLOCATION_BYTES = 512  # CUDA's allocator rounds up to this
_READS_TWICE = ("batch_norm", "group_norm")  # once for the statistics, and once to apply them


def trace_step(network: Network, blocks: list[nn.Module]) -> StepTrace:
    """Trace one batch. The network's tensors are replaced by fake ones, so it cannot be used afterwards."""
    config, task = network.config, network.task
    if any(isinstance(module, nn.RNNBase) for module in network.modules()):
        raise NotCounted("a GPU runs its recurrent layers in kernels that a trace cannot see")
    with _needing_no_values(), FakeTensorMode(allow_non_fake_inputs=True), unfused(network):
        _make_fake(network)
        weights = list(network.parameters())
        with _as_on_a_gpu(), _Recorder(weights, config.precision) as recorder:
            batch = [
                torch.empty((config.batch_size, *spec.shape), dtype=getattr(torch, spec.dtype))
                for spec in (task.example, task.targets)
            ]
            network.train()(*batch).backward()
    sizes = [sum(weight.numel() for weight in block.parameters()) for block in blocks]
    trained, total = (sum(w.numel() for w in weights if w.requires_grad or whole) for whole in (False, True))
    return StepTrace(
        examples=config.batch_size,
        tokens=task.example.shape[0] if task.kind == "language" else None,
        flops=dict(recorder.flops),
        moved_bytes=dict(recorder.moved),
        launches=recorder.launches,
        trained=trained,
        frozen=total - trained,
        largest_block=max(sizes, default=0),
        outside_blocks=total - sum(sizes),
        moments=[(activations, *state) for state, activations in recorder.peaks.items()],
    )


@contextmanager
def _needing_no_values() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, ValueError, AssertionError) as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:200].rstrip(".")
        raise NotCounted(f"it cannot run without its tensors' values ({reason})") from error


def unpacked_sequences() -> AbstractContextManager[Any]:
    """Without values, transformers takes sequences for packed, and gives up the causal kernel for a mask."""
    masking, name = sys.modules.get("transformers.masking_utils"), "find_packed_sequence_indices"
    return patch.object(masking, name, return_value=None) if hasattr(masking, name) else nullcontext()


def _make_fake(model: nn.Module) -> None:
    """Replace each weight and buffer by a fake one on the CPU. Tied weights stay tied."""

    @functools.cache
    def fake(tensor: Tensor) -> Tensor:
        made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        return nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else made

    for module in model.modules():
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None:
                setattr(module, name, fake(tensor))


@contextmanager
def _as_on_a_gpu() -> Iterator[None]:
    """Where the CPU splits an operation that a GPU runs as one kernel, run one of the same traffic and memory."""
    attend = functional.scaled_dot_product_attention

    def attention(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, *rest: Any, **named: Any
    ) -> Any:
        return attend(query, key, value, attn_mask, 0.0, *rest, **named)

    def rms_norm(inputs: Tensor, shape: Any, weight: Any = None, eps: float | None = None) -> Any:
        return functional.layer_norm(inputs, shape, weight)

    def dropout(inputs: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        return torch.native_dropout(inputs, p, True)[0] if training and p else inputs

    with patch.multiple(functional, scaled_dot_product_attention=attention, rms_norm=rms_norm, dropout=dropout):
        yield


class _Recorder(TorchDispatchMode):
    def __init__(self, weights: list[Tensor], precision: str) -> None:
        super().__init__()
        self.flops, self.moved, self.launches = Counter[str](), Counter[str](), 0
        self.peaks: dict[tuple[int, int], int] = {}  # of activations, by bytes of cast weights and values of gradients
        self._is_half = precision != "fp32"
        self._weights = {id(weight.untyped_storage()) for weight in weights}
        self._kinds: dict[int, str] = dict.fromkeys(self._weights, "weights")  # of the live storages
        self._live = Counter[str]()
        for weight in weights:
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(self._note_gradient)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        inputs, outputs = ([leaf for leaf in tree_leaves(each) if isinstance(leaf, Tensor)] for each in (args, result))
        name = operation.overloadpacket.__name__
        if not outputs or operation.is_view or name == "_unsafe_view":
            return result
        if (multiply_adds := operation_multiply_adds(operation, args, result)) is None:
            raise NotCounted(f"the arithmetic of {name} is unknown")
        kind = next((kind for kind in ("attention", "convolution") if kind in name), "product")
        kind = kind if multiply_adds else "other"
        if kind == "attention" and any(arg is True for arg in args):  # causal: the kernel skips the masked half
            multiply_adds //= 2
        if not name.startswith(("empty", "new_empty")):
            passes = 2 if any(norm in name for norm in _READS_TWICE) else 1
            read = sum(map(_distinct_bytes, outputs if name in ("embedding", "gather", "index") else inputs))
            self.moved[kind] += passes * read + sum(map(_distinct_bytes, outputs))
            self.launches += 1
        if multiply_adds:
            self.flops["float32" if self._is_half and outputs[0].dtype == torch.float32 else kind] += 2 * multiply_adds
        is_cast = name == "_to_copy" and id(inputs[0].untyped_storage()) in self._weights
        for output in outputs:
            self._allocate(output.untyped_storage(), "casts" if is_cast else "activations")
        state = self._live["casts"], self._live["gradients"] // 4
        self.peaks[state] = max(self.peaks.get(state, 0), self._live["activations"])
        return result

    def _allocate(self, storage: Any, kind: str) -> None:
        if id(storage) not in self._kinds:
            self._kinds[id(storage)] = kind
            self._live[kind] += (size := _allocated_bytes(storage))
            weakref.finalize(storage, self._free, id(storage), size)

    def _free(self, key: int, size: int) -> None:
        self._live[self._kinds.pop(key)] -= size

    def _note_gradient(self, weight: Tensor) -> None:
        storage = weight.grad.untyped_storage()
        self._live[self._kinds[id(storage)]] -= _allocated_bytes(storage)
        self._live["gradients"] += _allocated_bytes(storage)
        self._kinds[id(storage)] = "gradients"


def _allocated_bytes(storage: Any) -> int:
    return int(-(-storage.nbytes() // _ALLOCATION_BYTES) * _ALLOCATION_BYTES)


def _distinct_bytes(tensor: Tensor) -> int:
    """A broadcast tensor is read only once."""
    return int(min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes()))
